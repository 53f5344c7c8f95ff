"""`python -m rlhf.export CHECKPOINT OUT`: a checkpoint's actor, in Hugging Face format."""

import argparse
import re
import shutil
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from rlhf.checkpoints import companions, export, shards, store
from rlhf.checkpoints.pieces import Piece, RankState
from rlhf.errors import InputError, RunError
from rlhf.launch import adapters, hub
from rlhf.launch.identity import sampled
from rlhf.models import DTYPES, Source, parts
from rlhf.models.mapping import Mapping
from rlhf.plugins import require
from rlhf.training.backends.hf import lora


@torch.no_grad()
def write(checkpoint: store.Checkpoint, out: Path, base: Source, dtype: str, alone: bool) -> None:
    """`base` supplies the config, the tokenizer and, under LoRA, the frozen weights.

    On the hub, it is taken at the commit that the run trained from. `alone` is `--adapter`.
    """
    identity = checkpoint.state["identity"]
    if alone and not identity["model.lora_rank"]:
        raise InputError(f"--adapter: {checkpoint.folder} was trained without model.lora_rank")
    source = base = replace(base, scores=identity["algorithm.name"] == "reward_model")
    commit, earlier = identity.get(f"commit of {base.path}"), adapters.Adapter.at(base, identity)
    if fetched := hub.Snapshot(base.key, base.path, commit) if commit else earlier:
        source = replace(base, path=fetched.whole())
    source.config()
    model, template = source.load("fp32"), identity["data.chat_template"]
    mapping, sees = Mapping(source, model, DTYPES[dtype]), identity.get("model.train_vision", False)
    frozen = {} if sees else parts.towers(model)
    if frozen or identity["model.lora_rank"]:
        _check_base(identity["model.path"], base.path, *([earlier.base.path] if earlier else []))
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
        other = f"--model={base.path} is not the model of {checkpoint.folder}"
        raise InputError(f"{other}: {error}") from error
    if not alone:
        merger, whole = lora.Merger(model), model.state_dict()
        weights = mapping.all_to_source(lambda name: merger.merge(name, whole))
        return export.write(out, source, mapping, weights, template)
    with tempfile.TemporaryDirectory() as scratch:  # A refusal leaves nothing half made.
        adapters.save(model, lora.ADAPTER, folder := Path(scratch), base, commit, dtype)
        if earlier:
            replace(earlier, dtype=dtype).stack_under(folder)
        companions.copy(source, folder, dtype, template)
        (folder / "config.json").unlink()  # With it, the folder would pass for a whole model.
        out.mkdir(parents=True, exist_ok=True)
        for path in folder.iterdir():
            shutil.move(path, out)


def _check_base(recorded: str, *paths: str) -> None:
    """A folder may have been written again since the run, as by a further step of its stage."""
    found = {sampled(path) for path in paths if Path(path).is_dir()}
    if found and not found.issuperset(re.findall(r"weights \w+", recorded)):
        raise InputError(
            f"{paths[0]} holds other weights than the run began with, and the checkpoint needs "
            "those. Name their folder with --model"
        )


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser("python -m rlhf.export", description=__doc__)
    parser.add_argument("checkpoint", help="a step-N folder or URL")
    parser.add_argument("out", type=Path, help="a new folder")
    parser.add_argument("--model", help="the base model, if it is not at the run's model.path")
    parser.add_argument("--dtype", choices=list(DTYPES), default="fp32")
    parser.add_argument("--adapter", action="store_true", help="only the LoRA adapter, for peft")
    parser.add_argument("--trust-remote-code", action="store_true")
    given = parser.parse_args(arguments)
    try:
        if given.out.exists() and (given.out.is_file() or any(given.out.iterdir())):
            raise InputError(f"{given.out} is not empty: name a new folder")
        checkpoint = store.read(given.checkpoint.rstrip("/"))
        base = Source("--model", given.model or checkpoint.state["model"], given.trust_remote_code)
        write(checkpoint, given.out.resolve(), base, given.dtype, given.adapter)
    except (InputError, RunError, OSError, ImportError) as error:
        prefix = f"{given.checkpoint}: " if isinstance(error, RunError | ImportError) else ""
        print(f"error: {prefix}{error}", file=sys.stderr)
        return 2
    print(f"Wrote {given.out}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
