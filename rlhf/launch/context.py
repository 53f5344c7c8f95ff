"""What one attempt at a run has before its workers start."""

from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlhf.checkpoints.store import Store
from rlhf.config.schema import Config
from rlhf.launch import hub
from rlhf.launch.preflight import Task
from rlhf.launch.restarts import Restarts
from rlhf.launch.signals import StopSignal
from rlhf.planning.plan import Plan
from rlhf.reporting import Reporter
from rlhf.runtime.calls import Call
from rlhf.runtime.groups import WorkerGroup
from rlhf.runtime.host import WorkerInfo
from rlhf.runtime.reservation import Reservation


@dataclass
class Context:
    config: Config
    task: Task
    plan: Plan
    reservation: Reservation
    folder: Path
    store: Store
    reporter: Reporter
    stop: StopSignal
    restarts: Restarts
    cleanup: ExitStack
    _folders: dict[hub.Fetchable, dict[str, str]] = field(default_factory=dict)
    """Where a hub model lies on each node, by the node's id."""

    def create(self, group: WorkerGroup, members: list[WorkerInfo], *more: object) -> list[Call]:
        """Build these ranks' workers. A model on the hub is first fetched to their nodes."""
        role, models = "actor" if group.role == "rollout" else group.role, self.task.models
        sources = [models.sources[role]] * len(members)
        snapshot: hub.Fetchable | None = models.snapshots.get(role)
        if adapter := models.adapters.get(role):
            snapshot = replace(adapter, dtype=self.plan.dtype)
        if snapshot:
            sources = [replace(sources[0], path=p) for p in self._fetch(snapshot, group, members)]
        self.reporter.activity("starting workers")
        return [
            group.create(info, self.config, self.plan, source, *more)
            for info, source in zip(members, sources, strict=True)
        ]

    def _fetch(
        self, snapshot: hub.Fetchable, group: WorkerGroup, members: list[WorkerInfo]
    ) -> list[str]:
        folders = self._folders.setdefault(snapshot, {})
        if lacking := {i.node_id: i.bundles[0] for i in members if i.node_id not in folders}:
            self.reporter.activity(f"downloading {snapshot.name}")
            environment, interrupt = group.cluster.environment, self.stop.raise_if_received
            folders |= hub.download(snapshot, lacking, self.reservation, environment, interrupt)
        return [folders[info.node_id] for info in members]
