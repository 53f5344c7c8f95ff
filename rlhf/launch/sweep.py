"""Runs a sweep's runs in turn, each in its own folder. Started again, it skips those that ended."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.launch import folder as folders
from rlhf.launch import say
from rlhf.reporting import comparison
from rlhf.runtime import connect

FINISHED = ".finished"
"""In a run's folder: a digest of the config with which it reached its end."""


def sweep(configs: dict[str, Config], start: Callable[[Config], int]) -> int:
    """`start` gives a run's exit status. A failure stops only that run; a signal, the sweep."""
    first = next(iter(configs.values()))
    if first.run.dry:
        for label, config in configs.items():
            say(f"== {label}")
            if status := start(config):
                return status
        return 0
    if len({(config.run.dir, config.cluster.address) for config in configs.values()}) > 1:
        raise InputError("run.dir and cluster.address are the whole sweep's: give one of each")
    with connect.connected(first.cluster.address):
        return _run_all(configs, start, folders.locate(first, say)[1])


def _run_all(configs: dict[str, Config], start: Callable[[Config], int], root: Path) -> int:
    names = {label: _folder_name(label) for label in configs}
    states, worst = dict.fromkeys(configs, "waiting"), 0
    say(f"Sweep of {len(configs)} runs. To resume it, run it again with run.dir={root}")
    for number, (label, config) in enumerate(configs.items(), 1):
        name, elsewhere = names[label], config.run.checkpoint_dir
        run = replace(
            config.run, dir=str(root / name), checkpoint_dir=elsewhere and f"{elsewhere}/{name}"
        )
        config, mark = replace(config, run=run), root / name / FINISHED
        digest = hashlib.sha256(json.dumps(asdict(config), default=str).encode()).hexdigest()
        done = mark.exists() and mark.read_text() == digest
        say(f"== Run {number} of {len(configs)}: {label}" + " has finished before" * done)
        comparison.write(root, names, states | {label: "running"})
        if not done:
            mark.unlink(missing_ok=True)
        if not (status := 0 if done else start(config)):
            mark.write_text(digest)
        states[label] = "stopped" if status > 128 else "failed" if status else "finished"
        page, worst = comparison.write(root, names, states), max(worst, status)
        if status > 128:
            return status
    failed = [label for label, state in states.items() if state == "failed"]
    say(f"Sweep done: {page}" + f". These failed: {'; '.join(failed)}" * bool(failed))
    return worst


def _folder_name(label: str) -> str:
    """It follows from the values, so a sweep that gains some keeps its earlier runs."""
    name = re.sub(r"[^\w.,=+-]+", "_", label, flags=re.ASCII)[:100]
    return name if name == label else f"{name}-{hashlib.sha256(label.encode()).hexdigest()[:6]}"
