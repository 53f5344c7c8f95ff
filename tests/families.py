"""Tiny random checkpoints of many model families, in their published layouts.

A sequence of 100 tokens outruns every window. Those with a vision tower get a processor.
"""

import io
import json

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

WINDOW = 32
TEXT = {
    "vocab_size": 320, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 2048,
    "bos_token_id": None, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
HEAD = {"head_dim": 16}
LOCAL = HEAD | {"sliding_window": WINDOW, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = LOCAL | {"query_pre_attn_scalar": 16}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
BIASED_EXPERTS = {
    "n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32,
    "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.5,
}  # fmt: skip
DELTA_NET = HEAD | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 16, "linear_value_head_dim": 16,
    "linear_num_key_heads": 2, "linear_num_value_heads": 4,
}  # fmt: skip
SHARED_EXPERT = EXPERTS | {"shared_expert_intermediate_size": 32}


def rope(kind="default", **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 10000.0, **settings}}


QWEN3_5 = DELTA_NET | rope(
    partial_rotary_factor=0.5, mrope_section=[2, 1, 1], mrope_interleaved=True
)
FAMILIES = {
    "llama": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0,
        original_max_position_embeddings=256,
    ),
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": HEAD | {"tie_word_embeddings": True},
    "mistral": HEAD | {"sliding_window": WINDOW},
    "phi3": {"original_max_position_embeddings": 16}
    | rope("longrope", short_factor=[1.0] * 8, long_factor=[1.0, 1.5, 2, 4, 8, 16, 24, 32]),
    "gemma2": GEMMA | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 2.0},
    "gemma3_text": GEMMA,
    "gemma3": GEMMA,
    "gemma4": LOCAL | {
        "num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2,
        "global_head_dim": 32, "num_kv_shared_layers": 2, "hidden_size_per_layer_input": 8,
        "final_logit_softcapping": 30.0, "vocab_size_per_layer_input": 320,
    },
    "olmo3": LOCAL,
    "granite": {
        "embedding_multiplier": 12.0, "residual_multiplier": 0.22,
        "attention_multiplier": 1 / 16, "logits_scaling": 8.0,
    },
    "smollm3": {"no_rope_layer_interval": 2},
    "qwen3_moe": HEAD | EXPERTS | {"norm_topk_prob": True},
    "deepseek_v3": BIASED_EXPERTS | {
        "first_k_dense_replace": 1, "num_key_value_heads": 4, "q_lora_rank": 32,
        "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16,
    },
    "gpt_oss": LOCAL | {"num_local_experts": 4, "num_experts_per_tok": 2}
    | rope("yarn", factor=8.0, original_max_position_embeddings=256, truncate=False),
    "qwen3_next": DELTA_NET | SHARED_EXPERT,
    "qwen3_5": QWEN3_5,
    "qwen3_5_moe": QWEN3_5 | SHARED_EXPERT,
    "nemotron_h": HEAD | BIASED_EXPERTS | {
        "hybrid_override_pattern": "M*E-", "num_hidden_layers": 4, "mamba_num_heads": 8,
        "mamba_head_dim": 16, "ssm_state_size": 16, "n_groups": 2, "chunk_size": 16,
        "moe_shared_expert_intermediate_size": 32,
    },
    "qwen2_5_vl": rope(mrope_section=[2, 3, 3]),
    "qwen3_vl": HEAD | rope(mrope_section=[4, 2, 2], mrope_interleaved=True),
    "idefics3": HEAD | {"model_type": "llama"},
}  # fmt: skip
QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2}
TOWER = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_attention_heads": 2,
}
TOWERS = {
    "gemma3": TOWER | {"image_size": 56, "patch_size": 14, "vision_use_head": False},
    "gemma4": TOWER | HEAD | {"num_key_value_heads": 2, "position_embedding_size": 64},
    "qwen3_5": QWEN_TOWER,
    "qwen3_5_moe": QWEN_TOWER | {"deepstack_visual_indexes": []},
    "qwen2_5_vl": QWEN_TOWER | {"fullatt_block_indexes": [1]},
    "qwen3_vl": QWEN_TOWER | {"deepstack_visual_indexes": [0]},
    "idefics3": TOWER | {"image_size": 64, "patch_size": 32},
}
SPECIAL = {
    "qwen": {
        "image_token": "<|image_pad|>", "video_token": "<|video_pad|>",
        "vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>",
    },
    "gemm": {
        "image_token": "<|image|>", "boi_token": "<|image>", "eoi_token": "<image|>",
        "audio_token": "<|audio|>", "boa_token": "<|audio>", "eoa_token": "<audio|>",
    },
    "idef": {
        "image_token": "<image>", "fake_image_token": "<fake_token_around_image>",
        "global_image_token": "<global-img>", "end_of_utterance_token": "<end_of_utterance>",
    },
}  # fmt: skip
"""The image tokens of a family, by the first letters of its name."""


