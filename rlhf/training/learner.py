"""The driver's side of training: deals samples to the ranks in rounds, and runs the updates."""

import math
import random
import statistics
from collections import defaultdict
from typing import Any

from rlhf.algorithms import kl, losses
from rlhf.algorithms.algorithm import Algorithm
from rlhf.algorithms.schedule import lr_factor
from rlhf.checkpoints.progress import Progress
from rlhf.config.schema import Config
from rlhf.errors import RunError
from rlhf.runtime.calls import Call
from rlhf.runtime.groups import WorkerGroup
from rlhf.samples import Batch, by_group
from rlhf.training import packing

MAX_SKIPPED = 3
"""Updates in a row with a gradient that is not finite, after which the run stops."""


class BatchDispatcher:
    """Cuts samples into micro-batches for one group."""

    def __init__(
        self, group: WorkerGroup, budget: int, sequence_parallel: int, packed: bool
    ) -> None:
        self.group, self._copies = group, sequence_parallel
        self._layout = len(group) // sequence_parallel, budget, packed
        self._waiting: dict[bool, Batch] = {True: [], False: []}

    def annotate(self, batch: Batch, field: str, method: str = "annotate") -> None:
        shares = packing.all_rounds(batch, *self._layout)
        calls = self._send(method, shares, field, bulk=True)
        for share, call in zip(shares, calls[:: self._copies], strict=False):
            for micro_batch in share:
                for sample in micro_batch:
                    sample.parts += (call.bulk,)

    def learn(self, samples: Batch, kl_coef: float, backward: bool) -> None:
        """Send the rounds that are full, and keep the rest."""
        waiting = self._waiting[backward] + samples
        shares, self._waiting[backward] = packing.full_rounds(waiting, *self._layout)
        self._send("learn", shares, kl_coef, backward)

    def flush(self, kl_coef: float) -> None:
        """Send the samples that were kept back."""
        for backward, samples in self._waiting.items():
            self._send("learn", packing.all_rounds(samples, *self._layout), kl_coef, backward)
            samples.clear()

    def _send(
        self, method: str, shares: packing.Shares, *args: object, bulk: bool = False
    ) -> list[Call]:
        if not shares[0]:
            return []
        # Ray pickles a tuple in one go, but walks a list and wraps each sample.
        each = [(tuple(share), *args) for share in shares for _ in range(self._copies)]
        return self.group.scatter(method, each, bulk)


