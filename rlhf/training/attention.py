"""Causal attention over packed samples, registered with transformers as `packed`.

A group's prompt is one segment, and each reply another that sees the prompt's keys and its own.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rlhf.training import ulysses

NAME = "packed"


@dataclass
class Segments:
    key_index: Tensor
    """The tokens that each segment attends to, one segment after another."""
    query_starts: Tensor
    key_starts: Tensor
    query_sizes: list[int]
    key_sizes: list[int]
    longest: int
    group: Any = None
    """The ranks that each hold a slice of the tokens, under sequence parallelism."""


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    segments: Segments,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], and gives [1, tokens, heads, size]."""
    if options.get("softcap") is not None or options.get("s_aux") is not None:
        raise NotImplementedError("packed attention has no soft cap and no sinks")
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    repeats = q.shape[1] // k.shape[1]
    if segments.group is not None:
        k, v, repeats = _repeat(k, repeats), _repeat(v, repeats), 1
        q, k, v = (ulysses.split_heads(states, segments.group) for states in (q, k, v))
    k, v = (_repeat(states.index_select(0, segments.key_index), repeats) for states in (k, v))
    kernel = _flash if q.is_cuda and q.dtype != torch.float32 else _one_by_one
    output = kernel(q, k, v, segments, scaling, sliding_window)
    if segments.group is not None:
        output = ulysses.split_tokens(output, segments.group)
    return output[None], None


def _repeat(states: Tensor, times: int) -> Tensor:
    return states[:, :, None].expand(-1, -1, times, -1).flatten(1, 2).contiguous()


def _flash(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Any:
    """With more keys than queries, the kernel aligns the causal mask with the last key."""
    starts, longest = (segments.query_starts, segments.key_starts), segments.longest
    span = (window - 1 if window else -1, 0)
    return varlen_attn(
        q.contiguous(), k, v, *starts, longest, longest, scale=scale, window_size=span
    )


def _one_by_one(
    q: Tensor, k: Tensor, v: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    outputs = []
    parts = q.split(segments.query_sizes), k.split(segments.key_sizes), v.split(segments.key_sizes)
    for part in zip(*parts, strict=True):
        queries, keys = len(part[0]), len(part[1])
        visible = q.new_ones(queries, keys, dtype=torch.bool).tril(keys - queries)
        if window:
            visible = visible.triu(keys - queries - window + 1)
        by_head = [states.transpose(0, 1)[None] for states in part]
        output = scaled_dot_product_attention(*by_head, attn_mask=visible, scale=scale)  # type: ignore[misc]
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


AttentionInterface.register(NAME, attend)
