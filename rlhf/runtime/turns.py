"""The arbiter for roles that share GPUs: who computes, and whose state is in memory."""

import contextlib
import functools
import time
from collections.abc import Iterator
from typing import Any

from rlhf.planning.plan import Plan
from rlhf.runtime.groups import ClusterContext, WorkerGroup

STUCK_S = 10
"""The wait for a trainer whose call has already stalled, or needs a replica that is gone."""
RELEASE_S = 60
"""The wait for killed engines to give back their GPU memory."""


class Turns:
    """Makes the groups and sits under their `call`, so that a loop never thinks of sleep.

    A stop waits for a swap to end.
    """

    def __init__(self, cluster: ClusterContext, plan: Plan) -> None:
        layout, self._calls, self.sleep = plan.layout, cluster.calls, plan.memory.sleep
        self._bundles = {r: set(found) for r, found in layout.trainers.items() if r != "reward"}
        self.groups = {
            role: WorkerGroup(
                cluster, role, [[bundle] for bundle in found], functools.partial(self._take, role)
            )
            for role, found in layout.trainers.items()
        }
        self.rollout = self.groups["rollout"] = WorkerGroup(cluster, "rollout", layout.replicas)
        self._swapped = [role for role in layout.beside_rollout() if role in self._bundles]
        self.engine_awake = not self.sleep
        """With sleep, the engines are put to sleep before the trainers start."""
        self._in_sync = False

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Have the actor's parameters and the engines' weights in memory, and little else."""
        self._grant(list(self._bundles))
        with self._calls.uninterrupted():
            self._in_sync = True
            if self.sleep:
                self._on_swapped("offload_all_but_sync")
                self.rollout.wait(self.rollout.each("wake_weights"))
            yield
            if self.sleep:
                self._on_swapped("offload")
                self.rollout.wait(self.rollout.each("wake_cache"))
                self.engine_awake = True
            self._in_sync = False

    def clear_for(self, roles: list[str]) -> bool:
        """End every other role, and have these idle with their state in memory, for a last save.

        Replicas are killed rather than put to sleep, for they may be busy, stuck or dead.
        Gives whether it worked.
        """
        calls = self._calls
        self.rollout.end()
        patience_s = (
            min(STUCK_S, calls.stall_s) if self._in_sync or calls.stalled else calls.stall_s
        )
        if not calls.keep_only(roles, patience_s):
            return False
        for role in self.groups.keys() - {*roles, "rollout"}:
            self.groups[role].end()
        self.engine_awake = False
        if self.sleep:
            with calls.uninterrupted():
                calls.wait([call for role in roles for call in self.groups[role].each(_onload)])
        return True

    def end(self) -> None:
        for group in self.groups.values():
            group.end()

    def _take(self, role: str) -> None:
        """Collectives of two groups, interleaved on the same GPUs, would stall each other."""
        if own := self._bundles.get(role):
            self._grant(
                [r for r, found in self._bundles.items() if r != role and len(found & own) > 1]
            )

    def _grant(self, rivals: list[str]) -> None:
        for role in rivals:
            self.groups[role].drain()
        if self.sleep and self.engine_awake:
            self.rollout.drain()
            with self._calls.uninterrupted():
                self.rollout.wait(self.rollout.each("sleep"))
                self.engine_awake = False
                self._on_swapped("onload")

    def _on_swapped(self, method: str) -> None:
        self._calls.wait([c for role in self._swapped for c in self.groups[role].each(method)])


def _onload(worker: Any) -> None:
    import torch

    deadline = time.monotonic() + RELEASE_S
    while time.monotonic() < deadline:
        with contextlib.suppress(torch.OutOfMemoryError):
            return worker.onload()
        time.sleep(0.5)
    worker.onload()
