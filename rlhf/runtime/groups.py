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
from rlhf.runtime.host import AsyncHost, Host, Seat, dump_stacks
from rlhf.runtime.reservation import Reservation
from rlhf.runtime.survey import on_nodes, working_dir

Method = str | Callable[..., Any]


def stacks(reservation: Reservation, pids: dict[str, Call], seats: list[Seat]) -> str:
    """Make these workers write their stacks to their logs, and quote those."""
    notes = []
    for seat in seats:
        if (pid := pids.get(str(seat))) and pid.done:
            node = reservation.layout.nodes[seat.bundles[0]]
            (state,) = on_nodes([node.id], dump_stacks, pid.value)
            notes.append(f"\n\n{seat} (process {pid.value}) is {state}.{log_tail(seat, 40)}")
    return "".join(notes)


@dataclass
class Site:
    """What every group of a run shares."""

    reservation: Reservation
    calls: Calls
    environment: Environment
    logs: Path
    overlap: bool
    pids: dict[str, Call] = field(default_factory=dict)

    def seat(self, role: str, rank: int, size: int, bundles: list[int]) -> Seat:
        layout = self.reservation.layout
        node = layout.nodes[bundles[0]]
        counts = Counter(other.id for other in layout.nodes)
        sharers = counts[node.id] * (2 if self.overlap and layout.beside_rollout() else 1)
        host = "127.0.0.1" if len(counts) == 1 else node.address
        log = self.logs / f"{role}-{rank}.log"
        return Seat(role, rank, size, node.address, host, bundles, sharers, log, working_dir())

    def spawn(self, host: type, seat: Seat, **options: Any) -> Any:
        """Workers ask Ray for nothing: the reservation holds their resources, so none can pend."""
        visible = devices.mask([self.reservation.devices[bundle] for bundle in seat.bundles])
        environment = replace(self.environment, given=self.environment.given | visible)
        actor = ray.remote(
            num_cpus=0,
            scheduling_strategy=self.reservation.strategy(seat.bundles[0]),
            runtime_env={"env_vars": environment.given},
            **options,
        )
        return actor(host).remote(seat, environment)


class WorkerGroup:
    """Calls return at once; `wait` gives their results, or the first error of any group."""

    def __init__(
        self,
        site: Site,
        role: str,
        bundles: list[list[int]],
        take_turn: Callable[[], None] = lambda: None,
    ) -> None:
        """`take_turn` returns once this group may use its GPUs."""
        self.site, self.role, self._take_turn = site, role, take_turn
        self.seats = [site.seat(role, rank, len(bundles), b) for rank, b in enumerate(bundles)]
        self.handles = [self._spawn(seat) for seat in self.seats]

    def __len__(self) -> int:
        return len(self.seats)

    def create(self, path: str, *args: Any) -> list[Call]:
        """Build the worker `module:Class` on every rank, from its seat and `args`."""
        return self.create_each(path, [args] * len(self))

    def create_each(self, path: str, args: Sequence[tuple]) -> list[Call]:
        """Like `create`, with arguments for each rank."""
        self._recipes = [(path, *own) for own in args]
        return [self._create(rank) for rank in range(len(self))]

    def replace(self, rank: int) -> Call:
        """End a rank, and build it anew. Only for ranks that share no process group."""
        ray.kill(self.handles[rank])
        self.wait([call for call in self.site.calls.open if call.seat is self.seats[rank]])
        self.handles[rank] = self._spawn(self.seats[rank])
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
        return self.site.calls.wait(calls)

    def drain(self) -> None:
        self.wait([call for call in self.site.calls.open if call.seat.role == self.role])

    def _send(self, rank: int, method: Method, args: tuple, bulk: bool, on_all_ranks: bool) -> Call:
        remote, calls, seat = self.handles[rank].call, self.site.calls, self.seats[rank]
        name = getattr(method, "__name__", str(method))
        if not bulk:
            return calls.watch(remote.remote(method, *args), seat, name, None, on_all_ranks)
        result, second = remote.options(num_returns=2).remote(method, *args)
        return calls.watch(result, seat, name, second, on_all_ranks)

    def _create(self, rank: int) -> Call:
        handle, seat, calls = self.handles[rank], self.seats[rank], self.site.calls
        self.site.pids[str(seat)] = calls.watch(handle.prepare.remote(), seat, "start-up")
        return calls.watch(handle.create.remote(*self._recipes[rank]), seat, "start-up")

    def _spawn(self, seat: Seat) -> Any:
        if self.role == "rollout":
            handle = self.site.spawn(AsyncHost, seat, max_concurrency=100_000)
            handle.__ray_call__.remote(unblock_sigterm)  # Engines and users' code start processes.
            return handle
        return self.site.spawn(Host, seat)
