"""Starts the worker groups on their bundles, and proves the weight sync."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from rlhf.checkpoints.progress import Progress
from rlhf.checkpoints.saver import Saver
from rlhf.checkpoints.store import Store
from rlhf.config.schema import Config
from rlhf.launch import hub
from rlhf.launch.preflight import Task
from rlhf.launch.signals import StopSignal
from rlhf.models import Source
from rlhf.planning.plan import Plan
from rlhf.reporting import Reporter
from rlhf.rollout.pool import Pool
from rlhf.rollout.producer import Producer
from rlhf.runtime import environment
from rlhf.runtime.calls import Call, Calls, WorkerError
from rlhf.runtime.groups import ClusterContext, WorkerGroup, stacks
from rlhf.runtime.reservation import Reservation
from rlhf.runtime.turns import Turns
from rlhf.steps import Parts
from rlhf.sync.syncer import Syncer
from rlhf.training.learner import BatchDispatcher, Learner

WORKERS = {
    "actor": "rlhf.training.roles:Actor",
    "critic": "rlhf.training.roles:Critic",
    "reference": "rlhf.training.roles:Reference",
    "reward": "rlhf.rewards.model:RewardModel",
    "rollout": "rlhf.rollout.replica:Replica",
}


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
    on_death: Callable[[WorkerError], None]
    """Raises if a dead replica may not be replaced."""
    cleanup: ExitStack


def for_evaluation(context: Context) -> Pool:
    """Replicas that generate from the weights on disk, and any reward model."""
    groups = _turns(context, context.stop.raise_if_received).groups
    _load(context, groups)
    rollout = groups["rollout"]

    def use_loaded_weights() -> None:
        rollout.wait(rollout.each("use_loaded_weights"))

    use_loaded_weights()
    return Pool(rollout, context.on_death, use_loaded_weights, lambda: None)


def for_training(context: Context, saved_step: int) -> Parts:
    config, task, plan, reporter = context.config, context.task, context.plan, context.reporter
    progress = Progress(context.stop.raise_if_received)
    turns = _turns(context, progress.stop_if_asked)
    groups = turns.groups
    dispatchers = _load(context, groups)
    learner = Learner(config, task.algorithm, dispatchers, progress)
    syncer = Syncer(
        config, plan, task.models.shapes["actor"], turns, lambda: learner.updates["actor"]
    )
    reporter.activity("proving the weight sync")
    syncer.connect()
    syncer.prove()

    def resync() -> None:
        syncer.connect()
        syncer.sync(learner.version)

    ranks = len(groups["actor"]) // config.actor.sequence_parallel
    producer = Producer(
        config,
        task.data.train,
        Pool(groups["rollout"], context.on_death, resync, lambda: syncer.wake(learner.version)),
        lambda: learner.version,
        ranks * plan.memory.micro_batch_tokens if task.algorithm.streams else None,
        plan.overlap,
        reporter.activity,
    )
    trained = [groups[role] for role in learner.updates]
    settings = config.run
    saver = Saver(context.store, trained, settings.keep_checkpoints, settings.stall_s, saved_step)
    context.cleanup.callback(saver.close)
    return Parts(groups, producer, learner, syncer, saver, progress, reporter, task.data.val)


def _turns(context: Context, interrupt: Callable[[], None]) -> Turns:
    config, plan, layout = context.config, context.plan, context.plan.layout
    pids: dict[str, Call] = {}
    quote = functools.partial(stacks, context.reservation, pids)
    calls = Calls(config.run.stall_s, config.cluster.timeout_s, interrupt, quote)
    variables = environment.for_workers(
        config.cluster.env, len(set(layout.nodes)) == 1, plan.engine
    )
    if plan.device == "cuda" and not (config.actor.offload or config.reference.offload):
        variables.given.setdefault("OMP_NUM_THREADS", "2")  # Idle threads spin, and slow engines.
    cluster = ClusterContext(
        context.reservation, calls, variables, context.folder / "logs", plan.overlap, pids
    )
    turns = Turns(cluster, plan)
    context.cleanup.callback(turns.end)
    return turns


def _sources(context: Context, groups: dict[str, WorkerGroup]) -> dict[str, list[Source]]:
    """The model of each rank, by role. One on the hub is first downloaded to the ranks' nodes."""
    models, cluster = context.task.models, groups["rollout"].cluster
    owners = {role: "actor" if role == "rollout" else role for role in groups}
    found = {role: [models.sources[owner]] * len(groups[role]) for role, owner in owners.items()}
    for snapshot in dict.fromkeys(models.snapshots.values()):
        context.reporter.activity(f"downloading {snapshot.name}")
        roles = [role for role, owner in owners.items() if models.snapshots.get(owner) == snapshot]
        bundles = [info.bundles[0] for role in roles for info in groups[role].members]
        folders = hub.download(
            snapshot,
            bundles,
            cluster.reservation,
            cluster.environment,
            context.stop.raise_if_received,
        )
        for role in roles:
            source = models.sources[owners[role]]
            found[role] = [
                replace(source, path=folders[s.bundles[0]]) for s in groups[role].members
            ]
    context.reporter.activity("starting workers")
    return found


def _load(context: Context, groups: dict[str, WorkerGroup]) -> dict[str, BatchDispatcher]:
    """Roles that fit together load at once. Otherwise the engines load, and sleep, first."""
    config, plan, sources = context.config, context.plan, _sources(context, groups)
    rollout = groups["rollout"]

    def create(role: str, *more: object) -> list[Call]:
        each = [(config, plan, source, *more) for source in sources[role]]
        return groups[role].create_each(WORKERS[role], each)

    created = {role: create(role) for role in context.task.models.sources if role in groups}
    judges = groups["reward"].handles if "reward" in groups else []
    engines = create("rollout", judges)

    def finish_engines() -> None:
        rollout.wait(engines)
        if "actor" in groups:
            rollout.wait(rollout.each("remember_disk"))

    if plan.memory.sleep:
        finish_engines()
        rollout.wait(rollout.each("sleep"))
    started = {}
    for role in [role for role in created if role != "reward"]:
        group = groups[role]
        (address,) = group.wait([group.on(0, "listen")])
        started[role] = group.each("start", address)
        if len(group) > 1 and plan.device == "cuda":  # Collectives on shared GPUs take turns.
            group.wait(started[role])
    dispatchers = {}
    for role, calls in started.items():
        if reason := rollout.wait(calls)[0]:
            context.reporter.say(f"The {role} pads its samples, which is slower: {reason}")
        budget, copies = plan.memory.micro_batch_tokens, config.actor.sequence_parallel
        dispatchers[role] = BatchDispatcher(groups[role], budget, copies, reason is None)
    rollout.wait([call for calls in created.values() for call in calls])
    if not plan.memory.sleep:
        finish_engines()
    return dispatchers
