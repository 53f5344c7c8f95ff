"""Connects the actor's ranks to the replicas' ranks, by the transport that the plan gives each."""

from collections import Counter
from dataclasses import replace
from typing import Any

import ray

from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.planning.plan import Plan
from rlhf.runtime.groups import WorkerGroup
from rlhf.runtime.host import WorkerInfo
from rlhf.sync.buckets import Bucket
from rlhf.sync.direct import Relay


class Links:
    def __init__(
        self, config: Config, plan: Plan, actor: WorkerGroup, rollout: WorkerGroup
    ) -> None:
        self._config, self._plan, self._actor, self._rollout = config, plan, actor, rollout
        self._calls = actor.cluster.calls
        self._relays: list[Any] = []

    def connect(self, buckets: list[Bucket]) -> None:
        """Agree on the buckets, and open every link. Call it again after replacing a replica."""
        actor, rollout, dtype = self._actor, self._rollout, self._plan.dtype
        settings = rollout.wait(rollout.each("on_ranks", "expect", buckets, dtype))
        rank_on = {info.bundles[0]: info.rank for info in actor.members}
        # Over IPC, each rank of a replica reads the buffer of the actor rank on its device.
        writers = {info.rank: [rank_on[b] for b in info.bundles] for info in self._using("ipc")}
        readers = Counter(rank for ranks in writers.values() for rank in ranks)
        readers[0] += bool(self._using("ray"))
        invitations = actor.wait(
            [actor.on(rank, "expect", buckets, dtype, readers[rank]) for rank in range(len(actor))]
        )
        attached = [
            rollout.on(replica, "on_ranks", "attach", [invitations[rank].pop() for rank in ranks])
            for replica, ranks in writers.items()
        ]
        rollout.wait(attached)
        if members := self._using("ray"):
            self._start_relays(members, invitations[0].pop(), max(b["size"] for b in buckets))
        actor.wait(actor.each("admit"))
        for backend in ("nccl", "gloo"):
            if members := self._using(backend):
                self._form_update_group(members, backend, settings)

    def _using(self, transport: str) -> list[WorkerInfo]:
        pairs = zip(self._rollout.members, self._plan.transports, strict=True)
        return [info for info, chosen in pairs if chosen == transport]

    def _form_update_group(
        self, members: list[WorkerInfo], backend: str, settings: list[list[dict[str, str]]]
    ) -> None:
        """Its first rank is the actor's. `settings` has each replica rank's NCCL variables."""
        actor, rollout = self._actor, self._rollout
        timeout = 2 * self._config.run.stall_s  # The driver's report of a stall comes first.
        ((address, ours),) = actor.wait([actor.on(0, "open_update_group", timeout)])
        for info in members if backend == "nccl" else ():
            if theirs := [found for found in settings[info.rank] if found != ours]:
                raise RunError(
                    f"{info} has {theirs[0]}, but the actor has {ours}. Their NCCL group would "
                    "hang: set these alike with cluster.env"
                )
        width = len(members[0].bundles)
        size = 1 + width * len(members)
        joins = [actor.on(0, "join_update_group", backend, address, 0, size, timeout)]
        for position, info in enumerate(members):
            place = backend, address, 1 + position * width, size, timeout
            joins.append(rollout.on(info.rank, "on_ranks", "join_update_group", *place))
        actor.wait(joins)

    def _start_relays(
        self, members: list[WorkerInfo], invitation: dict[str, Any], slot_size: int
    ) -> None:
        actor, calls, device = self._actor, self._calls, self._plan.device
        for relay in self._relays:
            ray.kill(relay)
        self._relays = source, *sinks = [self._spawn(info) for info in (actor.members[0], *members)]
        calls.wait([calls.watch(source.attach.remote(invitation), actor.members[0], "attach")])
        for sink, info in zip(sinks, members, strict=True):
            invited = sink.invite.remote(slot_size, device, len(info.bundles))
            (invitations,) = calls.wait([calls.watch(invited, info, "invite")])
            calls.wait([self._rollout.on(info.rank, "on_ranks", "attach", invitations)])
            calls.wait([calls.watch(sink.admit.remote(), info, "admit")])
        backend = self._config.sync.ray_backend or ("nccl" if device == "cuda" else "gloo")
        actor.wait([actor.on(0, "join_relays", source, sinks, backend)])

    def _spawn(self, info: WorkerInfo) -> Any:
        info = replace(info, log=info.log.with_stem(f"{info.log.stem}-relay"))
        return self._actor.cluster.spawn(Relay, info, enable_tensor_transport=True)
