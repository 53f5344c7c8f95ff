"""The trainer's end of a sync."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rlhf.cluster import environment, stores
from rlhf.cluster.host import Seat
from rlhf.sync import buckets
from rlhf.sync.shared import SharedBuffer, finish_work
from rlhf.sync.update_group import UpdateGroup


class Sender:
    """A mix-in for the actor's ranks. All of them gather; those with a buffer also pack."""

    seat: Seat
    device: torch.device
    _buffer: SharedBuffer | None = None

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        raise NotImplementedError

    def allocate(self, slot_size: int) -> None:
        self._buffer = SharedBuffer(buckets.SLOTS * slot_size, self.device)
        self._slots = self._buffer.tensor.view(buckets.SLOTS, slot_size)

    def share(self) -> dict[str, Any]:
        if self._buffer is None:
            raise RuntimeError("this rank serves no replica")
        return self._buffer.handle()

    def open_update_group(self, timeout_s: float) -> tuple[stores.Address, dict[str, str]]:
        self._update_store, address = stores.open_store(self.seat.host, timeout_s)
        return address, environment.nccl_settings()

    def join_update_group(self, *args: Any) -> None:
        self.update_group = UpdateGroup(*args)

    @torch.no_grad()
    def pack(self, names: list[str], stamp: int) -> buckets.Manifest | None:
        if self._buffer is None:
            for _ in self.weights(names):
                pass
            return None
        buffer, end = self._slots[stamp % buckets.SLOTS], buckets.ALIGN
        entries = []
        for name, tensor in self.weights(names):
            entries.append((name, list(tensor.shape), end))
            buckets.view(buffer, entries[-1], tensor.dtype).copy_(tensor)
            end += buckets.padded(tensor.nbytes)
        buckets.stamp_of(buffer).fill_(stamp)
        size = buckets.padded(end, 8 * buckets.ROW)
        finish_work(self.device)
        if self.seat.rank:  # Every copy is checked against the first rank's sum.
            return None
        checksum = buckets.checksum(buffer[:size])
        return {"stamp": stamp, "size": size, "checksum": checksum, "entries": entries}

    def broadcast(self, stamp: int, size: int) -> None:
        self.update_group.broadcast(self._slots[stamp % buckets.SLOTS, :size])
