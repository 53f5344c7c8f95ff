"""Turns the payloads of a micro-batch into a model's input tensors."""

from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.training.backends.hf.attention import Segments
from rlhf.training.backends.hf.attention.blocks import table_of
from rlhf.training.transfer import upload


@dataclass
class Row:
    """One sequence."""

    ids: np.ndarray
    mask: np.ndarray
    prompt_length: int


FILLER = Row(np.zeros(4, np.int32), np.zeros(4, bool), 1)
"""Has no live token. It keeps an idle rank in step with the others' collectives."""


@dataclass
class Inputs:
    ids: Tensor
    """[1, tokens] if packed, else [samples, longest]."""
    positions: Tensor
    predictors: Tensor
    """For each live token, the flat index of the position that predicts it."""
    targets: Tensor
    segments: Segments | None = None


def packed(rows: list[Row], device: torch.device, group: Any = None) -> Inputs:
    """Neighbours with equal prompts share all of the prompt but its last token."""
    prefixes = [row.ids[: row.prompt_length - 1] for row in rows]
    runs = [list(run) for _, run in groupby(range(len(rows)), lambda i: prefixes[i].tobytes())]
    shared = [run for run in runs if len(run) > 1 and len(prefixes[run[0]])]
    prompt_of = {i: number for number, run in enumerate(shared) for i in run}
    order = [*prompt_of, *(i for i in range(len(rows)) if i not in prompt_of)]
    skipped = [len(prefixes[i]) if i in prompt_of else 0 for i in range(len(rows))]
    # Each segment's tokens, the position of its first, and its prompt.
    segments = [(prefixes[run[0]], 0, -1) for run in shared]
    predictors, size = {}, sum(len(tokens) for tokens, *_ in segments)
    for i in order:
        segments.append((rows[i].ids[skipped[i] : -1], skipped[i], prompt_of.get(i, -1)))
        predictors[i] = size + np.flatnonzero(rows[i].mask[skipped[i] + 1 :])
        size += len(segments[-1][0])
    if group is not None and size % group.size():
        segments.append((np.zeros(-size % group.size(), np.int32), 0, -1))
    table = table_of([len(tokens) for tokens, *_ in segments], [p for *_, p in segments])
    return Inputs(
        _flat([tokens for tokens, *_ in segments], device)[None],
        _flat([first + np.arange(len(tokens)) for tokens, first, _ in segments], device)[None],
        _flat([predictors[i] for i in range(len(rows))], device),
        _flat([row.ids[row.mask] for row in rows], device),
        Segments(table, group),
    )


def padded(rows: list[Row], device: torch.device) -> Inputs:
    """Padding goes on the right, where a causal model never sees it."""
    width = max(len(row.ids) for row in rows)
    ids = _flat([np.pad(row.ids, (0, width - len(row.ids))) for row in rows], device)
    return Inputs(
        ids.view(-1, width),
        torch.arange(width, device=device).expand(len(rows), -1),
        _flat([i * width + np.flatnonzero(row.mask) - 1 for i, row in enumerate(rows)], device),
        _flat([row.ids[row.mask] for row in rows], device),
    )


def _flat(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    return upload(np.concatenate(arrays).astype(np.int64), device)
