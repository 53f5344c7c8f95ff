"""Describes the parts of a model's state that one rank holds, however the model is sharded."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

PerDim = tuple[int, ...]
"""A tensor's shape, or an offset in it."""
Box = tuple[range, ...]
"""A rectangular part of a tensor: the indices that it covers in each dimension."""


@dataclass(frozen=True)
class Piece:
    """A box of one of a parameter's tensors, such as some rows of its `exp_avg`."""

    parameter: str
    key: str
    offset: PerDim
    """Where the box starts in the whole tensor."""
    tensor: Tensor
    """A detached view of the rank's own memory: a save reads it, and a load writes to it."""

    @property
    def box(self) -> Box:
        return box_at(self.offset, self.tensor.shape)

    def part(self, box: Box) -> Tensor:
        """The view of a box that lies inside this one."""
        return self.tensor[within(box, self.offset)]


@dataclass(frozen=True)
class RankState:
    """What one rank holds of the trained parameters and their optimizer state."""

    shapes: dict[str, PerDim]
    """The whole shape of every trained parameter of the model, on this rank or not."""
    pieces: list[Piece]
    copy: int = 0
    copies: int = 1
    """If several ranks hold the same pieces, each writes a part. This one is number `copy`."""


def box_at(offset: PerDim, shape: PerDim) -> Box:
    return tuple(range(start, start + size) for start, size in zip(offset, shape, strict=True))


def within(box: Box, offset: PerDim) -> tuple[slice, ...]:
    """The index of `box` in a tensor that starts at `offset`."""
    return tuple(slice(r.start - o, r.stop - o) for r, o in zip(box, offset, strict=True))


def overlap(a: Box, b: Box) -> Box | None:
    both = tuple(
        range(max(x.start, y.start), min(x.stop, y.stop)) for x, y in zip(a, b, strict=True)
    )
    return both if all(both) else None


def without(box: Box, hole: Box) -> list[Box]:
    """Boxes that cover the rest of `box`, given a hole inside it."""
    return [
        (*hole[:dim], side, *box[dim + 1 :])
        for dim, (outer, inner) in enumerate(zip(box, hole, strict=True))
        for side in (range(outer.start, inner.start), range(inner.stop, outer.stop))
        if side
    ]


def from_flat(shape: PerDim, start: int, flat: Tensor) -> Iterator[tuple[PerDim, Tensor]]:
    """Cut a range of a flattened tensor, as ZeRO holds it, into boxes: offsets and views.

    `flat` begins at element `start`. What lies past the tensor's end is padding.
    """
    flat = flat[: max(math.prod(shape) - start, 0)]
    while len(flat):
        if not shape:
            yield (), flat.view(())
            return
        width = math.prod(shape[1:])
        row, column = divmod(start, width)
        if column or len(flat) < width:  # Part of a row.
            count = min(width - column, len(flat))
            for offset, view in from_flat(shape[1:], column, flat[:count]):
                yield (row, *offset), view[None]
        else:
            count = len(flat) // width * width
            yield (row, *[0] * len(shape[1:])), flat[:count].view(-1, *shape[1:])
        start, flat = start + count, flat[count:]