def picture(seed, size=(64, 64)):
    pixels = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    Image.fromarray(pixels).resize(size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def tokenizer(name):
    if name not in TOWERS:
        return tiny.tokenizer()
    special = SPECIAL[name[:4]]
    mark = special["boi_token" if name == "gemma3" else "image_token"]
    mark = f"<|vision_start|>{mark}<|vision_end|>" if name.startswith("qwen") else mark
    content = (
        "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
        f"{{{{ part.text or '{mark}' }}}}"
        "{% endfor %}{% endif %}"
    )
    return tiny.tokenizer(tiny.CHAT_TEMPLATE.replace("{{ m.content }}", content), **special)


def processor_settings(name):
    if name == "idefics3":
        sizes = {"size": {"longest_edge": 128}, "max_image_size": {"longest_edge": 128}}
        return "Idefics3", "Idefics3", sizes | {"do_image_splitting": False}, {"image_seq_len": 4}
    if name == "gemma3":
        return "Gemma3", "Gemma3", {"size": {"height": 56, "width": 56}}, {"image_seq_length": 4}
    if name == "gemma4":
        return "Gemma4", "Gemma4", {"max_soft_tokens": 70}, {}
    kind, patch = ("Qwen2_5_VL", 14) if name == "qwen2_5_vl" else ("Qwen3VL", 16)
    size = {"shortest_edge": 1024, "longest_edge": 10000}
    return kind, "Qwen2VL", {"patch_size": patch, "size": size}, {}


def build(name, vocabulary, changes):
    text = TEXT | FAMILIES[name] | changes
    if name not in TOWERS:
        config = transformers.AutoConfig.for_model(name, **text)
        return transformers.AutoModelForCausalLM.from_config(config)
    ids = {f"{key}_id": vocabulary[token] for key, token in SPECIAL[name[:4]].items()}
    tower = dict(TOWERS[name])
    if name.startswith("qwen"):
        tower["out_hidden_size"] = text["hidden_size"]
    if name == "gemma3":
        ids = {k.replace("_id", "_index"): v for k, v in ids.items()} | {"mm_tokens_per_image": 4}
    config = transformers.AutoConfig.for_model(name, text_config=text, vision_config=tower, **ids)
    return transformers.AutoModelForImageTextToText.from_config(config)


@torch.no_grad()
def randomise(model):
    """With the stock initialisation, attention is near uniform and every bias is zero."""
    width = model.config.get_text_config().hidden_size
    for tensor in model.parameters():
        if tensor.ndim == 1:
            tensor += 0.2 * torch.randn_like(tensor)
        else:
            tensor.normal_(std=width**-0.5)
    scale = getattr(model.config, "logits_scaling", 1.0)
    model.get_output_embeddings().weight.normal_(std=scale * 2 * width**-0.5)
    if model.config.model_type.startswith("gemma"):  # Its scaled embedding would drown the layers.
        model.get_input_embeddings().weight /= 8
        model.get_decoder().norm.weight += 7
    for name, tensor in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            tensor.copy_(torch.linspace(-0.3, 0.3, len(tensor)))
        elif name.endswith("layer_scalar"):
            tensor.uniform_(0.5, 0.9)


def save(folder, name, **changes):
    """transformers restores the published layout itself, but for three families."""
    torch.manual_seed(0)
    own_tokenizer = tokenizer(name)
    randomise(model := build(name, own_tokenizer.get_vocab(), changes))
    model.generation_config.eos_token_id = [0, *range(280, 320)]
    model.save_pretrained(folder, save_original_format=name != "qwen3_5_moe")  # Fused experts.
    own_tokenizer.save_pretrained(folder)
    if name == "gemma3":
        file = folder / "model.safetensors"
        old, new = "vision_tower.", "vision_tower.vision_model."
        tensors = {key.replace(old, new): value.clone() for key, value in load_file(file).items()}
        save_file(tensors, file, {"format": "pt"})
    if name == "qwen2_5_vl":
        config = json.loads((folder / "config.json").read_text())
        (folder / "config.json").write_text(json.dumps(config.pop("text_config") | config))
    if name in TOWERS:
        kind, image_kind, image_settings, settings = processor_settings(name)
        named = {"processor_class": f"{kind}Processor"}
        image_settings |= {"image_processor_type": f"{image_kind}ImageProcessor"}
        (folder / "preprocessor_config.json").write_text(json.dumps(named | image_settings))
        (folder / "processor_config.json").write_text(json.dumps(named | settings))
    return str(folder)
