"""Turns the payloads of a micro-batch into a model's input tensors."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rlhf.training.attention import Segments


@dataclass
class Row:
    """One sample."""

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
    ids, positions, keys, predictors = [], [], [], []
    prefix, prefix_keys, size = None, np.arange(0), 0

    def add(tokens: np.ndarray, visible: np.ndarray) -> np.ndarray:
        nonlocal size
        own = np.arange(size, size + len(tokens))
        if len(tokens):
            ids.append(tokens)
            positions.append(len(visible) + np.arange(len(tokens)))
            keys.append(np.concatenate([visible, own]))
        size += len(tokens)
        return own

    for row in rows:
        split = row.prompt_length - 1
        if prefix is None or not np.array_equal(prefix, row.ids[:split]):
            prefix = row.ids[:split]
            prefix_keys = add(prefix, np.arange(0))
        predictors.append(add(row.ids[split:-1], prefix_keys)[row.mask[split + 1 :]])
    if group is not None:
        add(np.zeros(-size % group.size(), np.int32), np.arange(0))
    query_sizes, key_sizes = list(map(len, ids)), list(map(len, keys))
    starts = (
        upload(np.cumsum([0, *sizes], dtype=np.int32), device) for sizes in (query_sizes, key_sizes)
    )
    segments = Segments(
        _flat(keys, device),
        next(starts),
        next(starts),
        query_sizes,
        key_sizes,
        max(key_sizes),
        group,
    )
    return Inputs(
        _flat(ids, device)[None],
        _flat(positions, device)[None],
        _flat(predictors, device),
        _flat([row.ids[row.mask] for row in rows], device),
        segments,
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


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """A plain copy would wait for the GPU to end the last pass, and then leave it idle."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def _flat(arrays: list[np.ndarray], device: torch.device) -> Tensor:
    return upload(np.concatenate(arrays).astype(np.int64), device)
