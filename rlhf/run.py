"""`Run`: the handles that a loop gets."""

import contextlib
import copy
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from rlhf.checkpoints.saver import Saver
from rlhf.checkpoints.store import Checkpoint
from rlhf.cluster.groups import WorkerGroup
from rlhf.config.schema import Config
from rlhf.data import Prompts
from rlhf.errors import RunError, Stopped
from rlhf.reporting import Reporter
from rlhf.rollout import evaluation, summary
from rlhf.rollout.producer import Harvest, Position, Producer
from rlhf.samples import Batch
from rlhf.sync.syncer import Syncer
from rlhf.training.learner import Learner


@dataclass
class Parts:
    """The started machinery behind a `Run`. It is not public."""

    groups: dict[str, WorkerGroup]
    producer: Producer
    learner: Learner
    syncer: Syncer
    saver: Saver
    reporter: Reporter
    val: Prompts | None
    identity: dict[str, Any]
    stop_signal: Callable[[], int | None]


class Run:
    def __init__(self, config: Config, parts: Parts, resumed: Checkpoint | None) -> None:
        self.config, self.rollout, self._parts = config, parts.producer, parts
        self.actor, self.replicas = parts.groups["actor"], parts.groups["rollout"]
        self.critic, self.reference = parts.groups.get("critic"), parts.groups.get("reference")
        self._calls = self.actor.site.calls
        self._metrics: dict[str, float] = {}
        self._step = self._tokens = 0
        self._saved_step: int | None = None
        self._may_stop = False
        self._began = time.perf_counter()
        if resumed:
            self._restore(resumed)
        self._boundary = self._state()
        self._calls.while_waiting = self._stop_if_asked

    def steps(self) -> Iterator[int]:
        """Step numbers from 1, or from the checkpoint on. Logs, evaluates and saves after each."""
        settings = self.config.run
        self._may_stop = True
        if self._saved_step is None and (first := self.evaluate()):
            self._report({"step": 0} | first, [])
        while self._step < settings.steps:
            self._began = time.perf_counter()
            self._may_stop = True
            self._stop_if_asked()
            self.rollout.harvest = Harvest()
            yield self._step + 1
            self._end_step()
        self._may_stop = False

    def annotate(self, batch: Batch) -> Batch:
        """Start the passes that the algorithm needs: reference and old log-probs, values."""
        self._parts.learner.annotate(batch)
        return batch

    def advantages(self, batch: Batch) -> Batch:
        self._parts.learner.advantages(batch)
        return batch

    def learn(self, batch: Batch) -> None:
        """Add samples to this step's update. Their backward passes start as rounds fill up."""
        self._tokens += sum(sample.prompt_length + sample.length for sample in batch)
        self._parts.learner.learn(batch)

    def update(self) -> None:
        self._may_stop = False
        self.log(self._parts.learner.update())

    def sync(self) -> None:
        """Give the replicas the actor's weights, with proof."""
        self._may_stop = False
        if self._parts.syncer.turns.engine_awake:  # Otherwise a new engine might not fit.
            self.rollout.pool.replace_dead()
        with self._timed("sync"):
            self._parts.syncer.sync(self._parts.learner.version)
        self.log({"sync/version": self._parts.learner.version})

    def evaluate(self) -> dict[str, float]:
        """The `val/` metrics of the replicas' weights; none without held-out rows."""
        parts = self._parts
        if parts.val is None:
            return {}
        return evaluation.evaluate(
            self.config,
            parts.val,
            self.rollout.pool,
            parts.learner.version,
            parts.reporter.activity,
        )

    def log(self, metrics: dict[str, float]) -> None:
        """Add to this step's row of `metrics.jsonl`."""
        self._metrics |= metrics

    def _close_step(self) -> None:
        """A loop that leaves `steps` after an update has finished that step too."""
        self._may_stop = False
        if (version := self._parts.learner.version) != self._boundary["version"]:
            if self._parts.syncer.version != version:
                self.sync()
            self._end_step()

    def _end_step(self) -> None:
        self._may_stop = False
        self._step += 1
        settings, harvest, step = self.config.run, self.rollout.harvest, self._step
        if harvest.skipped and not harvest.kept and not any(harvest.filtered):
            raise RunError(
                f"No group of step {step} could be scored, so there is nothing to learn from. "
                "Set reward.on_error=stop to see the reward's error"
            )
        rows = summary.rows(harvest, settings.saved_samples)
        self._metrics = summary.metrics(harvest, self._boundary["version"]) | self._metrics
        self.log({"tokens/total": self._tokens} | self._memory())
        self.log({"time/step": time.perf_counter() - self._began})
        self._boundary = self._state()
        due = step == settings.steps or (settings.eval_every and step % settings.eval_every == 0)
        try:
            self._check_gap()
            if due and self._parts.val:
                self._may_stop = step < settings.steps  # No resume would repeat the last one.
                with self._timed("eval"):
                    self.log(self.evaluate())
        finally:
            self._may_stop = False
            metrics, self._metrics = self._metrics, {}
            self._report({"step": step} | metrics, rows)
        self._parts.saver.check()
        if settings.save_every and step % settings.save_every == 0 and step < settings.steps:
            self._save()

    def _memory(self) -> dict[str, float]:
        if self._parts.syncer.plan.device != "cuda":
            return {}
        groups = {role: feeder.group for role, feeder in self._parts.learner.feeders.items()}
        peaks = {role: group.each("peak_gib") for role, group in groups.items()}
        found = {f"memory/{role}_gib": max(self._calls.wait(c)) for role, c in peaks.items()}
        return found | {"memory/rollout_gib": self._parts.syncer.engine_gib}

    def _report(self, metrics: dict[str, float], rows: list[dict[str, Any]]) -> None:
        spans, self._calls.spans = self._calls.spans, []
        self._parts.reporter.step(metrics, rows, spans)

    def _check_gap(self) -> None:
        """Stale samples and cut-off distributions differ from the trainer's for good reasons."""
        rollout, limit = self.config.rollout, self.config.sync.max_logprob_gap
        comparable = rollout.top_p == 1 and not rollout.top_k and not rollout.max_staleness
        if limit and comparable and (gap := self._metrics.get("rollout/logprob_gap", 0)) > limit:
            raise RunError(
                f"The engines' and the actor's log-probs differ by {gap:.3g} on average, above "
                f"sync.max_logprob_gap={limit}: they do not compute the same model. "
                "Check rollout.engine_args, and any episode of your own"
            )

    @contextlib.contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.log({f"time/{name}": time.perf_counter() - began})

    def _stop_if_asked(self) -> None:
        """Until a step updates, the state is still that of the step before, and can be saved."""
        if self._may_stop and (signal := self._parts.stop_signal()):
            self._may_stop = False
            raise Stopped(signal)

    def _state(self) -> dict[str, Any]:
        learner, model = self._parts.learner, self.config.model.path
        return {
            "step": self._step,
            "tokens": self._tokens,
            "version": learner.version,
            "kl_coef": learner.kl_coef,
            "updates": copy.copy(learner.updates),
            "position": asdict(self.rollout.position),
            "model": os.path.abspath(model) if os.path.isdir(model) else model,
            "identity": self._parts.identity,
        }

    def _restore(self, checkpoint: Checkpoint) -> None:
        state, learner = checkpoint.state, self._parts.learner
        self._step = self._saved_step = state["step"]
        self._tokens, learner.version = state["tokens"], state["version"]
        learner.kl_coef, learner.updates = state["kl_coef"], dict(state["updates"])
        ahead = {int(step): draws for step, draws in state["position"]["ahead"].items()}
        self.rollout.position = Position(state["position"]["drawn"], ahead)
        for role, updates in learner.updates.items():
            group = self._parts.groups[role]
            group.wait(group.call("load", checkpoint.files(role), updates))
        self._parts.syncer.sync(learner.version)

    def _save(self) -> None:
        """Save the state as of the last finished step."""
        if self.config.run.keep_checkpoints and self._step and self._saved_step != self._step:
            self._parts.saver.save(self._step, self._boundary)
            self._saved_step = self._step
