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
from rlhf.models import DTYPES, Source
from rlhf.plugins import require
from rlhf.training.backends.hf import lora


@torch.no_grad()
def write(checkpoint: store.Checkpoint, out: Path, source: Source, dtype: str) -> None:
    """The base model supplies the config, the tokenizer and, under LoRA, the frozen weights."""
    source.config()
    model, identity = source.load("fp32"), checkpoint.state["identity"]
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    if identity["model.lora_rank"]:
        require("peft", "A LoRA checkpoint", "lora")
        lora.add(model, identity["model.lora_rank"], identity["model.lora_alpha"])
    trained = {f"model.{name}": p for name, p in model.named_parameters() if p.requires_grad}
    pieces = [Piece(name, "weight", (0,) * p.ndim, p.data) for name, p in trained.items()]
    state = RankState({name: tuple(p.shape) for name, p in trained.items()}, pieces)
    try:
        shards.load(checkpoint.files("actor"), state)
    except InputError as error:
        other = f"--model={source.path} is not the model of {checkpoint.folder}"
        raise InputError(f"{other}: {error}") from error
    merger, parameters = lora.Merger(model), dict(model.named_parameters())

    def weights(names: list[str]) -> Iterator[tuple[str, Tensor]]:
        for name in names:
            parts = [parameters[part].data for part in merger.sources(name)]
            yield name, merger.merge(name, parts).to(DTYPES[dtype])

    export.write(out, source, shapes, weights, identity["data.chat_template"])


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
