"""Owns CUDA_VISIBLE_DEVICES. Between processes a GPU is its UUID: an index depends on the mask."""

import ctypes
import importlib.util
import os
import runpy
import shutil
import subprocess
from pathlib import Path
from uuid import UUID

from rlhf.planning.nodes import Device

MASK = "CUDA_VISIBLE_DEVICES"


def mask(devices: list[Device]) -> dict[str, str]:
    """The environment of a worker that is to see exactly these devices."""
    return {MASK: ",".join(device.id for device in devices if device.id is not None)}


def probe(cuda: bool) -> Device:
    """Describe the one GPU that Ray gave the calling task. The start waits for this: no torch."""
    if not cuda:
        return Device(os.environ[MASK])
    spec, driver = importlib.util.find_spec("torch"), ctypes.c_int()
    assert spec and spec.origin
    build = runpy.run_path(str(Path(spec.origin).with_name("version.py")))
    _call("cuDriverGetVersion", ctypes.byref(driver))
    if not build["cuda"] or int(build["cuda"].split(".")[0]) > driver.value // 1000:
        raise RuntimeError(
            f"This node has a GPU, but torch {build['__version__']} cannot use it. Install a CUDA "
            "build that suits the driver, or compute on CPUs with cluster.gpus=0"
        )
    return Device(os.environ[MASK], uuid(0), os.environ.get("NCCL_HOSTID", ""))


def uuid(index: int) -> str:
    """`index` counts the visible GPUs, as torch's does."""
    device, found = ctypes.c_int(), ctypes.create_string_buffer(16)
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), index)
    _call("cuDeviceGetUuid_v2", found, device)
    return str(UUID(bytes=found.raw))


def _call(name: str, *args: object) -> None:
    if code := getattr(ctypes.CDLL("libcuda.so.1"), name)(*args):
        raise RuntimeError(
            f"This node's GPU driver answers {name} with CUDA error {code}. Repair it, or compute "
            "on CPUs with cluster.gpus=0"
        )


def gpu_bytes() -> int | None:
    """The memory of this node's smallest GPU, read without starting CUDA. None if it has none."""
    if not shutil.which("nvidia-smi"):
        return None
    query = ["nvidia-smi", "--query-gpu=memory.total", "--format=csv,noheader,nounits"]
    listing = subprocess.run(query, capture_output=True, text=True, check=True, timeout=60)
    return min(int(line) for line in listing.stdout.split()) * 2**20
