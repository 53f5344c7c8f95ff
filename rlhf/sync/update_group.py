"""The model-update group. It stands apart from torch's default group, which is the trainer's own
on one side and the engine's on the other."""

import contextlib
import threading
import time
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rlhf.runtime import environment, stores
from rlhf.sync.shared import finish_work

CANCELLED = "cancelled"
CANCEL_CHECK_S = 0.5
_ABANDONED: list[Any] = []
"""Gloo cannot abort a broadcast, and would wait for it if its group were freed."""


class UpdateGroup:
    """Rank 0 sends. It uses torch's NCCL, since vLLM's wrapper can turn itself off unannounced."""

    def __init__(
        self, backend: str, address: stores.Address, rank: int, size: int, timeout_s: float
    ) -> None:
        kind: Any = dist.ProcessGroupNCCL if backend == "nccl" else dist.ProcessGroupGloo
        self._store = stores.join_store(address, timeout_s)
        # By default torch ends the whole process when an NCCL peer dies. 2 aborts only the group.
        with environment.changed(TORCH_NCCL_ASYNC_ERROR_HANDLING="2"):
            self._group = kind(self._store, rank, size, timedelta(seconds=timeout_s))

    def broadcast(self, buffer: Tensor) -> None:
        """Raises ConnectionError if a peer is gone, or the driver has called `cancel`."""
        try:
            work, checked = self._group.broadcast(buffer, 0), time.monotonic()
            while not work.is_completed():
                time.sleep(0.0002)
                if time.monotonic() - checked > CANCEL_CHECK_S:
                    if self._store.check([CANCELLED]):
                        raise RuntimeError("the sync was called off")
                    checked = time.monotonic()
            work.wait()
        except RuntimeError as error:
            _ABANDONED.append(self._group)
            self.abort()
            raise ConnectionError(error) from error
        finish_work(buffer.device)

    def abort(self) -> None:
        """Free the group without a word to its peers. Dropping it would wait for dead ones."""
        self._group.abort()


def cancel(address: stores.Address) -> None:
    """From outside the group, end the broadcast that its ranks are stuck in.

    It does not wait: the store's own node may be silent, and no timeout covers that.
    """

    def tell() -> None:
        with contextlib.suppress(RuntimeError):  # The first rank is gone, and so is its store.
            stores.join_store(address, 10).set(CANCELLED, "")

    threading.Thread(target=tell, daemon=True).start()
