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

from rlhf.cluster.host import Seat
from rlhf.errors import EngineDied, InputError, PeerDied, RunError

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
    seat: Seat
    name: str
    bulk: Any = None
    """A reference to the call's second result, which the driver never fetches."""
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
            super().__init__(f"{self.summary}. Its log is in {call.seat.log.parent}")
            return
        told = isinstance(cause, RunError | InputError)
        detail = str(cause) if told else _below_host(str(error))
        if isinstance(error, ray.exceptions.RayActorError):
            detail = detail.strip().splitlines()[-1]
        tail = log_tail(call.seat, 25) if self.died or not told else ""
        if "out of memory" in (detail + tail).lower():
            keys = MEMORY_KEYS.get(call.seat.role, TRAINER_KEYS)
            tail += f"\nThe {call.seat.role} ran out of memory: change {keys}."
        self.summary = f"{call.seat} {'died' if self.died else 'failed'} in {call.name}"
        super().__init__(f"{self.summary}: {detail.strip()}{tail}")


def _below_host(trace: str) -> str:
    """A worker's traceback without Ray's own heading and frames."""
    return re.sub(r'(?s)^.*rlhf/cluster/host\.py".*?(?=\n  File |\n\S)', "it raised:", trace)


def log_tail(seat: Seat, count: int) -> str:
    if not seat.log.exists():
        return ""
    with seat.log.open(errors="replace") as lines:
        text = re.sub(r"\x1b\[[\d;]*m", "", "".join(deque(lines, count))).rstrip()
    return f"\nThe end of {seat.log}:\n{text}" if text else ""


class Calls:
    def __init__(self, stall_s: float, start_s: float = 0) -> None:
        """While a worker loads, `start_s` of silence is allowed too."""
        self.stall_s, self.start_s = stall_s, start_s
        self.open: set[Call] = set()
        self.spans: list[tuple[str, str, float, float]] = []
        """Role, name, start and end of finished work, for the timeline."""
        self.while_waiting: Callable[[], None] = lambda: None
        """Runs several times a second. It may raise to end the wait."""
        self.stacks: Callable[[list[Seat]], str] = lambda seats: ""
        self._finished: queue.SimpleQueue[tuple[Call, Future[Any], float]] = queue.SimpleQueue()
        self._free_since: dict[str, float] = {}

    def watch(self, reference: Any, seat: Seat, name: str, bulk: Any = None) -> Call:
        call = Call(seat, name, bulk)
        self.open.add(call)
        reference.future().add_done_callback(
            lambda future: self._finished.put((call, future, time.time()))
        )
        return call

    def wait(self, calls: Iterable[Call]) -> list[Any]:
        """The results, in order."""
        calls = list(calls)
        for call in calls:
            while not call.done:
                self._next()
        return [call.value for call in calls]

    def first(self, calls: Collection[Call]) -> Call:
        """Any one of `calls` that has ended."""
        ended = next((call for call in calls if call.done), None)
        while ended is None or ended not in calls:
            ended = self._next()
        return ended

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Suspend `while_waiting`, for work that must not be left half done."""
        check, self.while_waiting = self.while_waiting, lambda: None
        try:
            yield
        finally:
            self.while_waiting = check

    def _next(self) -> Call:
        began = time.monotonic()
        while (event := self._poll(0.2)) is None:
            if (silence := time.monotonic() - began) > self.stall_s:
                loading = any(call.name.startswith("start") for call in self.open)
                if not loading or silence > self.start_s:
                    raise RunError(self._stall(silence))
        call, future, ended = event
        self.open.discard(call)
        if (error := future.exception()) is None:
            call.value = future.result()
            self._record(call, ended)
        elif (failure := WorkerError(call, error)).died and call.retriable and not failure.of_peer:
            call.lost = failure
        else:
            raise self._root_cause(failure)
        call.done = True
        return call

    def _poll(self, seconds: float) -> tuple[Call, Future[Any], float] | None:
        self.while_waiting()
        try:
            return self._finished.get(timeout=seconds)
        except queue.Empty:
            return None

    def _root_cause(self, failure: WorkerError) -> WorkerError:
        """A dead worker's peers may report their broken connections before Ray reports it."""
        deadline = time.monotonic() + DEATH_NOTICE_S
        while not failure.died and self.open and time.monotonic() < deadline:
            if event := self._poll(0.1):
                call, future, _ = event
                self.open.discard(call)
                if (error := future.exception()) and (other := WorkerError(call, error)).died:
                    return other
        return failure

    def _record(self, call: Call, ended: float) -> None:
        role = call.seat.role
        if role == "rollout":  # Requests overlap: keep their union.
            last = next((span for span in reversed(self.spans) if span[0] == role), None)
            if last and last[1] == call.name and call.began <= last[3]:
                self.spans.remove(last)
                call.began = min(call.began, last[2])
            self.spans.append((role, call.name, call.began, ended))
        elif call.seat.rank == 0:
            began = max(call.began, self._free_since.get(role, 0))
            self.spans.append((role, call.name, began, ended))
            self._free_since[role] = ended

    def _stall(self, silence: float) -> str:
        oldest = {str(c.seat): c for c in sorted(self.open, key=lambda call: -call.began)}
        lines = [
            f"  {seat} has been in {call.name} for {time.time() - call.began:.0f} s"
            for seat, call in sorted(oldest.items())
        ]
        head = f"No worker finished anything for {silence:.0f} s (run.stall_s). Waiting for:"
        seats = [call.seat for _, call in sorted(oldest.items())]
        return "\n".join([head, *lines]) + self.stacks(seats[:8])
