"""Moves tensors' memory to the host and back, leaving every view of it valid."""

from collections.abc import Iterable

import torch
from torch import Tensor, UntypedStorage


class Stash:
    """Works below the back ends, on storages, so one mechanism serves them all."""

    def __init__(self) -> None:
        self._held: list[tuple[UntypedStorage, Tensor]] = []

    def put(self, tensors: Iterable[Tensor], keep: Iterable[Tensor] = ()) -> None:
        """Free `tensors`, except those that share memory with one in `keep`."""
        kept = {tensor.untyped_storage().data_ptr() for tensor in keep}
        for tensor in tensors:
            storage = tensor.untyped_storage()
            if storage.nbytes() and storage.resizable() and storage.data_ptr() not in kept:
                copy = torch.empty(storage.nbytes(), dtype=torch.uint8, pin_memory=tensor.is_cuda)
                copy.untyped_storage().copy_(storage)
                storage.resize_(0)
                self._held.append((storage, copy))
        torch.cuda.empty_cache()

    def restore(self) -> None:
        for storage, copy in self._held:
            storage.resize_(len(copy))
            storage.copy_(copy.untyped_storage())
        self._held.clear()
