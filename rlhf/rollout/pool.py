"""Spreads groups over the replicas, and sends again those that a dead replica took with it."""

from collections.abc import Callable
from dataclasses import dataclass

from rlhf.rollout.replica import GroupRequest
from rlhf.runtime.calls import Call, WorkerError
from rlhf.runtime.groups import WorkerGroup
from rlhf.samples import Batch


@dataclass(eq=False)
class Job:
    requests: list[GroupRequest]
    name: str
    """What the timeline and messages call it."""
    call: Call

    def groups(self) -> list[Batch]:
        """One for each request. It is empty if all its rewards were skipped."""
        groups: dict[int, Batch] = {request.group: [] for request in self.requests}
        parts = (self.call.bulk,)
        for sample in self.call.value:
            sample.parts = parts
            groups[sample.group].append(sample)
        return list(groups.values())


class Pool:
    def __init__(
        self,
        replicas: WorkerGroup,
        on_death: Callable[[WorkerError], None],
        resync: Callable[[], None],
        wake: Callable[[], None],
    ) -> None:
        """`on_death` raises if no more workers may be replaced. `resync` connects and syncs."""
        self.replicas, self.calls = replicas, replicas.cluster.calls
        self._on_death, self._resync, self._wake = on_death, resync, wake
        self._next = 0
        self._born = [0.0] * len(replicas)

    def submit(self, requests: list[GroupRequest], name: str = "generate") -> Job:
        """Replicas take jobs in rotation, which gives each an even share of a step."""
        self._wake()
        self._next = (self._next + 1) % len(self.replicas)
        return Job(requests, name, self._generate(self._next, name, requests))

    def resend(self, job: Job) -> Call:
        """The seeds are the requests', so the samples are those that were lost."""
        self._replace_if_lost(job.call)
        job.call = self._generate(job.call.info.rank, job.name, job.requests)
        return job.call

    def replace_dead(self) -> None:
        """Find the replicas that died with no request to show it."""
        checks = [
            self._retriable(self.replicas.on(rank, "check_alive"))
            for rank in range(len(self.replicas))
        ]
        self.calls.wait(checks)
        for call in checks:
            self._replace_if_lost(call)

    def _replace_if_lost(self, call: Call) -> None:
        rank = call.info.rank
        if call.lost and call.began > self._born[rank]:
            self._on_death(call.lost)
            started = self.replicas.replace(rank)
            self._born[rank] = started.began
            self.calls.wait([started])
            self._resync()

    def _generate(self, rank: int, name: str, requests: list[GroupRequest]) -> Call:
        call = self.replicas.on(rank, "generate", *requests, bulk=True)
        call.name = name
        return self._retriable(call)

    def _retriable(self, call: Call) -> Call:
        call.retriable = True
        return call
