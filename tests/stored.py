"""Reads a checkpoint as docs/checkpoints.md describes it, with the safetensors library alone."""

import json
from pathlib import Path

import torch
from safetensors import safe_open


def state(folder, role="actor"):
    """Whole tensors by key, then by parameter. What no file holds is NaN."""
    found = {}
    for path in Path(folder).glob(f"{role}-*.safetensors"):
        with safe_open(path, "pt") as file:
            shapes = json.loads((file.metadata() or {}).get("shapes", "{}"))
            for entry in set(file.keys()) - {"crc32"}:
                name, _, place = entry.partition("@")
                (name, key), piece = name.rsplit("/", 1), file.get_tensor(entry)
                whole = found.setdefault(key, {}).setdefault(
                    name, torch.full(shapes.get(name, piece.shape), torch.nan)
                )
                offset = zip(json.loads(f"[{place}]"), piece.shape, strict=False)
                whole[tuple(slice(start, start + size) for start, size in offset)] = piece
    return found
