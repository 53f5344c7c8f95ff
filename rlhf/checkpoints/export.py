"""Writes a model in Hugging Face format, one file's worth of weights at a time."""

import itertools
import json
import shutil
from collections.abc import Iterator
from pathlib import Path

from torch import Tensor

from rlhf.checkpoints import companions, tensor_files
from rlhf.models import Source
from rlhf.models.mapping import Mapping
from rlhf.sync.buckets import group_names

FILE_BYTES = 4 * 10**9


def write(
    folder: Path,
    source: Source,
    mapping: Mapping,
    weights: Iterator[tuple[str, Tensor]],
    chat_template: str | None,
    writes: bool = True,
) -> None:
    """`weights` are `mapping.tensors`. The source's other tensors are copied as they are.

    `weights` may be collective: every rank calls this, and one of them `writes`.
    """
    if not writes:
        for _ in weights:
            pass
        return
    partial = folder.with_name(f".{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    sizes = {name: spec.size for name, spec in (mapping.tensors | mapping.unheld).items()}
    files, index = group_names(sizes, FILE_BYTES), dict[str, str]()
    weights = itertools.chain(weights, mapping.read(list(mapping.unheld)))
    for number, names in enumerate(files, 1):
        own = itertools.islice(weights, len(names))
        tensors = {name: tensor.to("cpu", copy=True).contiguous() for name, tensor in own}
        suffix = f"-{number:05}-of-{len(files):05}" if len(files) > 1 else ""
        tensor_files.write({n: tensors[n] for n in names}, partial / f"model{suffix}.safetensors")
        index |= dict.fromkeys(names, f"model{suffix}.safetensors")
    next(weights, None)  # Lets go of what was gathered last.
    if len(files) > 1:
        listing = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": index}
        (partial / "model.safetensors.index.json").write_text(json.dumps(listing, indent=1))
    dtype = str(mapping.dtype).removeprefix("torch.")
    companions.copy(source, partial, dtype, chat_template)
    shutil.rmtree(folder, ignore_errors=True)
    partial.rename(folder)
