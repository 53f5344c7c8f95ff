"""Starts a sync and collects its proofs. The ranks move the buckets among themselves."""

import time
from collections.abc import Callable

from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.models import DTYPES, Shape
from rlhf.planning.plan import Plan
from rlhf.runtime.turns import Turns
from rlhf.sync import buckets
from rlhf.sync.links import Links

DEATH_NOTICE_S = 10
"""How long an engine may take to notice that one of its processes is gone."""


class Syncer:
    def __init__(
        self, config: Config, plan: Plan, shape: Shape, turns: Turns, updates: Callable[[], int]
    ) -> None:
        """`updates` gives the optimizer steps that the actor's weights should have had."""
        self.actor, self.rollout = turns.groups["actor"], turns.rollout
        self.turns, self.plan, self._updates = turns, plan, updates
        # From the model's config, not from what the actor holds.
        size = config.sync.bucket_mib * 2**20
        self._buckets = buckets.lay_out(shape.tensors, DTYPES[plan.dtype], size)
        self._links = Links(config, plan, self.actor, self.rollout)
        self._next_stamp = 1
        self.version = 0
        """The version of the weights that were last synced."""
        self.engine_gib = 0.0
        """The most GPU memory that torch has held in any engine rank."""

    def connect(self) -> None:
        self._links.connect(self._buckets)

    def prove(self) -> None:
        """Zero the engines and sync: they must end up as they were when loaded from disk.

        That shows every engine parameter to be written, with the right tensor, in the right place.
        """
        rollout = self.rollout
        with self.turns.syncing():
            rollout.wait(rollout.each("on_ranks", "zero"))
            self._transfer(0)
            rollout.wait(rollout.each("compare_with_disk"))

    def sync(self, version: int) -> None:
        with self.turns.syncing():
            self._transfer(version)
        self.version = version

    def wake(self, version: int) -> None:
        """Engines that slept for a save, or a loop's own call, get back the weights they had."""
        if not self.turns.engine_awake and version == self.version:
            self.sync(version)

    def _transfer(self, version: int) -> None:
        first = self._next_stamp
        self._next_stamp += len(self._buckets)
        received = self.rollout.each("sync", version, first, self._updates())
        sent = self.actor.each("send", first)
        for info, broken in zip(self.actor.members, self.actor.wait(sent), strict=True):
            if broken:
                for _ in range(DEATH_NOTICE_S):  # A replica that has died explains it better.
                    self.rollout.wait(self.rollout.each("check_alive"))
                    time.sleep(1)
                raise RunError(f"{info} could not send its weights: {broken}")
        self.engine_gib = max(self.rollout.wait(received))
