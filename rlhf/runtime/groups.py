"""Worker groups: one Ray actor for each rank, on its bundles, seeing exactly their devices."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import ray

from rlhf.runtime import devices
from rlhf.runtime.calls import Call, Calls, log_tail
from rlhf.runtime.connect import unblock_sigterm
from rlhf.runtime.environment import Environment
from rlhf.runtime.host import AsyncHost, Host, WorkerInfo, dump_stacks
from rlhf.runtime.reservation import Reservation
from rlhf.runtime.survey import on_nodes, working_dir

Method = str | Callable[..., Any]


def stacks(reservation: Reservation, pids: dict[str, Call], members: list[WorkerInfo]) -> str:
    """Make these workers write their stacks to their logs, and quote those."""
    notes = []
    for info in members:
        if (pid := pids.get(str(info))) and pid.done:
            node = reservation.layout.nodes[info.bundles[0]]
            (state,) = on_nodes([node.id], dump_stacks, pid.value)
            notes.append(f"\n\n{info} (process {pid.value}) is {state}.{log_tail(info, 40)}")
    return "".join(notes)


@dataclass
class ClusterContext:
    """What every group of a run shares."""

    reservation: Reservation
    calls: Calls
    environment: Environment
    logs: Path
    overlap: bool
    pids: dict[str, Call] = field(default_factory=dict)

    def info(self, role: str, rank: int, size: int, bundles: list[int]) -> WorkerInfo:
        layout = self.reservation.layout
        node = layout.nodes[bundles[0]]
        counts = Counter(other.id for other in layout.nodes)
        sharers = counts[node.id] * (2 if self.overlap and layout.beside_rollout() else 1)
        host = "127.0.0.1" if len(counts) == 1 else node.address
        log = self.logs / f"{role}-{rank}.log"
        return WorkerInfo(
            role, rank, size, node.address, host, bundles, sharers, log, working_dir()
        )

    def spawn(self, host: type, info: WorkerInfo, **options: Any) -> Any:
        """Workers ask Ray for nothing: the reservation holds their resources, so none can pend."""
        visible = devices.mask([self.reservation.devices[bundle] for bundle in info.bundles])
        environment = replace(self.environment, given=self.environment.given | visible)
        actor = ray.remote(
            num_cpus=0,
            scheduling_strategy=self.reservation.strategy(info.bundles[0]),
            runtime_env={"env_vars": environment.given},
            **options,
        )
        # `ps` and Ray's dashboard show the class's name.
        named = type(info.role.title() + host.__name__.removeprefix("Async"), (host,), {})
        return actor(named).remote(info, environment)


class WorkerGroup:
    """Calls return at once; `wait` gives their results, or the first error of any group."""

    def __init__(
        self,
        cluster: ClusterContext,
        role: str,
        bundles: list[list[int]],
        take_turn: Callable[[], None] = lambda: None,
    ) -> None:
        """`take_turn` returns once this group may use its GPUs."""
        self.cluster, self.role, self._take_turn = cluster, role, take_turn
        self.members = [cluster.info(role, rank, len(bundles), b) for rank, b in enumerate(bundles)]
        self.handles = [self._spawn(info) for info in self.members]

    def __len__(self) -> int:
        return len(self.members)

    def create(self, path: str, *args: Any) -> list[Call]:
        """Build the worker `module:Class` on every rank, from its `WorkerInfo` and `args`."""
        return self.create_each(path, [args] * len(self))

    def create_each(self, path: str, args: Sequence[tuple]) -> list[Call]:
        """Like `create`, with arguments for each rank."""
        self._recipes = [(path, *own) for own in args]
        return [self._create(rank) for rank in range(len(self))]

    def replace(self, rank: int) -> Call:
        """End a rank, and build it anew. Only for ranks that share no process group."""
        ray.kill(self.handles[rank])
        self.wait([call for call in self.cluster.calls.open if call.info is self.members[rank]])
        self.handles[rank] = self._spawn(self.members[rank])
        return self._create(rank)

    def end(self) -> None:
        """End every rank at once, whatever it is doing."""
        for handle in self.handles:
            ray.kill(handle)

    def call(self, method: Method, *args: Any) -> list[Call]:
        """Call a method, or a function that takes the worker first, on every rank."""
        return self.scatter(method, [args] * len(self))

    def scatter(self, method: Method, args: Sequence[tuple], bulk: bool = False) -> list[Call]:
        """Like `call`, with arguments for each rank."""
        self._take_turn()
        return [self._send(rank, method, own, bulk, True) for rank, own in enumerate(args)]

    def on(self, rank: int, method: Method, *args: Any, bulk: bool = False) -> Call:
        """Call one rank, out of turn. With `bulk`, a second result stays in the object store."""
        return self._send(rank, method, args, bulk, False)

    def each(self, method: Method, *args: Any) -> list[Call]:
        """Like `call`, but out of turn: for work that the arbiter or a sync has scheduled."""
        return [self._send(rank, method, args, False, True) for rank in range(len(self))]

    def wait(self, calls: list[Call]) -> list[Any]:
        return self.cluster.calls.wait(calls)

    def drain(self) -> None:
        self.wait([call for call in self.cluster.calls.open if call.info.role == self.role])

    def _send(self, rank: int, method: Method, args: tuple, bulk: bool, on_all_ranks: bool) -> Call:
        remote, calls, info = self.handles[rank].call, self.cluster.calls, self.members[rank]
        name = getattr(method, "__name__", str(method))
        if not bulk:
            return calls.watch(remote.remote(method, *args), info, name, None, on_all_ranks)
        result, second = remote.options(num_returns=2).remote(method, *args)
        return calls.watch(result, info, name, second, on_all_ranks)

    def _create(self, rank: int) -> Call:
        handle, info, calls = self.handles[rank], self.members[rank], self.cluster.calls
        self.cluster.pids[str(info)] = calls.watch(handle.prepare.remote(), info, "start-up")
        return calls.watch(handle.create.remote(*self._recipes[rank]), info, "start-up")

    def _spawn(self, info: WorkerInfo) -> Any:
        if self.role == "rollout":
            handle = self.cluster.spawn(AsyncHost, info, max_concurrency=100_000)
            handle.__ray_call__.remote(unblock_sigterm)  # Engines and users' code start processes.
            return handle
        return self.cluster.spawn(Host, info)
