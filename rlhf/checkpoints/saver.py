"""Saves from the driver: training waits only for the copy to host memory."""

import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from threading import Event
from typing import Any, Protocol

import ray

from rlhf.checkpoints.shard_files import Listing
from rlhf.checkpoints.store import Store
from rlhf.errors import RunError
from rlhf.runtime.failures import WorkerError
from rlhf.runtime.groups import WorkerGroup
from rlhf.runtime.host import WorkerInfo

GRACE_S = 60
"""How long a failed run waits for its last save. A rank may be stuck in a collective."""


class Saveable(Protocol):
    """A rank of a trained role: see `Trained`."""

    def save(self, folder: str) -> None:
        """Returns once this rank's share of the state is in host memory."""

    def saved(self) -> Listing | None:
        """Its files, once they are written."""


class Saver:
    def __init__(
        self,
        store: Store,
        groups: Sequence[WorkerGroup[Saveable]],
        keep: int,
        timeout_s: float,
        saved_step: int,
    ) -> None:
        self.saved_step = saved_step
        """That of the newest whole checkpoint, or 0."""
        self._store, self._groups, self._keep, self._timeout_s = store, groups, keep, timeout_s
        self._publisher, self._closing = ThreadPoolExecutor(1), Event()
        self._pending: Future[None] | None = None

    def lacks(self, step: int) -> bool:
        """Whether this step should be saved, and is not yet."""
        return self._keep > 0 and step > self.saved_step

    def save(self, state: dict[str, Any], suspect: bool = False) -> None:
        """Save what the trainers hold now as the step `state["step"]`, if that is lacking.

        Weights that may have caused an error are `suspect`. They never replace the only checkpoint.
        """
        self.wait()
        if not self.lacks(step := state["step"]):
            return
        try:
            folder = self._store.begin(step)
        except OSError as error:
            raise self._failure(step, error) from error
        for group in self._groups:
            with group.cluster.calls.uninterrupted():
                group.wait(group.call(Saveable.save, folder))
        keep = max(self._keep, 2) if suspect else self._keep
        self._pending = self._publisher.submit(self._publish, step, state, keep)

    def check(self) -> None:
        """Raise if the last save has failed."""
        if self._pending is not None and self._pending.done():
            self.wait()

    def wait(self) -> None:
        pending, self._pending = self._pending, None
        if pending is not None:
            pending.result()

    def settle(self) -> None:
        """After a failure elsewhere, give a save under way its chance to become whole."""
        if self._pending is not None:
            wait([self._pending], min(GRACE_S, self._timeout_s))

    def close(self) -> None:
        """Give up on a save that is not whole yet."""
        self._closing.set()
        self._publisher.shutdown()

    def _publish(self, step: int, state: dict[str, Any], keep: int) -> None:
        """Asks the ranks between their other calls, so that none of them waits for its disk."""
        waiting = [(group, info) for group in self._groups for info in group.members]
        files: Listing = {}
        deadline = time.monotonic() + self._timeout_s
        try:
            for group, info in waiting:
                while (written := self._ask(group, info, deadline)) is None:
                    if self._closing.wait(0.05):
                        return
                files |= written
            self._store.publish(step, state | {"files": files}, keep)
            self.saved_step = step
        except (OSError, ray.exceptions.RayTaskError) as error:
            if step not in self._store.published():
                self._store.discard(step)
            raise self._failure(step, getattr(error, "cause", error)) from error

    def _ask(self, group: WorkerGroup, info: WorkerInfo, deadline: float) -> Listing | None:
        answer = group.handles[info.rank].call_method.remote((Saveable.saved.__name__, ()))
        while not ray.wait([answer], timeout=0.2)[0] and not self._closing.is_set():
            if time.monotonic() > deadline:
                break
        if time.monotonic() > deadline:
            raise TimeoutError(f"{info} took more than run.stall_s")
        try:
            return None if self._closing.is_set() else ray.get(answer)
        except ray.exceptions.RayActorError as error:
            raise WorkerError(info, "save", error) from None

    def _failure(self, step: int, error: Any) -> RunError:
        return RunError(
            f"Saving {self._store.folder(step)} failed: {error}. Earlier checkpoints are intact"
        )
