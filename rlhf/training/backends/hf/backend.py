"""Builds a transformers model, shards it, and runs its micro-batches one after another."""

import contextlib
from collections.abc import Iterator
from concurrent.futures import Future

import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.algorithms.objective import Sums
from rlhf.checkpoints import shards
from rlhf.checkpoints.shard_files import Listing, ShardFile
from rlhf.models import DTYPES
from rlhf.planning.footprint import shards_reference
from rlhf.training.backends import (
    BackendSetup,
    Coordinates,
    Loss,
    MicroBatch,
    Outputs,
    TrainBackend,
)
from rlhf.training.backends.hf import inputs, lora, self_check
from rlhf.training.backends.hf.network import Network, Policy, ValueModel
from rlhf.training.backends.hf.sharding import FrozenSharding, Sharding, ShardingSetup, trainable
from rlhf.training.backends.hf.whole import Whole
from rlhf.training.stash import Stash


class HfBackend(TrainBackend):
    sharding: Sharding
    """Only a trained model has it."""

    def __init__(self, setup: BackendSetup) -> None:
        self._info, self._device, self._stash = setup.info, setup.device, Stash(setup.device)
        width, plan = setup.dims.sequence, setup.plan
        self._sequence_group = dist.new_subgroups(width)[0] if width > 1 else None
        self.network = self._build(setup)
        self._merger = lora.Merger(self.network.model)
        self._run = self._shard(setup)
        with torch.compiler.set_stance("force_eager"):
            why_padded = self_check.choose_packing(
                self.network, self._run, self._device, plan.dtype, self._sequence_group
            )
        data_rank, position = divmod(setup.info.rank, width)
        self.coordinates = Coordinates(data_rank, position == 0, why_padded)
        recomputed = plan.memory.gradient_checkpointing and setup.model.trained
        self.network.tune_layers(plan.compile and not why_padded, recomputed)

    def _build(self, setup: BackendSetup) -> Network:
        spec, config = setup.model, setup.config
        model = spec.source.load(setup.plan.dtype, "body" if spec.head == "value" else "policy")
        self.shapes = {name: tuple(p.shape) for name, p in model.named_parameters()}
        if not spec.trained:
            model.requires_grad_(False)
        if spec.lora_rank:
            lora.add(model, spec.lora_rank, config.model.lora_alpha)
        if spec.head == "value":
            return ValueModel(model)
        return Policy(model, config.rollout.temperature, setup.plan.compile)

    def _shard(self, setup: BackendSetup) -> FrozenSharding:
        config = setup.config
        how = ShardingSetup(
            config.actor, self._device, DTYPES[setup.plan.dtype], setup.plan.memory.local_sum
        )
        if setup.model.trained:
            self.sharding = trainable(self.network, how)
            return self.sharding
        if shards_reference(config, setup.info.size):
            from rlhf.training.backends.hf.fsdp import Sharded  # A slow import that few runs need.

            return Sharded(self.network, how, config.reference.offload)
        return Whole(self.network, how)

    @torch.no_grad()
    def forward(self, batches: list[MicroBatch], adapters: bool = True) -> list[Outputs]:
        with contextlib.nullcontext() if adapters else lora.disabled(self.network.model):
            return [self._run(self._inputs(batch)) for batch in batches]

    def forward_backward(self, batches: list[MicroBatch], loss: Loss) -> list[Sums]:
        found = []
        for batch in batches:
            sums = loss(self._run(self._inputs(batch)), batch)
            self.sharding.backward(sums["loss"])
            found.append({name: value.detach() for name, value in sums.items()})
        return found

    def _inputs(self, batch: MicroBatch) -> inputs.Inputs:
        rows = [
            inputs.Row(payload["ids"], payload["mask"], sequence.size.prompt_length)
            for sequence, payload in zip(batch.sequences, batch.payloads, strict=True)
        ] or [inputs.FILLER]
        if self.coordinates.why_padded:
            return inputs.padded(rows, self._device)
        return inputs.packed(rows, self._device, self._sequence_group)

    def step(self, lr: float, denominator: int) -> float:
        return self.sharding.step(lr, denominator)

    def weights(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        sources = {name: [f"model.{s}" for s in self._merger.sources(name)] for name in names}
        with self.sharding.gathered([s for parts in sources.values() for s in parts]) as whole:
            for name, parts in sources.items():
                yield name, self._merger.merge(name, [whole[part] for part in parts])

    def save(self, folder: str) -> Future[Listing]:
        return shards.save(folder, self._info.role, self._info.rank, self.sharding.state())

    def load(self, files: list[ShardFile], updates: int) -> None:
        shards.load(files, self.sharding.state(), self._info.rank, self._info.size)
        self.sharding.restored(updates)

    def offload(self, keep_weights: bool) -> None:
        weights, rest = self._run.weight_memory(), self._run.optimizer_memory()
        self._stash.put([*rest, *weights], keep=weights if keep_weights else ())

    def onload(self) -> None:
        self._stash.restore()
