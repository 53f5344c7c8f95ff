"""From a config to a finished run: check, plan, start, loop, shut down."""

import contextlib
import json
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from rlhf.checkpoints.store import Checkpoint
from rlhf.config.modes import only_evaluates
from rlhf.config.schema import Config
from rlhf.errors import InputError, RunError, Stopped
from rlhf.launch import ending, preflight, start, starts
from rlhf.launch import folder as folders
from rlhf.launch.signals import StopSignal
from rlhf.planning import nodes, plan_view
from rlhf.planning.plan import Plan, make_plan
from rlhf.reporting import Reporter
from rlhf.reporting.records import write_whole
from rlhf.reporting.text import printable
from rlhf.rollout import evaluation
from rlhf.run import Run
from rlhf.runtime import connect, environment, survey
from rlhf.runtime.calls import WorkerError
from rlhf.runtime.reservation import Reservation
from rlhf.steps import Steps


def say(text: str) -> None:
    print(printable(text), flush=True)


def launch(config: Config) -> None:
    models = preflight.describe_models(config, say, {})
    if config.run.dry:
        return _dry_run(config, models)
    task = preflight.check(config, models, say)
    with connect.connected(config.cluster.address):
        folder = folders.locate(config, say)
        earlier = folders.earlier_identity(config, folder) if models.snapshots else {}
        if preflight.has_other_commits(models, earlier):
            say("The hub has newer files than this run began with. It keeps to its own")
            task = preflight.check(config, preflight.describe_models(config, say, earlier), say)
        plan = _plan(config, task.models)
        preflight.check_engine(config, plan)
        with (
            folders.claimed(config, folder, task.identity, say),
            StopSignal(say, folders.store_of(config, folder)) as stop,
        ):
            outputs = _with_restarts(config, task, plan, folder, stop)
            say(f"Done: {', '.join(map(str, [*outputs, folder / 'report.html']))}")


def _dry_run(config: Config, models: preflight.Models) -> None:
    if bare := models.without_tokenizer():
        preview = f"{bare.key}={bare.path} has no tokenizer, so data and prompts were not checked"
    else:
        preview = preflight.check(config, models, say).preview
    if config.cluster.describe is not None:
        plan = make_plan(config, nodes.described(config.cluster.describe), models.shapes)
    else:
        with connect.connected(config.cluster.address):
            plan = _plan(config, models)
    say(f"{plan_view.as_text(plan)}\n{preview}")


def _plan(config: Config, models: preflight.Models) -> Plan:
    return survey.when_ready(
        lambda found: make_plan(config, found, models.shapes), config.cluster.timeout_s, say
    )


class _Restarts:
    def __init__(self, limit: int, stop: StopSignal) -> None:
        self.limit, self.used, self._stop = limit, 0, stop

    def spend(self, error: WorkerError, action: str, tell: Callable[[str], None]) -> None:
        """Only a death is worth a restart: an exception would come again."""
        self._stop.raise_if_received()  # The same signal may have ended the worker.
        if not error.died or self.used >= self.limit:
            raise error
        self.used += 1
        tell(f"Warning: {error.summary}. {action} ({self.used} of run.max_restarts={self.limit})")


def _with_restarts(
    config: Config, task: preflight.Task, plan: Plan, folder: Path, stop: StopSignal
) -> list[Path]:
    restarts, store = _Restarts(config.run.max_restarts, stop), folders.store_of(config, folder)
    shown = environment.without_secrets(asdict(config))
    resumed = folders.resume_point(config, folder, store, task.identity, say)
    folders.check_visible(plan, folder, store, task.worker_files)
    if resumed:
        starts.tell_changes(resumed, folder, shown, task.digests, say)
    starts.record(shown, folder, resumed)
    while True:
        try:
            return _attempt(config, task, plan, folder, resumed, stop, restarts)
        except WorkerError as error:
            restarts.spend(error, "Restarting from the last checkpoint", say)
        except BrokenPipeError:
            stop.raise_if_received()  # The same signal has ended whatever read our output.
            raise
        try:
            plan = _plan(config, task.models)
        except InputError as error:  # The config was fine: the cluster has shrunk.
            raise RunError(f"The run cannot restart: {error}") from error
        resumed = folders.resume_point(config, folder, store, task.identity, say)
        folders.check_visible(plan, folder, store, task.worker_files)


def _attempt(
    config: Config,
    task: preflight.Task,
    plan: Plan,
    folder: Path,
    resumed: Checkpoint | None,
    stop: StopSignal,
    restarts: _Restarts,
) -> list[Path]:
    """Gives the outputs to name when it is done."""
    with contextlib.ExitStack() as cleanup:
        reservation = Reservation(plan.layout, plan.device == "cuda")
        cleanup.callback(reservation.release)
        say(plan_view.as_text(plan, reservation.devices))
        described = plan_view.as_dict(plan, reservation.devices)
        write_whole(folder / "plan.json", json.dumps(described, indent=1))
        shown = environment.without_secrets(asdict(config))
        if resumed and resumed.state["step"] == config.run.steps:  # This start trains nothing.
            shown = starts.config_of(resumed, folder) or shown
        first = resumed.state["step"] + 1 if resumed else 0
        reporter = Reporter(folder, config.run.steps, config.run.loggers, shown, first)
        cleanup.enter_context(reporter)

        def on_death(error: WorkerError) -> None:
            restarts.spend(error, "Replacing it", reporter.say)

        store = folders.store_of(config, folder)
        context = start.Context(
            config, task, plan, reservation, folder, store, reporter, stop, on_death, cleanup
        )
        return _evaluate(context) if only_evaluates(config) else _train(context, resumed)


def _evaluate(context: start.Context) -> list[Path]:
    config, reporter, val = context.config, context.reporter, context.task.data.val
    assert val is not None  # The preflight checks have seen to it.
    pool = start.for_evaluation(context)
    metrics, rows = evaluation.evaluate(config, val, pool, 0, reporter.activity)
    reporter.replies(0, rows)
    reporter.step({"step": 0} | metrics, [], pool.calls.take_spans())
    if "val/reward" not in metrics:
        raise RunError(
            "No reply could be scored. Set reward.on_error=stop to see the reward's error"
        )
    return [context.folder / "samples/val-0.jsonl"] if rows else []


def _train(context: start.Context, resumed: Checkpoint | None) -> list[Path]:
    config, task, folder = context.config, context.task, context.folder
    parts = start.for_training(context, resumed.state["step"] if resumed else 0)
    model = config.model.path
    facts = {
        "model": os.path.abspath(model) if os.path.isdir(model) else model,
        "identity": task.identity,
        "digests": task.digests,
        "config": environment.without_secrets(asdict(config)),
    }
    steps = Steps(config, parts, facts)
    if resumed:
        steps.restore(resumed)
    try:
        task.loop(Run(config, parts, steps))
        steps.close()
        return ending.finish(parts, folder / "model", task.identity["data.chat_template"])
    except (Exception, SystemExit, Stopped) as cause:
        ending.rescue(parts, steps, cause, folder)
        raise
