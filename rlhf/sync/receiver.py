"""The engine's end of a sync. It runs inside each of an engine's ranks, whatever the engine."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rlhf.cluster import environment
from rlhf.errors import RunError
from rlhf.models import DTYPES
from rlhf.sync import buckets
from rlhf.sync.shared import finish_work, open_shared
from rlhf.sync.update_group import UpdateGroup


class Receiver:
    def __init__(
        self, model: nn.Module, load: Callable[[list[tuple[str, Tensor]]], Any], rank: int
    ) -> None:
        """`load` is the engine's own loader, which fuses and shards Hugging Face-named tensors."""
        self.model, self.load, self.rank = model, load, rank
        self.device = next(model.parameters()).device
        self.group: UpdateGroup | None = None
        self._loaded: set[str] = set()

    def handle(self, method: str, args: list[Any]) -> dict[str, Any]:
        """Errors travel as values: an engine treats an exception in a rank as its own death."""
        try:
            with torch.inference_mode():
                return {"value": getattr(self, method)(*args)}
        except (RuntimeError, ValueError, KeyError) as error:
            told = isinstance(error, RunError)
            return {"error": str(error) if told else f"{type(error).__name__}: {error}"}

    def expect(self, names: list[str], dtype: str) -> dict[str, str]:
        self._names, self._dtype = set(names), DTYPES[dtype]
        return environment.nccl_settings()

    def map_buffers(self, handles: list[dict[str, Any]]) -> None:
        self._slots = open_shared(handles[self.rank]).view(buckets.SLOTS, -1)

    def join_update_group(
        self, backend: str, address: list[Any], first: int, size: int, timeout_s: float, slot: int
    ) -> None:
        self._slots = torch.zeros(1, slot, dtype=torch.uint8, device=self.device)
        self.group = UpdateGroup(
            backend, (address[0], address[1]), first + self.rank, size, timeout_s
        )

    def digests(self) -> dict[str, int]:
        return {name: buckets.checksum(p) for name, p in self.model.named_parameters()}

    def peak_gib(self) -> float:
        return torch.cuda.max_memory_reserved(self.device) / 2**30

    def zero(self) -> None:
        for parameter in self.model.parameters():
            parameter.zero_()

    def receive(self, manifest: buckets.Manifest) -> None:
        stamp, entries = manifest["stamp"], manifest["entries"]
        buffer = self._slots[stamp % len(self._slots), : manifest["size"]]
        if self.group is not None:
            self.group.broadcast(buffer)
        buffer = buffer.to(self.device)
        names = [entry[0] for entry in entries]
        if int(buckets.stamp_of(buffer)) != stamp:
            raise RunError(f"the transport delivered nothing for the bucket of {_some(names)}")
        if buckets.checksum(buffer) != manifest["checksum"]:
            raise RunError(f"the checksum is wrong for the bucket of {_some(names)}")
        if unknown := set(names) - self._names:
            raise RunError(f"the model has no tensor named {_some(sorted(unknown))}")
        self.load([(entry[0], buckets.view(buffer, entry, self._dtype)) for entry in entries])
        finish_work(self.device)
        self._loaded.update(names)

    def finish(self) -> None:
        missing, self._loaded = self._names - self._loaded, set()
        if missing:
            raise RunError(f"the sync ended without {_some(sorted(missing))}")


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
