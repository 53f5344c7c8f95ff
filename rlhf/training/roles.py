"""The reference, the critic and the actor."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from rlhf.algorithms import objective
from rlhf.algorithms.algorithm import Algorithm
from rlhf.checkpoints import export, shards
from rlhf.payloads import fetch
from rlhf.planning.footprint import shards_reference
from rlhf.samples import Batch, Payload, SampleId
from rlhf.sync.sender import Sender
from rlhf.training.backends.hf import lora, network, sharding
from rlhf.training.backends.hf.whole import Whole
from rlhf.training.packing import Share
from rlhf.training.transfer import upload
from rlhf.training.worker import Worker

TEXT_AND_IDS = ("prompt", "completion", "ids", "mask")


class Reference(Worker):
    def build(self) -> None:
        model = self.source.load(self.plan.dtype).requires_grad_(False)
        self.network = network.Policy(model, self.config.rollout.temperature, self.plan.compile)
        if shards_reference(self.config, self.info.size):
            from rlhf.training.backends.hf.fsdp import Sharded  # A slow import that few runs need.

            self.backend = Sharded(self.network, self.setup, self.config.reference.offload)
        else:
            self.backend = Whole(self.network, self.setup)


class Trained(Worker):
    """Accumulates the gradients of summed losses; `step` divides them once."""

    backend: sharding.Backend
    fields: tuple[str, ...]
    """The per-token arrays that the loss cannot do without."""
    updates = 0
    """Optimizer steps that were applied to its weights."""

    def attach_optimizer(self, built: network.Network) -> None:
        self.network, self.backend = built, sharding.trainable(built, self.setup)
        self.algorithm = Algorithm(self.config.algorithm)
        self._sums: dict[str, Tensor | int] = defaultdict(int)
        self._has_gradient = False

    def objective(
        self, outputs: tuple[Tensor, ...], data: dict[str, Tensor], kl_coef: float
    ) -> objective.Sums:
        raise NotImplementedError

    def learn(self, share: Share, kl_coef: float, backward: bool) -> None:
        """Without `backward`, the samples count only towards the metrics."""
        for samples in share:
            payloads = fetch(samples)
            data = self._per_token(samples, payloads)
            with torch.set_grad_enabled(backward):
                sums = self.objective(self.forward(samples, payloads), data, kl_coef)
            if backward:
                self.backend.backward(sums["loss"])
                self._has_gradient = True
            for name, value in sums.items():
                self._sums[name] += value.detach().double()

    def step(self, lr: float, denominator: int) -> dict[str, float]:
        """Gives this rank's sums, and `grad_norm`."""
        if not self._has_gradient:  # Adam's momentum moves the weights all the same.
            self.learn(([],), 0.0, True)
        norm = self.backend.step(lr, denominator)
        self.updates += math.isfinite(norm)
        sums = {name: float(value) * self.leads for name, value in self._sums.items()}
        self._sums.clear()
        self._has_gradient = False
        return sums | {"grad_norm": norm}

    def save(self, folder: str) -> None:
        """Returns once this rank's share of the state is in host memory."""
        self._saving = shards.save(folder, self.info, self._trained_names(), self.backend.get_state)

    def saved(self) -> dict[str, int] | None:
        return self._saving.result() if self._saving.done() else None

    def load(self, files: list[str], updates: int) -> None:
        self.updates = updates
        self.backend.set_updates(updates)
        shards.load(files, self._trained_names(), self.backend.set_state, self.device)

    def _trained_names(self) -> list[str]:
        return [name for name, p in self.network.named_parameters() if p.requires_grad]

    def _per_token(self, samples: Batch, payloads: list[Payload]) -> dict[str, Tensor]:
        live = np.array([sample.live for sample in samples], int)
        arrays: dict[str, np.ndarray] = {
            "sequence": np.repeat(np.arange(len(samples)), live),
            "advantages": np.repeat(np.float32([s.advantage for s in samples]), live),  # type: ignore[arg-type]
        }
        if not samples:
            arrays |= {name: np.zeros(0, np.float32) for name in self.fields}
        elif missing := [name for name in self.fields if name not in payloads[0]]:
            raise ValueError(f"The samples lack {missing}: call run.annotate and run.advantages")
        for name in payloads[0].keys() - TEXT_AND_IDS if samples else ():
            arrays[name] = np.concatenate([payload[name] for payload in payloads])
        return {name: upload(array, self.device) for name, array in arrays.items()}


class Critic(Trained):
    fields = ("old_values", "returns")

    def build(self) -> None:
        self.attach_optimizer(network.Critic(self.source.load(self.plan.dtype, "body")))

    def objective(
        self, outputs: tuple[Tensor, ...], data: dict[str, Tensor], kl_coef: float
    ) -> objective.Sums:
        aggregation = self.config.algorithm.aggregation
        return objective.critic_objective(outputs[0], data, self.config.critic.clip, aggregation)


class Actor(Trained, Sender):
    def build(self) -> None:
        config, model = self.config, self.source.load(self.plan.dtype)
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        if config.model.lora_rank:
            lora.add(model, config.model.lora_rank, config.model.lora_alpha)
        self._merger = lora.Merger(model)
        self.attach_optimizer(network.Policy(model, config.rollout.temperature, self.plan.compile))
        self.fields = (
            "rollout_logprobs",
            *["reference_logprobs"] * self.algorithm.needs_reference,
            *["old_logprobs"] * self.algorithm.needs_old_logprobs,
        )

    def objective(
        self, outputs: tuple[Tensor, ...], data: dict[str, Tensor], kl_coef: float
    ) -> objective.Sums:
        return objective.actor_objective(self.algorithm, outputs[0], outputs[1], data, kl_coef)

    def annotate_as_base(self, share: Share, field: str) -> tuple[None, dict[SampleId, Payload]]:
        with lora.disabled(self.network.model):
            return self.annotate(share, field)

    def advantages(self, batch: Batch, coef: float) -> tuple[list[float], dict[SampleId, Payload]]:
        """Gives each sample's mean advantage, and the per-token arrays as a part."""
        arrays = [
            {name: torch.tensor(p[name], dtype=torch.float64) for name in p.keys() - TEXT_AND_IDS}
            for p in fetch(batch)
        ]
        groups, scores = [s.group for s in batch], [s.reward for s in batch]
        found = self.algorithm.token_advantages(groups, scores, arrays, coef)
        part = {
            sample.id: {name: tensor.float().numpy() for name, tensor in tensors.items()}
            for sample, tensors in zip(batch, found, strict=True)
        }
        return [float(tensors["advantages"].mean().nan_to_num()) for tensors in found], part

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """Whole tensors by their Hugging Face names, each valid until the next. Collective."""
        sources = {name: [f"model.{s}" for s in self._merger.sources(name)] for name in names}
        with self.backend.gathered([s for parts in sources.values() for s in parts]) as whole:
            for name, parts in sources.items():
                yield name, self._merger.merge(name, [whole[part] for part in parts])

    def export(self, folder: Path, chat_template: str | None) -> None:
        writes = self.info.rank == 0
        export.write(folder, self.source, self.shapes, self.weights, chat_template, writes)

    def offload_all_but_sync(self) -> None:
        self._stash.put(self.backend.optimizer_memory(), keep=self.backend.weight_memory())
