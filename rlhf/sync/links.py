"""The transports, from the driver: how a packed bucket gets within a replica's reach."""

from dataclasses import dataclass
from typing import Protocol

from rlhf.cluster.calls import Call
from rlhf.cluster.groups import WorkerGroup
from rlhf.errors import RunError
from rlhf.sync.buckets import Manifest


@dataclass
class Ends:
    actor: WorkerGroup
    rollout: WorkerGroup
    replicas: list[int]
    """Those that this link serves."""
    slot_size: int
    device: str
    timeout_s: float


class Link(Protocol):
    def connect(self, settings: dict[int, list[dict[str, str]]]) -> None:
        """`settings` has the NCCL variables of each replica's ranks. May be called again."""

    def send(self, manifest: Manifest) -> list[Call]:
        """Start moving a bucket; the replicas are told to receive it next."""


class Ipc:
    """Each replica rank reads the buffer of the actor rank that shares its device."""

    def __init__(self, ends: Ends) -> None:
        self.ends = ends
        rank_of = {seat.bundles[0]: seat.rank for seat in ends.actor.seats}
        self.servers = {
            replica: [rank_of[bundle] for bundle in ends.rollout.seats[replica].bundles]
            for replica in ends.replicas
        }

    def connect(self, settings: dict[int, list[dict[str, str]]]) -> None:
        actor, rollout = self.ends.actor, self.ends.rollout
        shares = {
            r: [actor.on(rank, "share") for rank in ranks] for r, ranks in self.servers.items()
        }
        rollout.wait(
            [rollout.on(r, "on_ranks", "map_buffers", actor.wait(c)) for r, c in shares.items()]
        )

    def send(self, manifest: Manifest) -> list[Call]:
        return []


class Broadcast:
    """The actor's first rank and every rank of the replicas, in one NCCL or gloo group."""

    def __init__(self, ends: Ends, backend: str) -> None:
        self.ends, self.backend = ends, backend

    def connect(self, settings: dict[int, list[dict[str, str]]]) -> None:
        ends, actor, rollout = self.ends, self.ends.actor, self.ends.rollout
        timeout = 2 * ends.timeout_s  # The driver's report of a stall comes first.
        ((address, ours),) = actor.wait([actor.on(0, "open_update_group", timeout)])
        for replica in ends.replicas if self.backend == "nccl" else ():
            if theirs := [found for found in settings[replica] if found != ours]:
                raise RunError(
                    f"{rollout.seats[replica]} has {theirs[0]}, but the actor has {ours}. Their "
                    "NCCL group would hang: set these alike with cluster.env"
                )
        width = len(rollout.seats[0].bundles)
        size = 1 + width * len(ends.replicas)
        joins = [actor.on(0, "join_update_group", self.backend, address, 0, size, timeout)]
        for position, replica in enumerate(ends.replicas):
            place = self.backend, address, 1 + position * width, size, timeout, ends.slot_size
            joins.append(rollout.on(replica, "on_ranks", "join_update_group", *place))
        actor.wait(joins)

    def send(self, manifest: Manifest) -> list[Call]:
        return [self.ends.actor.on(0, "broadcast", manifest["stamp"], manifest["size"])]
