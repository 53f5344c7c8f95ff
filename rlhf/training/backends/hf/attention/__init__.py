"""Causal attention over packed samples, registered with transformers as `packed`.

A group's prompt is computed once. Each reply attends to its own tokens and, if the prompt is long,
to the prompt's in a second kernel call; the two results are weighted by their softmax normalisers.
No key is kept twice, so memory grows with the micro-batch's tokens, which is what packing counts.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

from rlhf.training.backends.hf import ulysses
from rlhf.training.backends.hf.attention import kernels
from rlhf.training.backends.hf.attention.blocks import blocks_of

NAME = "packed"


@dataclass
class Segments:
    """How the tokens of a packed micro-batch divide into prompts, replies and whole samples."""

    table: Tensor
    """See `blocks.table_of`. It stays on the host."""
    group: Any = None
    """The ranks that each hold a slice of the tokens, under sequence parallelism."""


def attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    segments: Segments,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, size], and gives [1, tokens, heads, size].

    `s_aux` holds each head's sink: the score of one more key, whose value is zero.
    """
    if attention_mask is not None:
        raise NotImplementedError("its attention needs a mask of its own")
    size = value.shape[-1]
    if size < key.shape[-1]:  # Flash attention takes one size for both.
        value = torch.nn.functional.pad(value, (0, key.shape[-1] - size))
    q, k, v = (states[0].transpose(0, 1) for states in (query, key, value))
    if segments.group is not None:
        k, v = (states.repeat_interleave(q.shape[1] // k.shape[1], 1) for states in (k, v))
        q, k, v = (ulysses.split_heads(states, segments.group) for states in (q, k, v))
        if s_aux is not None:
            s_aux = s_aux.chunk(segments.group.size())[segments.group.rank()]
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    output, _ = _forward(q, k, v, s_aux, segments.table, scaling, sliding_window, softcap)
    if segments.group is not None:
        output = ulysses.split_tokens(output, segments.group)
    return output[None, ..., :size], None


# As operators, these two are opaque to the compiler, so one compilation serves every micro-batch.
@torch.library.custom_op("rlhf::attention", mutates_args=())
def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    sinks: Tensor | None,
    table: Tensor,
    scale: float | None,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor]:
    """Gives the output, and the log of each softmax's normaliser as [heads, tokens]."""
    causal, prompts = blocks_of(table, window, q.device)
    parts = [kernels.forward(q[b.queries], k[b.keys], v[b.keys], b, scale, cap) for b in causal]
    output, lse = _join([part[0] for part in parts], 0), _join([part[1] for part in parts], 1)
    for b in prompts:
        seen, seen_lse = kernels.forward(q[b.queries], k[b.keys], v[b.keys], b, scale, cap)
        own_lse = lse[:, b.queries]
        output[b.queries].lerp_(seen, (seen_lse - own_lse).sigmoid().T[..., None].to(seen.dtype))
        own_lse.copy_(own_lse.logaddexp(seen_lse))
    if sinks is not None:
        output *= (lse - sinks[:, None]).sigmoid().T[..., None]
        lse = lse.logaddexp(sinks[:, None].float())
    return output, lse


@torch.library.custom_op("rlhf::attention_backward", mutates_args=())
def _backward(
    d_output: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    output: Tensor,
    lse: Tensor,
    table: Tensor,
    scale: float | None,
    window: int | None,
    cap: float | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Given the merged output and normaliser, each block's gradient is its share of the whole."""
    causal, prompts = blocks_of(table, window, q.device)
    dk, dv = (torch.zeros_like(states, dtype=torch.float32) for states in (k, v))
    dq = []
    for b in (*causal, *prompts):
        results = d_output[b.queries], output[b.queries], lse[:, b.queries].contiguous()
        found = kernels.backward(q[b.queries], k[b.keys], v[b.keys], b, scale, cap, *results)
        dq.append(found[0])
        for total, part in zip((dk, dv), found[1:], strict=True):
            if isinstance(b.keys, slice):
                total[b.keys].add_(part)
            else:
                total.index_add_(0, b.keys, part.float())
    whole = _join(dq[: len(causal)], 0)
    for b, part in zip(prompts, dq[len(causal) :], strict=True):
        whole[b.queries].add_(part)
    return whole, dk.to(k.dtype), dv.to(v.dtype)


def _join(parts: list[Tensor], dimension: int) -> Tensor:
    return parts[0].contiguous() if len(parts) == 1 else torch.cat(parts, dimension)


@_forward.register_fake
def _forward_shapes(q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    tokens, heads, _size = q.shape
    return q.new_empty(tokens, heads, v.shape[2]), q.new_empty(heads, tokens, dtype=torch.float32)


@_backward.register_fake
def _backward_shapes(_d: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: Any) -> tuple[Tensor, ...]:
    return torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, sinks, table, *ctx.options = inputs
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(sinks, q, k, v, *output, table)


def _gradients(ctx: Any, d_output: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
    sinks, *saved = ctx.saved_tensors
    found, d_sinks = _backward(d_output.contiguous(), *saved, *ctx.options), None
    if sinks is not None:
        output, lse = saved[3:5]
        pull = (d_output.float() * output).sum(-1).T
        d_sinks = -((sinks[:, None] - lse).exp() * pull).sum(1).to(sinks.dtype)
    return *found, d_sinks, None, None, None, None


_forward.register_autograd(_gradients, setup_context=_remember)
AttentionInterface.register(NAME, attend)
