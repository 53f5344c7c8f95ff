"""Attention over one block: flash attention where it runs, and the same sums in plain torch.

Queries are [tokens, heads, size]. Keys and values may have fewer heads. `lse` is the log of each
softmax's normaliser, [heads, tokens], in fp32. Torch's public calls do not differentiate it.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.training.backends.hf.attention.blocks import Block

ROWS = {"cpu": 64, "cuda": 256}
"""Queries whose scores the plain kernel holds at once."""


def forward(
    q: Tensor, k: Tensor, v: Tensor, block: Block, scale: float | None, cap: float | None
) -> tuple[Tensor, Tensor]:
    """Gives the output and `lse`. Scores are kept softly within `cap`."""
    if _has_flash(q, cap):
        found = torch.ops.aten._flash_attention_forward(
            q, k, v, *_runs(block), False, **_options(block, scale)
        )
        return found[0], found[1]
    outputs, sums = [], []
    for _, keys, scores in _scores(q, k, block, scale, cap):
        sums.append(scores.logsumexp(-1).flatten(0, 1))
        outputs.append(torch.einsum("grqk,kgd->qgrd", scores.softmax(-1), v[keys].float()))
    return torch.cat(outputs).flatten(1, 2).to(q.dtype), torch.cat(sums, 1)


def backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block: Block,
    scale: float | None,
    cap: float | None,
    d_output: Tensor,
    output: Tensor,
    lse: Tensor,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v. `output` and `lse` may cover further keys than the block's."""
    if _has_flash(q, cap):
        unused = q.new_empty(2, dtype=torch.uint64)  # Dropout's random state.
        return torch.ops.aten._flash_attention_backward(
            d_output, q, k, v, output, lse, *_runs(block), unused, unused, **_options(block, scale)
        )
    groups, factor = (k.shape[1], -1), scale or q.shape[2] ** -0.5
    dq, dk, dv = (torch.zeros_like(states, dtype=torch.float32) for states in (q, k, v))
    for rows, keys, scores in _scores(q, k, block, scale, cap):
        weights = (scores - lse[:, rows].unflatten(0, groups)[..., None]).exp()
        d, queries, mixed = (x[rows].float().unflatten(1, groups) for x in (d_output, q, output))
        d_weights = torch.einsum("qgrd,kgd->grqk", d, v[keys].float())
        d_scores = factor * weights * (d_weights - (d * mixed).sum(-1).permute(1, 2, 0)[..., None])
        if cap:
            d_scores *= 1 - (scores / cap).clamp(min=-1).square()
        dq[rows] = torch.einsum("grqk,kgd->qgrd", d_scores, k[keys].float()).flatten(1, 2)
        dk[keys] += torch.einsum("grqk,qgrd->kgd", d_scores, queries)
        dv[keys] += torch.einsum("grqk,qgrd->kgd", weights, d)
    return dq.to(q.dtype), dk, dv


def _has_flash(q: Tensor, cap: float | None) -> bool:
    return q.is_cuda and q.dtype != torch.float32 and q.shape[2] <= 256 and not cap


def _runs(block: Block) -> tuple[Any, ...]:
    """Told of runs of one query, the kernel would take a decoding path that lays `lse` out anew."""
    longest = (max(int(np.diff(s).max()), 2) for s in (block.query_starts, block.key_starts))
    return block.starts[0], block.starts[1], *longest, 0.0, block.causal


def _options(block: Block, scale: float | None) -> dict[str, Any]:
    window = {"window_size_left": block.window - 1, "window_size_right": 0} if block.window else {}
    return {"scale": scale} | window


def _scores(
    q: Tensor, k: Tensor, block: Block, scale: float | None, cap: float | None
) -> Iterator[tuple[slice, slice, Tensor]]:
    """Some queries, the keys that any of them sees, and their [kv heads, repeats, q, k] scores."""
    run = np.repeat(np.arange(len(block.query_starts) - 1), np.diff(block.query_starts))
    first, end = block.key_starts[run], block.key_starts[run + 1]
    if block.causal:
        end = end - (block.query_starts[run + 1] - 1 - np.arange(len(q)))
    if block.window:
        first = np.maximum(first, end - block.window)
    for start in range(0, len(q), count := ROWS[q.device.type]):
        rows = slice(start, start + count)
        keys = slice(int(first[rows].min()), int(end[rows].max()))
        places = np.arange(keys.start, keys.stop)
        hidden = torch.from_numpy((places < first[rows, None]) | (places >= end[rows, None]))
        queries = q[rows].float().unflatten(1, (k.shape[1], -1)) * (scale or q.shape[2] ** -0.5)
        scores = torch.einsum("qgrd,kgd->grqk", queries, k[keys].float())
        scores = (scores / cap).tanh() * cap if cap else scores
        yield rows, keys, scores.masked_fill_(hidden.to(q.device), -torch.inf)
