"""From a config to a finished run: check, plan, start, loop, shut down."""

import contextlib
import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import yaml

from rlhf.checkpoints.store import Checkpoint
from rlhf.cluster import connect, environment, nodes, plan_view, survey
from rlhf.cluster.calls import WorkerError
from rlhf.cluster.plan import Plan, make_plan
from rlhf.cluster.reservation import Reservation
from rlhf.config.schema import Config
from rlhf.errors import InputError, RunError, Stopped
from rlhf.launch import folder as folders
from rlhf.launch import preflight, start
from rlhf.launch.signals import StopSignal
from rlhf.reporting import Reporter
from rlhf.reporting.text import printable
from rlhf.run import Parts, Run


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
        with folders.claimed(config, folder, task.identity, say), StopSignal(say) as stop:
            restarts = _Restarts(config.run.max_restarts)
            while True:
                try:
                    return _attempt(config, task, plan, folder, stop, restarts)
                except WorkerError as error:
                    restarts.spend(error, "Restarting from the last checkpoint", say)
                try:
                    plan = _plan(config, task.models)
                except InputError as error:  # The config was fine: the cluster has shrunk.
                    raise RunError(f"The run cannot restart: {error}") from error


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
    def __init__(self, limit: int) -> None:
        self.limit, self.used = limit, 0

    def spend(self, error: WorkerError, action: str, tell: Callable[[str], None]) -> None:
        """Only a death is worth a restart: an exception would come again."""
        if not error.died or self.used >= self.limit:
            raise error
        self.used += 1
        tell(f"Warning: {error.summary}. {action} ({self.used} of run.max_restarts={self.limit})")


def _attempt(
    config: Config,
    task: preflight.Task,
    plan: Plan,
    folder: Path,
    stop: StopSignal,
    restarts: _Restarts,
) -> None:
    store = folders.store_of(config, folder)
    resumed = folders.resume_point(config, folder, store, task.identity, say)
    folders.check_visible(plan, folder, store, task.worker_files)
    with contextlib.ExitStack() as cleanup:
        reservation = Reservation(plan.layout, plan.device == "cuda")
        cleanup.callback(reservation.release)
        say(plan_view.as_text(plan, reservation.devices))
        shown = environment.without_secrets(asdict(config))
        (folder / "config.yaml").write_text(yaml.safe_dump(shown, sort_keys=False))
        described = plan_view.as_dict(plan, reservation.devices)
        (folder / "plan.json").write_text(json.dumps(described, indent=1))
        first = resumed.state["step"] + 1 if resumed else 0
        reporter = Reporter(folder, config.run.steps, config.run.loggers, shown, first)
        cleanup.callback(reporter.close)
        parts = start.start(
            start.Context(config, task, plan, reservation, folder, store, reporter, stop),
            lambda error: restarts.spend(error, "Replacing it", reporter.say),
        )
        cleanup.callback(parts.saver.close)
        _train(config, task, parts, resumed, folder)


def _train(
    config: Config, task: preflight.Task, parts: Parts, resumed: Checkpoint | None, folder: Path
) -> None:
    run, tell = Run(config, parts, resumed), parts.reporter.say
    try:
        task.loop(run)
        run._close_step()
    except Stopped:
        run._save()
        parts.saver.finish()
        kept = "saved" if config.run.keep_checkpoints and run._step else "nothing saved"
        tell(f"Stopped after step {run._step}, {kept}. To resume, add run.dir={folder}")
        raise
    except Exception as error:
        if not (isinstance(error, WorkerError) and error.died):
            parts.saver.settle()
        raise
    run._save()
    parts.saver.finish()
    if parts.learner.version:
        template = task.identity["data.chat_template"]
        run.actor.wait(run.actor.call("export", folder / "model", template))
    outputs = [folder / "model"] * bool(parts.learner.version) + [folder / "report.html"]
    tell(f"Done: {', '.join(map(str, outputs))}")
