"""What every rank of the actor, critic and reference does: join its group, and run passes."""

import os
from datetime import timedelta

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from rlhf.config.schema import Config
from rlhf.models import DTYPES, Source
from rlhf.payloads import fetch
from rlhf.planning.nodes import GIB
from rlhf.planning.plan import Plan
from rlhf.runtime import allocator, stores
from rlhf.runtime.host import WorkerInfo
from rlhf.samples import Batch, Payload, SampleId
from rlhf.training.backends.hf import inputs, self_check
from rlhf.training.backends.hf.network import Network
from rlhf.training.backends.hf.sharding import Frozen, Setup
from rlhf.training.packing import Share
from rlhf.training.stash import Stash


class Worker:
    network: Network
    backend: Frozen

    def __init__(self, info: WorkerInfo, config: Config, plan: Plan, source: Source) -> None:
        self.info, self.config, self.plan, self.source = info, config, plan, source
        self.device = torch.device("cuda:0" if plan.device == "cuda" else "cpu")
        self.setup = Setup(config.actor, self.device, DTYPES[plan.dtype])
        self._stash = Stash(self.device)
        self._timeout_s = max(config.run.stall_s, config.cluster.timeout_s)

    def build(self) -> None:
        """Set `network` and `backend`."""
        raise NotImplementedError

    def listen(self) -> stores.Address:
        self._store, address = stores.open_store(self.info.host, self._timeout_s)
        return address

    def start(self, address: stores.Address) -> str | None:
        """Join the other ranks and load. Gives the reason if this model cannot be packed."""
        info, timeout = self.info, self._timeout_s
        os.environ.update(RANK=str(info.rank), WORLD_SIZE=str(info.size), LOCAL_RANK="0")
        if self.device.type == "cuda":
            allocator.prefer_expansion()
            torch.cuda.set_device(self.device)
        dist.init_process_group(
            "nccl" if self.device.type == "cuda" else "gloo",
            store=stores.join_store(address, timeout),
            rank=info.rank,
            world_size=info.size,
            timeout=timedelta(seconds=2 * timeout),  # The driver's report of a stall comes first.
        )
        size = self.config.actor.sequence_parallel
        self._sequence_group = dist.new_subgroups(size)[0] if size > 1 else None
        torch.manual_seed(self.config.run.seed)
        self.build()
        with torch.compiler.set_stance("force_eager"):
            reason = self_check.choose_packing(
                self.network, self.backend, self.device, self.plan.dtype, self._sequence_group
            )
        self._packed = reason is None
        trains = any(parameter.requires_grad for parameter in self.network.parameters())
        self.network.tune_layers(
            self.plan.compile and self._packed, self.plan.memory.gradient_checkpointing and trains
        )
        return reason

    @property
    def leads(self) -> bool:
        """Ranks that share a micro-batch compute the same results; the first reports them."""
        return self.info.rank % self.config.actor.sequence_parallel == 0

    def forward(self, samples: Batch, payloads: list[Payload]) -> tuple[Tensor, ...]:
        rows = [
            inputs.Row(payload["ids"], payload["mask"], sample.prompt_length)
            for sample, payload in zip(samples, payloads, strict=True)
        ] or [inputs.FILLER]
        if self._packed:
            return self.backend(inputs.packed(rows, self.device, self._sequence_group))
        return self.backend(inputs.padded(rows, self.device))

    @torch.no_grad()
    def annotate(self, share: Share, field: str) -> tuple[None, dict[SampleId, Payload]]:
        """Compute log-probs, or the critic's values, as a new part of the samples' payloads."""
        outputs = [self.forward(samples, fetch(samples))[0] for samples in share]
        samples = [sample for micro_batch in share for sample in micro_batch]
        ends = np.cumsum([sample.live for sample in samples], dtype=int)
        pieces = np.split(torch.cat(outputs).cpu().numpy(), ends)
        return None, {s.id: {field: piece} for s, piece in zip(samples, pieces, strict=False)}

    def peak_gib(self) -> float:
        return torch.cuda.max_memory_reserved() / GIB if self.device.type == "cuda" else 0.0

    def offload_all_but_sync(self) -> None:
        self.offload()

    def offload(self) -> None:
        self._stash.put([*self.backend.optimizer_memory(), *self.backend.weight_memory()])

    def onload(self) -> None:
        self._stash.restore()
