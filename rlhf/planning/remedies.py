"""Searches for overrides under which a run fits. Whatever it suggests, it has planned."""

import copy
import json
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from rlhf.config import checks
from rlhf.config.schema import Config
from rlhf.errors import InputError
from rlhf.planning import megatron
from rlhf.planning.memory import CACHE_ARGUMENTS
from rlhf.planning.nodes import Node

Overrides = dict[str, Any]
Missing = Callable[[Config, list[Node]], float]
"""Plans a run, and gives the bytes that it lacks. Raises InputError if it has no layout."""


def describe(config: Config, nodes: list[Node], missing: Missing, start: Overrides) -> str:
    """A sentence for the user. `start` holds overrides that mend the layout, if it needs any.

    Remedies that leave the training as it is come first; LoRA and more nodes only if there is none.
    """
    if found := _search(config, nodes, missing, start):
        return f"{_words(found)} would work"
    ways = []
    lora = {"model.lora_rank": config.model.lora_rank or 16}
    if not config.model.lora_rank and (found := _search(config, nodes, missing, start | lora)):
        ways.append(f"{_words(found)} would work")
    for times in (2, 4, 8, 16) if any(node.gpus for node in nodes) else ():
        more = [replace(node, id=f"{node.id}/{n}") for n in range(times) for node in nodes]
        if len(more) <= 256 and (found := _search(config, more, missing, {})) is not None:
            ways.append(f"On {len(more)} such nodes, {_words(found) or 'this config'} would work")
            break
    return ". ".join(ways) or "No setting that was tried makes it fit these nodes"


def _search(
    config: Config, nodes: list[Node], missing: Missing, start: Overrides
) -> Overrides | None:
    """Take each change that helps, the cheapest first; then drop those that are not needed."""

    def lack(overrides: Overrides) -> float:
        changed = copy.deepcopy(config)
        for name, value in overrides.items():
            section, key, *entry = name.split(".")
            keys = getattr(changed, section)
            setattr(keys, key, getattr(keys, key) | {entry[0]: value} if entry else value)
        try:
            checks.check(changed)
            return missing(changed, nodes)
        except InputError:
            return math.inf

    chosen, least = start, lack(start)
    for change in [*_changes(config)] * 2:  # One change may open the way for an earlier one.
        if least and (found := lack(chosen | change)) < least:
            chosen, least = chosen | change, found
    if least:
        return None
    for name in reversed(list(chosen)):
        if not lack(fewer := {key: value for key, value in chosen.items() if key != name}):
            chosen = fewer
    return chosen


def _changes(config: Config) -> Iterator[Overrides]:
    derived = "rollout.memory_fraction actor.micro_batch_tokens actor.gradient_checkpointing"
    for name in [*derived.split(), "placement.sleep", "placement.overlap", "actor.shard_size"]:
        yield {name: None}
    for name in CACHE_ARGUMENTS:
        for factor in (4, 0.5, 0.25, 0.1) if (size := config.rollout.engine_args.get(name)) else ():
            yield {f"rollout.engine_args.{name}": int(factor * int(size or 0))}
    yield {"cluster.gpus": None, "actor.ranks": None, "rollout.replicas": None}
    if config.actor.backend == "deepspeed":
        yield {"actor.zero_stage": 3}
    for size in (2, 4, 8):
        yield {"rollout.tensor_parallel": size, "rollout.replicas": None}
    if config.actor.backend == "megatron":
        yield from megatron.layouts()
    for size in (2, 4, 8):
        yield {"actor.sequence_parallel": size}
    yield {"placement.name": "split"}
    yield {"reference.offload": True}
    yield {"actor.offload": True}


def _words(overrides: Overrides) -> str:
    values = {name: v if isinstance(v, str) else json.dumps(v) for name, v in overrides.items()}
    return " ".join(f"{name.removesuffix('.name')}={value}" for name, value in values.items())
