"""A tiny tokenizer of the other common kind."""

from tokenizers import Tokenizer, decoders, models, normalizers
from transformers import PreTrainedTokenizerFast


def sentencepiece():
    """As Llama 2's: pieces of several characters, bytes for the rest, and no leading space."""
    pieces = ["▁", "a", "b", ":", "ab", "▁a", "b:", *(f"<0x{byte:02X}>" for byte in range(256))]
    merges = [("a", "b"), ("▁", "a"), ("b", ":")]
    core = Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, merges, byte_fallback=True))
    core.normalizer = normalizers.Replace(" ", "▁")
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    core.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    return PreTrainedTokenizerFast(tokenizer_object=core, extra_special_tokens=["<|start|>"])
