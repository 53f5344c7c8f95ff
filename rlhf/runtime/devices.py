"""Owns CUDA_VISIBLE_DEVICES. Between processes a GPU is its UUID: an index depends on the mask."""

import os
import shutil
import subprocess

from rlhf.planning.nodes import Device

MASK = "CUDA_VISIBLE_DEVICES"


def mask(devices: list[Device]) -> dict[str, str]:
    """The environment of a worker that is to see exactly these devices."""
    return {MASK: ",".join(device.id for device in devices if device.id is not None)}


def probe(cuda: bool) -> Device:
    """Describe the one GPU that Ray gave the calling task."""
    if not cuda:
        return Device(os.environ[MASK])
    return Device(os.environ[MASK], uuid(0), os.environ.get("NCCL_HOSTID", ""))


def uuid(index: int) -> str:
    import torch

    if not torch.cuda.is_available():
        raise RuntimeError(
            f"This node has a GPU, but torch {torch.__version__} cannot use it. Install a CUDA "
            "build that suits the driver, or compute on CPUs with cluster.gpus=0"
        )
    return str(torch.cuda.get_device_properties(index).uuid)


def gpu_bytes() -> int | None:
    """The memory of this node's smallest GPU, read without starting CUDA. None if it has none."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    return min(int(line) for line in listing.stdout.split()) * 2**20
