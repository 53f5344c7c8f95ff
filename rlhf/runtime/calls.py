"""Watches every call in flight, so that the first error anywhere surfaces at the next wait."""

import contextlib
import queue
import re
import time
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import ray

from rlhf.errors import EngineDied, InputError, PeerDied, RunError
from rlhf.runtime.host import WorkerInfo

Span = tuple[str, str, float, float]
"""Role, name, start and end."""
DEATH_NOTICE_S = 2
MEMORY_KEYS = {
    "rollout": "rollout.memory_fraction, rollout.tensor_parallel or placement.sleep",
    "reference": "actor.micro_batch_tokens or reference.offload",
}
TRAINER_KEYS = (
    "actor.micro_batch_tokens, actor.gradient_checkpointing, actor.zero_stage, actor.offload or "
    "placement.sleep"
)


@dataclass(eq=False)
class Call:
    info: WorkerInfo
    name: str
    bulk: Any = None
    """A reference to the call's second result, which the driver never fetches."""
    on_all_ranks: bool = False
    """Only then can it hold collectives."""
    began: float = field(default_factory=time.time)
    done: bool = False
    value: Any = None
    retriable: bool = False
    lost: "WorkerError | None" = None
    """If the worker of a retriable call dies, this is set and nothing is raised."""


class WorkerError(RunError):
    def __init__(self, call: Call, error: BaseException) -> None:
        cause = getattr(error, "cause", None)
        self.of_peer = isinstance(cause, PeerDied)
        gone = isinstance(error, ray.exceptions.RayActorError) or isinstance(cause, EngineDied)
        self.died = gone or self.of_peer
        if self.of_peer:
            self.summary = f"{cause} died"
            super().__init__(f"{self.summary}. Its log is in {call.info.log.parent}")
            return
        told = isinstance(cause, RunError | InputError)
        detail = str(cause) if told else _below_host(str(error))
        if isinstance(error, ray.exceptions.RayActorError):
            detail = detail.strip().splitlines()[-1]
        tail = log_tail(call.info, 25) if self.died or not told else ""
        if "out of memory" in (detail + tail).lower():
            keys = MEMORY_KEYS.get(call.info.role, TRAINER_KEYS)
            tail += f"\nThe {call.info.role} ran out of memory: change {keys}."
        self.summary = f"{call.info} {'died' if self.died else 'failed'} in {call.name}"
        super().__init__(f"{self.summary}: {detail.strip()}{tail}")


def _below_host(trace: str) -> str:
    """A worker's traceback without Ray's own heading and frames."""
    return re.sub(r'(?s)^.*rlhf/runtime/host\.py".*?(?=\n  File |\n\S)', "it raised:", trace)


def log_tail(info: WorkerInfo, count: int) -> str:
    if not info.log.exists():
        return ""
    with info.log.open(errors="replace") as lines:
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(deque(lines, count))).rstrip()
    return f"\nThe end of {info.log}:\n{text}" if text else ""


def _first_log(members: list[WorkerInfo]) -> str:
    return log_tail(members[0], 10) if members else ""


