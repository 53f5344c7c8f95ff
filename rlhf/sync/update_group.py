"""The model-update group. It stands apart from torch's default group, which is the trainer's own
on one side and the engine's on the other."""

from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rlhf.runtime import stores
from rlhf.sync.shared import finish_work


class UpdateGroup:
    """Rank 0 sends. It uses torch's NCCL, since vLLM's wrapper can turn itself off unannounced."""

    def __init__(
        self, backend: str, address: stores.Address, rank: int, size: int, timeout_s: float
    ) -> None:
        kind: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        store = stores.join_store(address, timeout_s)
        self._group = kind(store, rank, size, timedelta(seconds=timeout_s))

    def broadcast(self, buffer: Tensor) -> None:
        self._group.broadcast(buffer, 0).wait()
        finish_work(buffer.device)

    def abort(self) -> None:
        """Free the group without a word to its peers. Dropping it would wait for dead ones."""
        self._group.abort()
