"""Starts the worker groups on their bundles, and proves the weight sync."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from rlhf.checkpoints.saver import Saver
from rlhf.checkpoints.store import Store
from rlhf.cluster import environment
from rlhf.cluster.calls import Calls, WorkerError
from rlhf.cluster.groups import Site, WorkerGroup
from rlhf.cluster.plan import Plan
from rlhf.cluster.reservation import Reservation
from rlhf.cluster.turns import Turns
from rlhf.config.schema import Config
from rlhf.launch.preflight import Task
from rlhf.launch.signals import StopSignal
from rlhf.reporting import Reporter
from rlhf.rollout.pool import Pool
from rlhf.rollout.producer import Producer
from rlhf.run import Parts
from rlhf.sync.syncer import Syncer
from rlhf.training.learner import Feeder, Learner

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


def start(context: Context, on_death: Callable[[WorkerError], None]) -> Parts:
    config, task, plan, reporter = context.config, context.task, context.plan, context.reporter
    reporter.activity("starting workers")
    groups = _groups(context)
    feeders = _load(context, groups)
    turns = Turns(plan, groups["rollout"], {role: f.group for role, f in feeders.items()})
    syncer = Syncer(config, plan, task.shapes["actor"], groups["actor"], turns)
    reporter.activity("proving the weight sync")
    syncer.connect()
    syncer.prove()
    learner = Learner(config, task.algorithm, feeders)

    def resync() -> None:
        syncer.connect()
        syncer.sync(learner.version)

    ranks = len(groups["actor"]) // config.actor.sequence_parallel
    producer = Producer(
        config,
        task.data.train,
        Pool(groups["rollout"], on_death, resync, lambda: syncer.wake(learner.version)),
        lambda: learner.version,
        ranks * plan.memory.micro_batch_tokens if task.algorithm.streams else None,
        plan.overlap,
        reporter.activity,
    )
    trained = [groups[role] for role in learner.updates]
    saver = Saver(context.store, trained, config.run.keep_checkpoints, config.run.stall_s)
    identity = task.identity
    return Parts(
        groups, producer, learner, syncer, saver, reporter, task.data.val, identity,
        lambda: context.stop.received,
    )  # fmt: skip


def _groups(context: Context) -> dict[str, WorkerGroup]:
    config, plan, layout = context.config, context.plan, context.plan.layout
    calls = Calls(config.run.stall_s, config.cluster.timeout_s)
    variables = environment.for_workers(
        config.cluster.env, len(set(layout.nodes)) == 1, plan.engine
    )
    if plan.device == "cuda" and not (config.actor.offload or config.reference.offload):
        variables.given.setdefault("OMP_NUM_THREADS", "2")  # Idle threads spin, and slow engines.
    site = Site(context.reservation, calls, variables, context.folder / "logs", plan.overlap)
    calls.stacks, calls.while_waiting = site.stacks, context.stop.raise_if_received
    bundles = {role: [[bundle] for bundle in found] for role, found in layout.trainers.items()}
    bundles["rollout"] = layout.replicas
    return {role: WorkerGroup(site, role, found) for role, found in bundles.items()}


def _load(context: Context, groups: dict[str, WorkerGroup]) -> dict[str, Feeder]:
    """Roles that fit together load at once. Otherwise the engines load, and sleep, first."""
    config, plan, sources = context.config, context.plan, context.task.sources
    rollout = groups["rollout"]
    created = {r: groups[r].create(WORKERS[r], config, plan, s) for r, s in sources.items()}
    judges = groups["reward"].handles if "reward" in groups else []
    engines = rollout.create(WORKERS["rollout"], config, plan, sources["actor"], judges)

    def finish_engines() -> None:
        rollout.wait(engines)
        rollout.wait(rollout.each("remember_disk"))

    if plan.memory.sleep:
        finish_engines()
        rollout.wait(rollout.each("sleep"))
    started = {}
    for role in [role for role in sources if role != "reward"]:
        group = groups[role]
        (address,) = group.wait([group.on(0, "listen")])
        started[role] = group.each("start", address)
        if len(group) > 1 and plan.device == "cuda":  # Collectives on shared GPUs take turns.
            group.wait(started[role])
    feeders = {}
    for role, calls in started.items():
        if reason := rollout.wait(calls)[0]:
            context.reporter.say(f"The {role} pads its samples, which is slower: {reason}")
        budget, copies = plan.memory.micro_batch_tokens, config.actor.sequence_parallel
        feeders[role] = Feeder(groups[role], budget, copies, reason is None)
    rollout.wait([call for calls in created.values() for call in calls])
    if not plan.memory.sleep:
        finish_engines()
    return feeders