class Learner:
    def __init__(
        self,
        config: Config,
        algorithm: Algorithm,
        dispatchers: dict[str, BatchDispatcher],
        progress: Progress,
    ) -> None:
        self.config, self.algorithm, self.dispatchers = config, algorithm, dispatchers
        self.kl_coef = config.algorithm.kl_coef
        self.version = 0
        """Steps of updates taken: the version of the actor's weights."""
        self.updates: dict[str, int] = {
            role: 0 for role in ("actor", "critic") if role in dispatchers
        }
        """Optimizer steps that were applied."""
        self.tokens = 0
        """Prompt and reply tokens given to `learn`."""
        self._progress, self._calls = progress, dispatchers["actor"].group.cluster.calls
        self._given: Batch = []
        self._skipped = dict.fromkeys(self.updates, 0)

    def state_dict(self) -> dict[str, Any]:
        counts = {"tokens": self.tokens, "version": self.version, "updates": dict(self.updates)}
        return counts | {"kl_coef": self.kl_coef}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tokens, self.version = state["tokens"], state["version"]
        self.kl_coef, self.updates = state["kl_coef"], dict(state["updates"])

    @property
    def has_samples(self) -> bool:
        """Whether any wait for an update."""
        return bool(self._given)

    def annotate(self, batch: Batch) -> None:
        dispatchers = self.dispatchers
        if "reference" in dispatchers:
            dispatchers["reference"].annotate(batch, "reference_logprobs")
        elif self.algorithm.needs_reference:
            dispatchers["actor"].annotate(batch, "reference_logprobs", "annotate_as_base")
        if "critic" in dispatchers:
            dispatchers["critic"].annotate(batch, "old_values")
        if self.algorithm.needs_old_logprobs:
            dispatchers["actor"].annotate(batch, "old_logprobs")

    def advantages(self, batch: Batch) -> None:
        if not self.algorithm.reads_tokens:
            for group in by_group(batch):
                found = self.algorithm.group_advantages([sample.reward for sample in group])
                for sample, advantage in zip(group, found, strict=True):
                    sample.advantage = advantage
        elif any(sample.live for sample in batch):
            actor = self.dispatchers["actor"].group
            call = actor.on(0, "advantages", batch, self.kl_coef, bulk=True)
            for sample, mean in zip(batch, actor.wait([call])[0], strict=True):
                sample.advantage, sample.parts = mean, (*sample.parts, call.bulk)

    def learn(self, batch: Batch) -> None:
        self.tokens += sum(sample.prompt_length + sample.length for sample in batch)
        masked = self.config.algorithm.mask_truncated
        batch = [s for s in batch if s.live and not (masked and s.finish_reason == "length")]
        self._given += batch
        if self.algorithm.updates == 1:
            self._feed(batch)

    def update(self) -> dict[str, float]:
        """Finish the step's updates. Metrics are means over them."""
        with self._progress.updating(), self._calls.uninterrupted():
            return self._update()

    def _update(self) -> dict[str, float]:
        given, self._given = self._given, []
        seen: dict[str, list[float]] = defaultdict(list)
        for number, minibatch in enumerate(self._minibatches(given)):
            if self.algorithm.updates > 1:
                self._feed(minibatch)
            for name, value in self._step(minibatch, number).items():
                seen[name].append(value)
        metrics = {name: statistics.fmean(values) for name, values in seen.items()}
        if "actor/logprob_gap" in metrics:
            metrics["rollout/logprob_gap"] = metrics.pop("actor/logprob_gap")
        config = self.config.algorithm
        if config.kl_target is not None and "actor/kl" in metrics:
            metrics["actor/kl_coef"] = self.kl_coef
            self.kl_coef = kl.adapt(
                self.kl_coef, metrics["actor/kl"], config.kl_target, len(given), config.kl_horizon
            )
        self.version += 1
        return metrics

    def _learning(self) -> list[str]:
        warming = "critic" in self.updates and self.version < self.config.critic.warmup_steps
        return ["critic"] if warming else list(self.updates)

    def _feed(self, batch: Batch) -> None:
        idle = self.algorithm.ignores_zero_advantage
        for role in self._learning():
            dispatcher = self.dispatchers[role]
            dispatcher.learn([s for s in batch if s.advantage or not idle], self.kl_coef, True)
            dispatcher.learn([s for s in batch if idle and not s.advantage], self.kl_coef, False)

    def _minibatches(self, given: Batch) -> list[Batch]:
        if self.algorithm.updates == 1:
            return [given] if given else []
        rng = random.Random(f"{self.config.run.seed} {self.version}")
        ordered, count = sorted(given, key=lambda s: s.id), self.config.algorithm.minibatches
        shuffles = [rng.sample(ordered, len(ordered)) for _ in range(self.config.algorithm.epochs)]
        parts = (shuffled[i::count] for shuffled in shuffles for i in range(count))
        return [sorted(part, key=lambda s: s.id) for part in parts if part]

    def _step(self, minibatch: Batch, number: int) -> dict[str, float]:
        config, live = self.config, [sample.live for sample in minibatch]
        denominator = losses.denominator(
            live, config.algorithm.aggregation, config.rollout.max_new_tokens
        )
        rates = {role: self._lr(role, number) for role in self._learning()}
        for role in rates:
            self.dispatchers[role].flush(self.kl_coef)
        for role in rates:  # A step queued behind a pass that fails would apply half a gradient.
            self.dispatchers[role].group.drain()
        calls = {}
        for role, lr in rates.items():
            self._progress.optimizer_steps()
            calls[role] = self.dispatchers[role].group.call("step", lr, denominator)
        metrics = {}
        for role, lr in rates.items():
            ranks = self.dispatchers[role].group.wait(calls[role])
            for name in ranks[0]:
                divisor = denominator if name == "loss" else sum(live)
                metrics[f"{role}/{name}"] = sum(sums[name] for sums in ranks) / divisor
            metrics |= {f"{role}/grad_norm": ranks[0]["grad_norm"], f"{role}/lr": lr}
            self._count(role, math.isfinite(ranks[0]["grad_norm"]))
        self._refuse_divergence()
        return metrics

    def _lr(self, role: str, number: int) -> float:
        """The actor's schedule starts when the critic's warm-up ends."""
        config, each = self.config, self.algorithm.updates
        late = config.critic.warmup_steps if role == "actor" and "critic" in self.updates else 0
        factor = lr_factor(
            config.actor.schedule,
            (self.version - late) * each + number,
            config.actor.warmup_steps * each,
            (config.run.steps - late) * each,
        )
        return factor * getattr(config, role).lr

    def _count(self, role: str, applied: bool) -> None:
        self.updates[role] += applied
        self._skipped[role] = 0 if applied else self._skipped[role] + 1
        if not applied:
            self._progress.optimizer_skipped()

    def _refuse_divergence(self) -> None:
        if role := next((r for r, count in self._skipped.items() if count >= MAX_SKIPPED), None):
            raise RunError(
                f"The {role}'s gradient was not finite in {MAX_SKIPPED} updates in a row, which "
                f"were skipped. Lower {role}.lr, and check the scale of the rewards and any "
                "loss of your own"
            )
