"""The arbiter for roles that share GPUs: who computes, and whose state is in memory."""

import contextlib
import functools
from collections.abc import Iterator

from rlhf.cluster.groups import WorkerGroup
from rlhf.cluster.plan import Plan


class Turns:
    """Sits under the groups' `call`, so that a loop never has to think of sleep or offload.

    A stop waits for a swap to end: a trainer whose state is half moved cannot be saved.
    """

    def __init__(self, plan: Plan, rollout: WorkerGroup, trainers: dict[str, WorkerGroup]) -> None:
        self.rollout, self.trainers, self.sleep = rollout, trainers, plan.memory.sleep
        self.swapped = [trainers[r] for r in plan.layout.beside_rollout() if r in trainers]
        self.engine_awake = not self.sleep
        """With sleep, the engines are put to sleep before the trainers start."""
        bundles = {role: set(plan.layout.trainers[role]) for role in trainers}
        for role, group in trainers.items():
            rivals = [
                other
                for name, other in trainers.items()
                if name != role and len(bundles[name] & bundles[role]) > 1
            ]
            group.before_call = functools.partial(self._grant, rivals)

    def _grant(self, rivals: list[WorkerGroup]) -> None:
        """Collectives of two groups, interleaved on the same GPUs, would stall each other."""
        for rival in rivals:
            rival.drain()
        if self.sleep and self.engine_awake:
            self.rollout.drain()
            with self.rollout.site.calls.uninterrupted():
                self.rollout.wait(self.rollout.each("sleep"))
                self.engine_awake = False
                self._on_swapped("onload")

    @contextlib.contextmanager
    def syncing(self) -> Iterator[None]:
        """Have the actor's parameters and the engines' weights in memory, and little else."""
        self._grant(list(self.trainers.values()))
        with self.rollout.site.calls.uninterrupted():
            if self.sleep:
                self._on_swapped("offload_all_but_sync")
                self.rollout.wait(self.rollout.each("wake_weights"))
            yield
            if self.sleep:
                self._on_swapped("offload")
                self.rollout.wait(self.rollout.each("wake_cache"))
                self.engine_awake = True

    def _on_swapped(self, method: str) -> None:
        self.rollout.wait([call for group in self.swapped for call in group.each(method)])
