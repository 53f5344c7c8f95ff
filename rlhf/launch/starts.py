"""Keeps the config of each start in a run's folder, and tells how a resume's differs."""

import json
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from rlhf.checkpoints.store import Checkpoint
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.reporting.loggers import flattened
from rlhf.reporting.records import write_whole

CONFIG = "config.yaml"


def first_config(folder: Path) -> dict[str, Any] | None:
    """The config with which the folder's records begin. None if it is not there."""
    path = folder / CONFIG
    if not path.exists():
        return None
    try:
        config = yaml.safe_load(path.read_bytes())
    except yaml.YAMLError:
        config = None
    if not isinstance(config, dict) or not isinstance(config.get("run"), dict):
        raise InputError(f"{path} is empty or damaged. Restore it from starts/, or delete it")
    return config


def config_of(checkpoint: Checkpoint, folder: Path) -> dict[str, Any] | None:
    """What trained the checkpoint's last step. The first release kept that in the folder alone."""
    first = first_config(folder)
    return checkpoint.state.get("config", first)


def tell_changes(
    resumed: Checkpoint,
    folder: Path,
    config: dict[str, Any],
    digests: dict[str, str],
    say: Callable[[str], None],
) -> None:
    """Name the keys, and the files, that differ from those of the checkpoint's last step."""
    step, before = resumed.state["step"], resumed.state.get("digests", {})
    if (earlier := config_of(resumed, folder)) and (lines := changes(earlier, config)):
        say("\n  ".join([f"These keys differ from those that step {step} ran with:", *lines]))
    if edited := [name for name, digest in digests.items() if before.get(name, digest) != digest]:
        say(f"The content of {', '.join(edited)} has changed since step {step}")


def record(config: dict[str, Any], folder: Path, resumed: Checkpoint | None) -> None:
    """`config` holds no secrets. A resume leaves `config.yaml` as it is."""
    first, starts = folder / CONFIG, folder / "starts"
    count = max((int(p.stem) for p in starts.glob("*.yaml") if p.stem.isdecimal()), default=0)
    if not count and first.exists():  # The first release kept no other copy.
        count += 1
        write_whole(starts / f"{count}.yaml", first.read_text("utf-8", "replace"))
    text = yaml.safe_dump(config, sort_keys=False)
    heading = f"# Resumed after step {resumed.state['step']}.\n" if resumed else ""
    write_whole(starts / f"{count + 1}.yaml", heading + text)
    if not resumed or not first.exists():
        write_whole(first, heading + text)


def changes(before: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """A line for each key that differs. One that a release did not know has its default."""
    old, new = (dict(flattened(json.loads(json.dumps(each)))) for each in (before, now))
    defaults = dict(flattened(asdict(Config())))
    return [
        f"{key}: was {_shown(was)}, now {_shown(value)}"
        for key in old | new
        if (was := old.get(key, defaults.get(key))) != (value := new.get(key, defaults.get(key)))
    ]


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
