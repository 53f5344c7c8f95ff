"""Owns what is on the GPUs: whose turn it is, who is swapped out, and the engines' version."""

import contextlib
import enum
import functools
import time
from collections.abc import Iterator
from typing import Protocol, TypeVar

from rlhf.planning.plan import Plan
from rlhf.runtime.groups import ClusterContext, WorkerGroup

STUCK_S = 10
"""The wait for a trainer whose call has already stalled, or needs a replica that is gone."""
RELEASE_S = 60
"""The wait for killed engines to give back their GPU memory."""


class Swappable(Protocol):
    """A trainer rank (`Worker`), which makes room for a sleeping engine to wake."""

    def offload(self, keep_weights: bool) -> None: ...

    def onload(self) -> None: ...


class Sleeper(Protocol):
    """A replica (`SyncedReplica`) or its engine, which makes room for the trainers."""

    async def sleep(self) -> None:
        """Free weights and KV cache. The weights are lost."""

    async def wake_weights(self) -> None: ...

    async def wake_cache(self) -> None: ...


S = TypeVar("S", bound=Swappable)


class Engines(enum.Enum):
    """The state of the replicas' engines. Only with `placement.sleep` is anything swapped."""

    SERVING = enum.auto()
    """They hold `Residency.version`, and take requests. Trainers beside them are swapped out."""
    ASLEEP = enum.auto()
    """They hold nothing, and the trainers are in memory."""
    SYNCING = enum.auto()
    """A sync is running, or has failed. Of the trainers, only the actor's weights are in memory."""
    ENDED = enum.auto()
    """They were killed, for a last save."""


class Residency:
    """Gives roles their turns on shared GPUs, and swaps their memory.

    It sits under the trainers' `call`, so a loop never thinks of sleep. A stop waits for a swap.
    """

    def __init__(self, cluster: ClusterContext, plan: Plan, replicas: WorkerGroup[Sleeper]) -> None:
        self.engines = Engines.SERVING
        self.version = 0
        """Of the weights that the engines hold, or held before they slept. The disk's are 0."""
        self._cluster, self._calls, self._replicas = cluster, cluster.calls, replicas
        self._layout, self.swaps = plan.layout, plan.memory.sleep
        self._trainers: dict[str, WorkerGroup[Swappable]] = {}

    def add_trainer(self, role: str, kind: type[S]) -> WorkerGroup[S]:
        """Start the processes of the actor, the critic or the reference."""
        bundles = [[bundle] for bundle in self._layout.trainers[role]]
        turn = functools.partial(self._take_turn, role)
        group = WorkerGroup(self._cluster, role, kind, bundles, turn)
        self._trainers[role] = group
        return group

    def sleep_engines(self) -> None:
        """Free the engines' memory, once their requests are done."""
        self._replicas.drain()
        with self._calls.uninterrupted():
            self._calls.wait(self._replicas.call_now(Sleeper.sleep))
            self.engines = Engines.ASLEEP

    @contextlib.contextmanager
    def syncing(self, version: int) -> Iterator[None]:
        """Have the actor's parameters and the engines' weights in memory, and little else."""
        self._make_way(list(self._trainers))
        with self._calls.uninterrupted():
            self.engines = Engines.SYNCING
            if self.swaps:
                self._offload(but_weights_of="actor")
                self._calls.wait(self._replicas.call_now(Sleeper.wake_weights))
            yield
            if self.swaps:
                self._offload()
                self._calls.wait(self._replicas.call_now(Sleeper.wake_cache))
            self.engines, self.version = Engines.SERVING, version

    def clear_for(self, roles: list[str]) -> bool:
        """End the other trainers and the engines, and have these roles idle and in memory.

        Replicas are killed rather than put to sleep, for they may be busy, stuck or dead.
        Gives whether it worked.
        """
        calls = self._calls
        stuck = self.engines is Engines.SYNCING or calls.stalled
        self._replicas.end()
        self.engines = Engines.ENDED
        if not calls.keep_only(roles, min(STUCK_S, calls.stall_s) if stuck else calls.stall_s):
            return False
        for role in self._trainers.keys() - roles:
            self._trainers[role].end()
        if self.swaps:
            with calls.uninterrupted():
                calls.wait([c for role in roles for c in self._trainers[role].call_now(_onload)])
        return True

    def _take_turn(self, role: str) -> None:
        """Collectives of two groups, interleaved on the same GPUs, would stall each other."""
        bundles = self._layout.trainers
        own, others = set(bundles[role]), self._trainers.keys() - {role}
        self._make_way([other for other in others if len(own.intersection(bundles[other])) > 1])

    def _make_way(self, rivals: list[str]) -> None:
        for role in rivals:
            self._trainers[role].drain()
        if self.swaps and self.engines is Engines.SERVING:
            self._replicas.drain()
            with self._calls.uninterrupted():
                self.sleep_engines()
                self._calls.wait([c for g in self._swapped() for c in g.call_now(Swappable.onload)])

    def _offload(self, but_weights_of: str = "") -> None:
        calls = [g.call_now(Swappable.offload, g.role == but_weights_of) for g in self._swapped()]
        self._calls.wait([call for own in calls for call in own])

    def _swapped(self) -> list[WorkerGroup[Swappable]]:
        beside = self._layout.beside_rollout()
        return [group for role, group in self._trainers.items() if role in beside]


def _onload(worker: Swappable) -> None:
    import torch

    deadline = time.monotonic() + RELEASE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(torch.OutOfMemoryError):
            return worker.onload()
        time.sleep(0.5)
    worker.onload()
