"""A rank's part of a checkpoint: whole fp32 tensors, so that any layout can read them."""

import contextlib
import os
import tempfile
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import fsspec
import torch
from safetensors import safe_open
from torch import Tensor

from rlhf.checkpoints import tensor_files
from rlhf.errors import RunError
from rlhf.runtime.host import WorkerInfo

_WRITER = ThreadPoolExecutor(1)


def is_local(url: str) -> bool:
    return "://" not in url


def crc(url: str) -> int:
    value = 0
    with fsspec.open(url) as file:
        while block := file.read(2**24):
            value = zlib.crc32(block, value)
    return value


def save(
    folder: str, info: WorkerInfo, names: list[str], get: Callable[[str], dict[str, Tensor]]
) -> Future[dict[str, int]]:
    """Copy to the host now, and write in the background. The future gives file name and CRC.

    `get` is collective. A parameter's tensors, named `parameter/key`, go to the emptiest rank.
    """
    own: dict[str, Tensor] = {}
    loads = [0] * info.size
    for name in names:
        state = get(name)
        owner = loads.index(min(loads))
        loads[owner] += state["weight"].numel()
        if owner == info.rank:
            own |= {f"{name}/{k}": t.detach().to("cpu", copy=True) for k, t in state.items()}
    return _WRITER.submit(_write, folder, f"{info.role}-{info.rank}.safetensors", own)


def _write(folder: str, name: str, tensors: dict[str, Tensor]) -> dict[str, int]:
    with tempfile.TemporaryDirectory() as scratch:
        path = f"{folder if is_local(folder) else scratch}/{name}"
        try:
            tensor_files.write(tensors, Path(path))
        finally:
            tensors.clear()
        with open(path, "rb") as file:
            os.fsync(file.fileno())
        if not is_local(folder):
            filesystem, remote = fsspec.url_to_fs(f"{folder}/{name}")
            filesystem.put_file(path, remote)
        return {name: crc(path)}


@contextlib.contextmanager
def opened(files: list[str]) -> Iterator[dict[str, dict[str, Any]]]:
    """For each parameter and key, a function that reads the tensor. Nothing is unpickled."""
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory())
        readers: dict[str, dict[str, Any]] = {}
        for url in files:
            path = url
            if not is_local(url):
                path = fsspec.open_local(
                    f"simplecache::{url}", simplecache={"cache_storage": scratch}
                )
            file = stack.enter_context(safe_open(path, "pt"))
            for entry in file.keys():  # noqa: SIM118
                name, _, key = entry.rpartition("/")
                readers.setdefault(name, {})[key] = lambda f=file, e=entry: f.get_tensor(e)
        yield readers


def load(
    files: list[str],
    names: list[str],
    put: Callable[[str, dict[str, Tensor]], None],
    device: torch.device,
) -> None:
    with opened(files) as readers:
        if odd := sorted(set(names) ^ set(readers)):
            raise RunError(f"the checkpoint and the model differ in {', '.join(odd[:3])}")
        for name in names:
            put(name, {key: read().to(device) for key, read in readers[name].items()})