class Calls:
    def __init__(
        self,
        stall_s: float,
        start_s: float = 0,
        interrupt: Callable[[], None] = lambda: None,
        stacks: Callable[[list[WorkerInfo]], str] = _first_log,
    ) -> None:
        """While a worker loads, `start_s` of silence is allowed too.

        `interrupt` runs several times a second in a wait, and may raise to end it. `stacks` quotes
        what stalled workers are doing.
        """
        self.stall_s, self.start_s = stall_s, start_s
        self.open: set[Call] = set()
        self.stalled = False
        self._interrupt, self.stacks = interrupt, stacks
        self._spans: list[Span] = []
        self._finished: queue.SimpleQueue[tuple[Call, Future[Any], float]] = queue.SimpleQueue()
        self._free_since: dict[str, float] = {}
        self._interruptible = True
        self._postponed: WorkerError | None = None
        self._broken: set[str] = set()
        """Roles with a dead rank, or whose ranks may be in different collectives."""

    def watch(
        self,
        reference: Any,
        info: WorkerInfo,
        name: str,
        bulk: Any = None,
        on_all_ranks: bool = False,
    ) -> Call:
        call = Call(info, name, bulk, on_all_ranks)
        self.open.add(call)
        reference.future().add_done_callback(
            lambda future: self._finished.put((call, future, time.time()))
        )
        return call

    def wait(self, calls: Iterable[Call]) -> list[Any]:
        """The results, in order."""
        calls = list(calls)
        self._raise_postponed()
        for call in calls:
            while not call.done:
                self._next()
        return [call.value for call in calls]

    def first(self, calls: Collection[Call]) -> Call:
        """Any one of `calls` that has ended."""
        self._raise_postponed()
        ended = next((call for call in calls if call.done), None)
        while ended is None or ended not in calls:
            ended = self._next()
        return ended

    def take_spans(self) -> list[Span]:
        """The work that has finished since the last time, for the timeline."""
        spans, self._spans = self._spans, []
        return spans

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """For work that must not be left half done.

        A stop, and an error in generation that runs ahead, are raised at the first wait after it.
        """
        before, self._interruptible = self._interruptible, False
        try:
            yield
        finally:
            self._interruptible = before

    def keep_only(self, roles: Collection[str], patience_s: float) -> bool:
        """After a failure, forget other roles' calls, and let those of `roles` end.

        Gives whether all their ranks are then idle, and fit for a collective.
        """
        self.open = {call for call in self.open if call.info.role in roles}
        self._postponed = None
        with contextlib.suppress(queue.Empty):
            while self.open and self._broken.isdisjoint(roles):
                self._close(*self._finished.get(timeout=patience_s))
        return not self.open and self._broken.isdisjoint(roles)

    def _raise_postponed(self) -> None:
        if self._interruptible and (failure := self._postponed):
            self._postponed = None
            raise failure

    def _next(self) -> Call:
        began = time.monotonic()
        while (event := self._poll(0.2)) is None:
            if (silence := time.monotonic() - began) > self.stall_s:
                loading = any(call.name.startswith("start") for call in self.open)
                if not loading or silence > self.start_s:
                    self.stalled = True
                    raise RunError(self._stall(silence))
        call = event[0]
        if failure := self._close(*event):
            if call.retriable and failure.died and not failure.of_peer:
                call.lost = failure
            elif call.retriable and not self._interruptible:
                self._postponed = self._postponed or failure
            else:
                raise self._root_cause(failure)
            call.done = True
        return call

    def _poll(self, seconds: float) -> tuple[Call, Future[Any], float] | None:
        if self._interruptible:
            self._interrupt()
        try:
            return self._finished.get(timeout=seconds)
        except queue.Empty:
            return None

    def _close(self, call: Call, future: Future[Any], ended: float) -> WorkerError | None:
        """Take in how a call ended, unless it has been forgotten. Gives its failure."""
        if call not in self.open:
            return None
        self.open.remove(call)
        if (error := future.exception()) is None:
            call.value, call.done = future.result(), True
            self._record(call, ended)
            return None
        dead = isinstance(error, ray.exceptions.RayActorError)
        if dead or (call.on_all_ranks and call.info.size > 1):
            self._broken.add(call.info.role)
        return WorkerError(call, error)

    def _root_cause(self, failure: WorkerError) -> WorkerError:
        """A dead worker's peers may report their broken connections before Ray reports it."""
        deadline = time.monotonic() + DEATH_NOTICE_S
        while not failure.died and self.open and time.monotonic() < deadline:
            if (event := self._poll(0.1)) and (other := self._close(*event)) and other.died:
                return other
        return failure

    def _record(self, call: Call, ended: float) -> None:
        role = call.info.role
        if role == "rollout":  # Requests overlap: keep their union.
            last = next((span for span in reversed(self._spans) if span[0] == role), None)
            if last and last[1] == call.name and call.began <= last[3]:
                self._spans.remove(last)
                call.began = min(call.began, last[2])
            self._spans.append((role, call.name, call.began, ended))
        elif call.info.rank == 0:
            began = max(call.began, self._free_since.get(role, 0))
            self._spans.append((role, call.name, began, ended))
            self._free_since[role] = ended

    def _stall(self, silence: float) -> str:
        oldest = {str(c.info): c for c in sorted(self.open, key=lambda call: -call.began)}
        lines = [
            f"  {info} has been in {call.name} for {time.time() - call.began:.0f} s"
            for info, call in sorted(oldest.items())
        ]
        head = f"No worker finished anything for {silence:.0f} s (run.stall_s). Waiting for:"
        members = [call.info for _, call in sorted(oldest.items())]
        return "\n".join([head, *lines]) + self.stacks(members[:8])
