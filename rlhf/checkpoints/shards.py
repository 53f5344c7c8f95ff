"""Saves and loads one rank's share of a role's state. The ranks exchange nothing for it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace

import torch

from rlhf.checkpoints import shard_files
from rlhf.checkpoints.pieces import Box, PerDim, Piece, RankState, overlap, without
from rlhf.checkpoints.shard_files import Listing, Reader, ShardFile, StoredPiece
from rlhf.errors import InputError, RunError

READERS = 8
"""Threads, which hide a remote store's latency."""
_WRITER = ThreadPoolExecutor(1)


def save(folder: str, role: str, rank: int, state: RankState) -> Future[Listing]:
    """Copy to the host now, and write in the background."""
    name = f"{role}-{rank}.safetensors"
    own, shapes = [_on_host(piece) for piece in _to_write(state)], state.shapes
    return _WRITER.submit(lambda: {name: shard_files.write(f"{folder}/{name}", shapes, own)})


def _to_write(state: RankState) -> Iterator[Piece]:
    """Copies lay their pieces end to end, and each takes the rows that start in its stretch."""
    pieces = [piece for piece in state.pieces if piece.tensor.numel()]
    total, passed = sum(piece.tensor.numel() for piece in pieces), 0
    stretch = [total * copy // state.copies for copy in (state.copy, state.copy + 1)]
    for piece in pieces:
        rows, width = len(torch.atleast_1d(piece.tensor)), math.prod(piece.tensor.shape[1:])
        start, end = (min(max(-((passed - edge) // width), 0), rows) for edge in stretch)
        passed += rows * width
        if end - start == rows:
            yield piece
        elif end > start:
            offset = (piece.offset[0] + start, *piece.offset[1:])
            yield replace(piece, offset=offset, tensor=piece.tensor[start:end])


def _on_host(piece: Piece) -> Piece:
    copy = torch.empty(piece.tensor.shape, dtype=torch.float32)
    return replace(piece, tensor=copy.copy_(piece.tensor))


def load(
    files: list[ShardFile],
    state: RankState,
    rank: int = 0,
    ranks: int = 1,
    frozen: tuple[str, ...] = (),
) -> None:
    """Fill the pieces from a checkpoint of any layout. Raises `Damaged` if what it reads is.

    What it holds under the `frozen` prefixes is not read: the first release saved vision towers.
    """
    with ThreadPoolExecutor(READERS) as pool:
        reads = [
            pool.submit(reader.read, entry, box, piece.part(box))
            for reader, entry, box, piece in _locate(files, state, (rank + 0.5) / ranks, frozen)
        ]
    for read in reads:
        read.result()


def _locate(
    files: list[ShardFile], state: RankState, place: float, frozen: tuple[str, ...]
) -> Iterator[tuple[Reader, StoredPiece, Box, Piece]]:
    """Find each part of each piece. `place`, from 0 to 1, is this rank's among the ranks.

    Layouts deal a model out in the order of the ranks. So the search begins with the file at the
    same place, and spreads until nothing is missing. Mostly it opens one file, or a few.
    """
    order = sorted(range(len(files)), key=lambda i: abs((i + 0.5) / len(files) - place))
    readers: Iterator[Reader] = (Reader(files[i]) for i in order)
    shapes: dict[str, PerDim] = {}
    if files[0].header_crc32 is None:  # A file of format 1 knows only its own parameters.
        readers = iter(opened := list(readers))
        shapes = {name: shape for reader in opened for name, shape in reader.shapes.items()}
    missing: dict[tuple[str, str], list[tuple[Piece, Box]]] = defaultdict(list)
    for piece in state.pieces:
        if piece.tensor.numel():
            missing[_canonical(piece.parameter), piece.key].append((piece, piece.box))
    wanted = {(_canonical(name), shape) for name, shape in state.shapes.items()}
    for reader in readers:
        stored = (shapes or reader.shapes).items()
        trained = {(_canonical(n), shape) for n, shape in stored if not n.startswith(frozen)}
        if odd := sorted(dict(trained ^ wanted)):
            raise InputError(f"the checkpoint and the model differ in {', '.join(odd[:3])}")
        for (parameter, key), entries in reader.entries.items():
            name = _canonical(parameter), key
            for entry in entries:
                for piece, box in missing.pop(name, []):
                    if (found := overlap(box, entry.box)) is not None:
                        yield reader, entry, found, piece
                    for rest in [box] if found is None else without(box, found):
                        missing[name].append((piece, rest))
        if not missing:
            return
    raise RunError(f"the checkpoint lacks part of {'/'.join(min(missing))}")


def _canonical(parameter: str) -> str:
    """The first release loaded only the language model of some models with a vision tower."""
    return parameter.replace(".language_model.", ".")
