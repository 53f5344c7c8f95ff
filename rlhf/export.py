"""`python -m rlhf.export CHECKPOINT OUT`: a checkpoint's actor, in Hugging Face format."""

import argparse
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from rlhf.checkpoints import export, shards, store
from rlhf.checkpoints.pieces import Piece, RankState
from rlhf.errors import InputError, RunError
from rlhf.launch import hub
from rlhf.models import DTYPES, Source, parts
from rlhf.models.mapping import Mapping
from rlhf.plugins import require
from rlhf.training.backends.hf import lora


@torch.no_grad()
def write(checkpoint: store.Checkpoint, out: Path, source: Source, dtype: str) -> None:
    """The base model supplies the config, the tokenizer and, under LoRA, the frozen weights."""
    source.config()
    model, identity = source.load("fp32"), checkpoint.state["identity"]
    mapping, sees = Mapping(source, model, DTYPES[dtype]), identity.get("model.train_vision", False)
    frozen = {} if sees else parts.towers(model)
    for tower in frozen.values():
        tower.requires_grad_(False)
    if identity["model.lora_rank"]:
        require("peft", "A LoRA checkpoint", "lora")
        lora.add(model, identity["model.lora_rank"], identity["model.lora_alpha"], sees)
    trained = {f"model.{name}": p for name, p in model.named_parameters() if p.requires_grad}
    pieces = [Piece(name, "weight", (0,) * p.ndim, p.data) for name, p in trained.items()]
    state = RankState({name: tuple(p.shape) for name, p in trained.items()}, pieces)
    try:
        shards.load(checkpoint.files("actor"), state, frozen=tuple(f"model.{n}." for n in frozen))
    except InputError as error:
        other = f"--model={source.path} is not the model of {checkpoint.folder}"
        raise InputError(f"{other}: {error}") from error
    merger, whole = lora.Merger(model), model.state_dict()

    def weights() -> Iterator[tuple[str, Tensor]]:
        for group in mapping.groups:
            yield from mapping.to_source(
                group, [merger.merge(n, whole) for n in group.held.values()]
            )

    export.write(out, source, mapping, weights(), identity["data.chat_template"])


def _base_model(checkpoint: store.Checkpoint) -> str:
    """A hub model is taken at the commit that the run trained from."""
    path = checkpoint.state["model"]
    commit = checkpoint.state["identity"].get(f"commit of {path}")
    return hub.Snapshot("--model", path, commit).whole() if commit else path


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.export", description=__doc__)
    parser.add_argument("checkpoint", help="a step-N folder or URL")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", help="the base model, if it is not at the run's model.path")
    parser.add_argument("--dtype", choices=list(DTYPES), default="fp32")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args(arguments)
    try:
        if given.out.exists() and (given.out.is_file() or any(given.out.iterdir())):
            raise InputError(f"{given.out} is not empty: name a new folder")
        checkpoint = store.read(given.checkpoint.rstrip("/"))
        path = given.model or _base_model(checkpoint)
        write(
            checkpoint,
            given.out.resolve(),
            Source("--model", path, given.trust_remote_code),
            given.dtype,
        )
    except (InputError, RunError, OSError, ImportError) as error:
        prefix = f"{given.checkpoint}: " if isinstance(error, RunError | ImportError) else ""
        print(f"error: {prefix}{error}", file=sys.stderr)
        return 2
    print(f"Wrote {given.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
