"""A buffer that other processes on the node can map: CUDA IPC, or shared memory on a CPU."""

import os
import pickle
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import rebuild_cuda_tensor, reduce_tensor

from rlhf.cluster import allocator, devices
from rlhf.errors import RunError

DEVICE_ARGUMENT = 6
"""Where `rebuild_cuda_tensor` takes its device. SGLang wraps it, which hides the name."""


class SharedBuffer:
    """It lives as long as its process, and is mapped once, so a sync opens no handle."""

    def __init__(self, size: int, device: torch.device) -> None:
        if device.type == "cuda":
            with allocator.shareable():
                self.tensor = torch.zeros(size, dtype=torch.uint8, device=device)
        else:  # Unlike /dev/shm, this has no size limit in a container and leaves no file.
            self._path = f"/proc/{os.getpid()}/fd/{os.memfd_create('rlhf-sync')}"
            self.tensor = torch.from_file(self._path, True, size, dtype=torch.uint8)

    def handle(self) -> dict[str, Any]:
        """For one other process."""
        if not self.tensor.is_cuda:
            return {"path": self._path, "size": len(self.tensor)}
        arguments = pickle.dumps(reduce_tensor(self.tensor)[1]).hex()
        return {"uuid": devices.uuid(self.tensor.device.index), "arguments": arguments}


def open_shared(handle: dict[str, Any]) -> Tensor:
    if "path" in handle:
        return torch.from_file(handle["path"], True, handle["size"], dtype=torch.uint8)
    visible = [devices.uuid(index) for index in range(torch.cuda.device_count())]
    if handle["uuid"] not in visible:
        raise RunError(f"the weights are on GPU {handle['uuid']}, but it sees only {visible}")
    arguments = list(pickle.loads(bytes.fromhex(handle["arguments"])))
    arguments[DEVICE_ARGUMENT] = visible.index(handle["uuid"])  # The sender's mask differs.
    return rebuild_cuda_tensor(*arguments)


def finish_work(device: torch.device) -> None:
    """Another process may touch a buffer only once this one's kernels are done with it."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
