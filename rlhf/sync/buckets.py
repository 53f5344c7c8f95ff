"""A bucket: named tensors laid out in one byte buffer, behind a stamp, under one checksum."""

import math
from typing import TypedDict

import torch
from torch import Tensor

ALIGN = 256
ROW = 1024
"""Words of 8 bytes in a row of the checksum. A bucket holds whole rows."""
SLOTS = 2
"""One bucket is packed while the one before is loaded."""

Entry = tuple[str, list[int], int]
"""Name, shape and byte offset."""


class Manifest(TypedDict):
    """Travels apart from the bytes, through the driver. Plain types, for the engines' RPC."""

    stamp: int
    """Counts the buckets ever sent, so that a buffer which nothing was written to is noticed."""
    size: int
    checksum: int
    entries: list[Entry]


def group_names(shapes: dict[str, tuple[int, ...]], elements: float) -> list[list[str]]:
    """Cut the names, in order, into groups of at most `elements`. No tensor is split."""
    groups: list[list[str]] = []
    total = 0
    for name, shape in shapes.items():
        total += math.prod(shape)
        if not groups or total > elements:
            groups.append([])
            total = math.prod(shape)
        groups[-1].append(name)
    return groups


def padded(size: int, unit: int = ALIGN) -> int:
    return -(-size // unit) * unit


def size_of(shapes: list[tuple[int, ...]], dtype: torch.dtype) -> int:
    return padded(ALIGN + sum(padded(math.prod(s) * dtype.itemsize) for s in shapes), 8 * ROW)


def view(buffer: Tensor, entry: Entry, dtype: torch.dtype) -> Tensor:
    _, shape, offset = entry
    return buffer[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape)


def stamp_of(buffer: Tensor) -> Tensor:
    return buffer[:8].view(torch.int64)


def checksum(tensor: Tensor) -> int:
    """Runs on the tensor's device, at the speed of its memory.

    Row and column sums, modulo 2**64, each get their own odd weight, so that any one changed word
    changes the result, and so does data that has moved.
    """
    data = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if len(data) % (8 * ROW) or data.storage_offset() % 8:
        data = torch.cat([data, data.new_zeros(-len(data) % (8 * ROW))])
    words = data.view(torch.int64).view(-1, ROW)
    rows, columns = words.sum(1), words.sum(0)
    return int(_weighted(rows) + 2 * _weighted(columns))


def _weighted(sums: Tensor) -> Tensor:
    places = torch.arange(1, len(sums) + 1, device=sums.device)
    return (sums * (places * places * 0x1E3779B97F4A7C16 + 1)).sum()
