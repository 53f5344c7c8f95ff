"""Divides the attention of a packed micro-batch into blocks, each of them one kernel call."""

import functools
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rlhf.training.transfer import upload

SEGMENT_COST = 128
"""Flash attention's backward pass pads its work space by this many rows for each segment."""
COPIED = 0.5
"""Copied keys for each token, up to which copying is cheaper than a second call."""
LEAST_COST = 2**14
"""A block may always have this many keys."""


@dataclass(frozen=True)
class Block:
    """Runs of queries, each with its run of keys, as a variable-length kernel takes them."""

    queries: slice
    keys: slice | Tensor
    query_starts: np.ndarray
    key_starts: np.ndarray
    """Both count from the block's first row, and end with its length."""
    starts: Tensor
    """The same two, on the device."""
    causal: bool
    """If so, a run's last query lines up with its last key."""
    window: int | None


def table_of(sizes: list[int], prompts: list[int]) -> Tensor:
    """Each segment's tokens, then the number of the segment that is its prompt, or -1.

    Shared prompts come first, and then their replies, in the same order. No segment is empty.
    """
    return torch.tensor([*sizes, *prompts], dtype=torch.int32, device="cpu")


def blocks_of(
    table: Tensor, window: int | None, device: torch.device
) -> tuple[list[Block], list[Block]]:
    """Causal blocks, which hold every query once and in order; and replies against prompts."""
    return _blocks(table.numpy().tobytes(), window, device)


@functools.lru_cache(maxsize=8)  # Every layer asks, in both passes.
def _blocks(
    table: bytes, window: int | None, device: torch.device
) -> tuple[list[Block], list[Block]]:
    sizes, prompts = np.frombuffer(table, np.int32).reshape(2, -1)
    starts, is_reply = _starts(sizes), prompts >= 0
    before = np.where(is_reply, sizes[prompts], 0)
    window = window if window and (before + sizes).max() > window else None
    # A reply can instead get a copy of its prompt's keys, which lasts for one call. That is faster
    # for short prompts, and no mask of the kernel's fits a window that ends inside a prompt.
    if window or 0 < before.sum() <= COPIED * sizes.sum():
        seen = np.minimum(before, window - 1) if window else before
        spans = zip(starts[prompts + 1], seen, starts[:-1], sizes, strict=True)
        keys = [np.r_[end - count : end, start : start + size] for end, count, start, size in spans]
        return _causal(sizes, keys, window, device), []
    causal = _causal(sizes, None, None, device)
    if not is_reply.any():
        return causal, []
    replies = np.bincount(prompts[is_reply], sizes[is_reply]).astype(int)
    shared = int(starts[len(replies)])
    queries = slice(shared, shared + int(replies.sum()))
    return causal, [_block(queries, slice(shared), replies, sizes[: len(replies)], device)]


def _causal(
    sizes: np.ndarray, keys: list[np.ndarray] | None, window: int | None, device: torch.device
) -> list[Block]:
    """Cut so that a call's work space is in proportion to the micro-batch's tokens."""
    starts = _starts(sizes).tolist()
    key_sizes = sizes if keys is None else np.array([len(own) for own in keys])
    numbers = _starts(key_sizes + SEGMENT_COST)[:-1] // max(2 * starts[-1], LEAST_COST)
    firsts = np.unique(numbers, return_index=True)[1].tolist()
    blocks = []
    for first, end in zip(firsts, [*firsts[1:], len(sizes)], strict=True):
        rows, part = slice(starts[first], starts[end]), slice(first, end)
        seen = rows if keys is None else upload(np.concatenate(keys[part]), device)
        blocks.append(_block(rows, seen, sizes[part], key_sizes[part], device, True, window))
    return blocks


def _block(
    queries: slice,
    keys: slice | Tensor,
    query_sizes: np.ndarray,
    key_sizes: np.ndarray,
    device: torch.device,
    causal: bool = False,
    window: int | None = None,
) -> Block:
    starts = np.stack([_starts(query_sizes), _starts(key_sizes)]).astype(np.int32)
    return Block(queries, keys, starts[0], starts[1], upload(starts, device), causal, window)


def _starts(sizes: np.ndarray) -> np.ndarray:
    return np.concatenate([[0], np.cumsum(sizes)])
