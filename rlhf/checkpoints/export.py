"""Writes a model in Hugging Face format, one file's worth of weights at a time."""

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import Tensor

from rlhf.checkpoints import companions, tensor_files
from rlhf.models import Source
from rlhf.sync.buckets import group_names

FILE_ELEMENTS = 10**9


def write(
    folder: Path,
    source: Source,
    shapes: dict[str, tuple[int, ...]],
    weights: Callable[[list[str]], Iterator[tuple[str, Tensor]]],
    chat_template: str | None,
    writes: bool = True,
) -> None:
    """`weights` may be collective: every rank calls this, and one of them `writes`."""
    partial = folder.with_name(f".{folder.name}.partial")
    files, size = group_names(shapes, FILE_ELEMENTS), 0
    index: dict[str, str] = {}
    if writes:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
    for number, names in enumerate(files, 1):
        tensors = {
            name: tensor.to("cpu", copy=True).contiguous()
            for one in names
            for name, tensor in weights([one])
            if writes
        }
        if writes:
            suffix = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
            tensor_files.write(tensors, partial / f"model{suffix}.safetensors")
            index |= dict.fromkeys(names, f"model{suffix}.safetensors")
            size += sum(tensor.nbytes for tensor in tensors.values())
    if not writes:
        return
    if len(files) > 1:
        listing = {"metadata": {"total_size": size}, "weight_map": index}
        (partial / "model.safetensors.index.json").write_text(json.dumps(listing, indent=1))
    dtype = str(next(iter(tensors.values())).dtype).removeprefix("torch.")
    companions.copy(source, partial, dtype, chat_template)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
