"""`sync.transport=ray`: Ray's direct tensor transport, between relays.

That transport needs a Ray actor at each end, which an engine's ranks are not, and over gloo it
takes torch's default process group, which is the trainer's. So a small actor stands beside the
sending rank and beside each replica, and shares its buffer with them.
"""

from typing import Any

import torch
from ray.experimental.collective import create_collective_group
from torch import Tensor

from rlhf.runtime.host import Host
from rlhf.sync.shared import SharedSlots, SlotReader, finish_work


class Relay(Host):
    def attach(self, invitation: dict[str, Any]) -> None:
        self._source = SlotReader(invitation)

    def read(self, stamp: int, size: int) -> Tensor:
        copy = self._source.take(stamp, size).clone()
        finish_work(copy.device)
        return copy

    def invite(self, slot_size: int, device: str, ranks: int) -> list[dict[str, Any]]:
        self._slots = SharedSlots(slot_size, torch.device(device))
        return self._slots.invite(ranks)

    def accept_readers(self) -> None:
        self._slots.accept_readers()

    def write(self, stamp: int, bucket: Tensor) -> None:
        self._slots.slot(stamp)[: len(bucket)].copy_(bucket)
        self._slots.hand_over()


class Relays:
    """Runs in the sending rank, since only the process that made a group may use it."""

    def __init__(self, source: Any, sinks: list[Any], backend: str) -> None:
        self._source, self._sinks, self._backend = source, sinks, backend
        if backend != "nixl":
            create_collective_group([source, *sinks], backend)

    def start(self, stamp: int, size: int) -> list[Any]:
        """Have the source take its next bucket and pass it on. Gives the writes to wait for."""
        bucket = self._source.read.options(tensor_transport=self._backend).remote(stamp, size)
        # The reference must be an argument of its own: nested in a list, its tensor is lost.
        return [sink.write.remote(stamp, bucket) for sink in self._sinks]
