"""`sync.transport=ray`: Ray's direct tensor transport, between couriers.

That transport needs a Ray actor at each end, which an engine's ranks are not, and over gloo it
takes torch's default process group, which is the trainer's. So a small actor stands beside the
sending rank and beside each replica, and shares its buffer with them.
"""

from dataclasses import replace
from typing import Any

import ray
import torch
from ray.experimental.collective import create_collective_group
from torch import Tensor

from rlhf.cluster.calls import Call
from rlhf.cluster.host import Host, Seat
from rlhf.sync import buckets
from rlhf.sync.links import Ends
from rlhf.sync.shared import SharedBuffer, finish_work, open_shared


class Courier(Host):
    def map_buffer(self, handle: dict[str, Any]) -> None:
        self._slots = open_shared(handle).view(buckets.SLOTS, -1)

    def allocate(self, slot_size: int, device: str, ranks: int) -> list[dict[str, Any]]:
        self._buffer = SharedBuffer(buckets.SLOTS * slot_size, torch.device(device))
        self._slots = self._buffer.tensor.view(buckets.SLOTS, -1)
        return [self._buffer.handle() for _ in range(ranks)]

    def read(self, stamp: int, size: int) -> Tensor:
        copy = self._slots[stamp % buckets.SLOTS, :size].clone()
        finish_work(copy.device)
        return copy

    def write(self, stamp: int, bucket: Tensor) -> None:
        self._slots[stamp % buckets.SLOTS, : len(bucket)].copy_(bucket)
        finish_work(self._slots.device)


class Direct:
    def __init__(self, ends: Ends, backend: str) -> None:
        self.ends, self.backend = ends, backend
        self._couriers: list[tuple[Any, Seat]] = []

    def connect(self, settings: dict[int, list[dict[str, str]]]) -> None:
        ends, actor, rollout = self.ends, self.ends.actor, self.ends.rollout
        calls = actor.site.calls
        for courier, _ in self._couriers:
            ray.kill(courier)
        seats = [actor.seats[0], *(rollout.seats[replica] for replica in ends.replicas)]
        self._couriers = [self._spawn(seat) for seat in seats]
        (source, seat), *sinks = self._couriers
        (handle,) = actor.wait([actor.on(0, "share")])
        ready = [calls.watch(source.map_buffer.remote(handle), seat, "map_buffer")]
        for sink, seat in sinks:
            allocated = sink.allocate.remote(ends.slot_size, ends.device, len(seat.bundles))
            (handles,) = calls.wait([calls.watch(allocated, seat, "allocate")])
            ready.append(rollout.on(seat.rank, "on_ranks", "map_buffers", handles))
        calls.wait(ready)
        if self.backend != "nixl":
            create_collective_group([courier for courier, _ in self._couriers], self.backend)

    def send(self, manifest: buckets.Manifest) -> list[Call]:
        (source, _), *sinks = self._couriers
        calls, stamp = self.ends.actor.site.calls, manifest["stamp"]
        bucket = source.read.options(tensor_transport=self.backend).remote(stamp, manifest["size"])
        # The reference must be an argument of its own: nested in a list, its tensor is lost.
        writes = [calls.watch(s.write.remote(stamp, bucket), seat, "write") for s, seat in sinks]
        calls.wait(writes)
        return []

    def _spawn(self, seat: Seat) -> tuple[Any, Seat]:
        seat = replace(seat, log=seat.log.with_stem(f"{seat.log.stem}-courier"))
        return self.ends.actor.site.spawn(Courier, seat, enable_tensor_transport=True), seat
