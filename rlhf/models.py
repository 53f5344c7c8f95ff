"""Reads a Hugging Face model: its description without weights, and the weights themselves."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from rlhf.errors import InputError

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
KINDS = {
    "policy": "AutoModelForCausalLM",
    "body": "AutoModel",
    "classifier": "AutoModelForSequenceClassification",
}


@dataclass(frozen=True)
class Shape:
    """What planning and the sync proof need to know of a model."""

    tensors: dict[str, tuple[int, ...]]
    """Every parameter by its Hugging Face name. Tied ones appear once."""
    parameters: int
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int | None
    normalised: int = 0
    """Numbers of one token that a layer's norms take in."""


@dataclass(frozen=True)
class Source:
    """Where a model comes from, and the config key that says so."""

    key: str
    path: str
    trust_remote_code: bool = False

    def tokenizer(self) -> Any:
        self.config()
        return self._read(transformers.AutoTokenizer)

    def shape(self, kind: str = "policy") -> Shape:
        config = self.config()
        try:
            with torch.device("meta"):
                model = getattr(transformers, KINDS[kind]).from_config(
                    config, trust_remote_code=self.trust_remote_code
                )
        except ValueError as error:
            raise InputError(f"{self.key}={self.path}: {str(error).splitlines()[0]}") from error
        text = config.get_text_config()
        heads = text.num_attention_heads
        kv_heads = getattr(text, "num_key_value_heads", None) or heads
        head_size = getattr(text, "head_dim", None) or text.hidden_size // heads
        tensors = {name: tuple(p.shape) for name, p in model.named_parameters()}
        norms = [size[0] for name, size in tensors.items() if name.endswith("norm.weight")]
        by_head = (heads + kv_heads) / 2  # Queries and keys each have a norm that heads share.
        normalised = sum(size * (by_head if size == head_size else 1) for size in norms)
        return Shape(
            tensors=tensors,
            parameters=model.num_parameters(),
            layers=text.num_hidden_layers,
            hidden=text.hidden_size,
            intermediate=getattr(text, "intermediate_size", None) or 4 * text.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            head_size=head_size,
            vocabulary=text.vocab_size,
            context=getattr(text, "max_position_embeddings", None),
            normalised=int(normalised / text.num_hidden_layers),
        )

    def generation_config(self) -> Any:
        if cached_file(
            self.path, "generation_config.json", _raise_exceptions_for_missing_entries=False
        ):
            return transformers.GenerationConfig.from_pretrained(self.path)
        return transformers.GenerationConfig.from_model_config(self.config())

    def stop_tokens(self, tokenizer: Any) -> list[int]:
        """All that is taken from the generation config: its sampling settings would skew RL."""
        listed = self.generation_config().eos_token_id
        tokens = {tokenizer.eos_token_id, *(listed if isinstance(listed, list) else [listed])}
        return sorted(tokens - {None})

    def load(self, dtype: str, kind: str = "policy") -> Any:
        """Load on the host, with dropout off. Weights stored as `dtype` stay memory-mapped."""
        model, report = getattr(transformers, KINDS[kind]).from_pretrained(
            self.path,
            dtype=DTYPES[dtype],
            trust_remote_code=self.trust_remote_code,
            output_loading_info=True,
        )
        if missing := sorted(report["missing_keys"]):
            raise ValueError(f"{self.key}={self.path} has no weights for {', '.join(missing[:5])}")
        return model.eval()

    def check_weights(self) -> None:
        folder = Path(self.path)
        if folder.is_dir() and not [*folder.glob("*.safetensors"), *folder.glob("*.bin")]:
            raise InputError(f"{self.key}={self.path}: the folder holds no .safetensors weights")

    def config(self) -> Any:
        folder = Path(self.path)
        if not folder.is_dir() and (self.path.startswith((".", "/", "~")) or folder.exists()):
            raise InputError(f"{self.key}={self.path}: there is no such folder")
        return self._read(transformers.AutoConfig)

    def _read(self, auto_class: Any) -> Any:
        try:
            return auto_class.from_pretrained(self.path, trust_remote_code=self.trust_remote_code)
        except (OSError, ValueError) as error:
            reason = str(error).splitlines()[0]
            if "trust_remote_code" in str(error):
                reason = "it comes with code. If you trust that, set model.trust_remote_code=true"
            raise InputError(f"{self.key}={self.path}: cannot read this model: {reason}") from error
