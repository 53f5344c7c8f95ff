"""Runs a sync from the driver, which sees manifests and never the weights."""

from rlhf.cluster.calls import Call
from rlhf.cluster.groups import WorkerGroup
from rlhf.cluster.plan import Plan
from rlhf.cluster.turns import Turns
from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.models import DTYPES, Shape
from rlhf.sync import buckets
from rlhf.sync.direct import Direct
from rlhf.sync.links import Broadcast, Ends, Ipc, Link


class Syncer:
    def __init__(
        self, config: Config, plan: Plan, shape: Shape, actor: WorkerGroup, turns: Turns
    ) -> None:
        self.actor, self.rollout, self.turns, self.plan = actor, turns.rollout, turns, plan
        self._names = list(shape.tensors)  # From the model's config, not from what is sent.
        dtype = DTYPES[plan.dtype]
        elements = config.sync.bucket_mib * 2**20 / dtype.itemsize
        self._buckets = buckets.group_names(shape.tensors, elements)
        slot = max(buckets.size_of([shape.tensors[n] for n in b], dtype) for b in self._buckets)
        self._stamp = 0
        self.version = 0
        """That of the last sync."""
        self.engine_gib = 0.0
        """The most GPU memory that torch has held in any engine rank."""
        self._links: list[Link] = []
        packers = {0}
        for transport in dict.fromkeys(plan.transports):
            replicas = [r for r, chosen in enumerate(plan.transports) if chosen == transport]
            ends = Ends(actor, self.rollout, replicas, slot, plan.device, config.run.stall_s)
            if transport == "ipc":
                self._links.append(link := Ipc(ends))
                packers.update(rank for ranks in link.servers.values() for rank in ranks)
            elif transport == "ray":
                usual = "nccl" if plan.device == "cuda" else "gloo"
                self._links.append(Direct(ends, config.sync.ray_backend or usual))
            else:
                self._links.append(Broadcast(ends, transport))
        actor.wait([actor.on(rank, "allocate", slot) for rank in packers])

    def connect(self) -> None:
        rollout = self.rollout
        settings = rollout.wait(rollout.each("on_ranks", "expect", self._names, self.plan.dtype))
        for link in self._links:
            link.connect(dict(enumerate(settings)))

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
        actor, rollout = self.actor, self.rollout
        previous: list[Call] = rollout.each("begin_sync")
        for names in self._buckets:
            self._stamp += 1
            manifest = actor.wait(actor.each("pack", names, self._stamp))[0]
            rollout.wait(previous)  # This frees the slot that the next bucket is packed into.
            previous = [call for link in self._links for call in link.send(manifest)]
            previous += rollout.each("on_ranks", "receive", manifest)
        rollout.wait(previous)
        if self.plan.device == "cuda":  # Asked now, while the engines compute nothing.
            self.engine_gib = max(map(max, rollout.wait(rollout.each("on_ranks", "peak_gib"))))
        confirmed = rollout.wait(rollout.each("finish_sync", version))
        for seat, found in zip(rollout.seats, confirmed, strict=True):
            if found != version:
                raise RunError(f"{seat} has version {found} after the sync of version {version}")
