"""Reads `data.sources`. Each source is the run's config, with some keys of its own."""

import math
import re
from dataclasses import replace
from typing import Any

from rlhf.config.schema import Config
from rlhf.errors import InputError

_PLAY = ("episode", "environment", "agent")
_OF_ROWS = ("val", "prompt_key", "answer_key", "image_key", "system_prompt", "prompt_template")
_KEYS = ("name", "path", "weight", "reward", "reward_weights", "tools", *_PLAY, *_OF_ROWS)


def by_source(config: Config) -> dict[str, Config]:
    """A run with no mixture has one source, whose name is empty."""
    if not config.data.sources:
        return {"": config}
    if config.data.train is not None:
        raise InputError("data.sources takes the place of data.train. Set only one of them")
    found = dict(_own(config, source) for source in config.data.sources)
    if len(found) < len(config.data.sources):
        raise InputError("data.sources: two have the same name. Rename one")
    if config.data.val is not None and all("val" in source for source in config.data.sources):
        raise InputError("data.val is not read, since each of data.sources has a val. Remove it")
    return found


def weights(config: Config) -> list[float]:
    return [source.get("weight", 1) for source in config.data.sources]


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _own(config: Config, source: Any) -> tuple[str, Config]:
    if not isinstance(source, dict) or not source.get("name") or not source.get("path"):
        raise InputError(f"data.sources: {source} needs a name and a path")
    name, weight = str(source["name"]), source.get("weight", 1)
    if not re.fullmatch(r"[\w.-]+", name):
        raise InputError(f"data.sources: {name!r} names metrics, so use letters, digits and _.-")
    if unknown := [key for key in source if key not in _KEYS]:
        raise InputError(f"data.sources: {name} has {unknown[0]}. It can have {', '.join(_KEYS)}")
    if type(weight) not in (int, float) or not 0 < weight < math.inf:
        raise InputError(f"data.sources: the weight of {name} must be a number above 0")
    play = {key: source[key] for key in ("tools", *_PLAY) if key in source}
    if any(map(play.get, _PLAY)):  # It is played in its own way alone.
        play = dict.fromkeys((*_PLAY, "tools")) | play
    if "tools" in play:
        play["tools"] = _listed(play["tools"] or [])
    texts = [source.get(key) for key in (*_PLAY, *_OF_ROWS[1:])] + list(play.get("tools", ()))
    if odd := [text for text in texts if not isinstance(text, str | None)]:
        raise InputError(f"data.sources: {name} has {odd[0]!r} where a text belongs")
    reward: dict[str, Any] = {"function": source["reward"]} if "reward" in source else {}
    reward |= {"weights": None} if reward or "reward_weights" in source else {}
    if (given := source.get("reward_weights")) is not None:
        reward["weights"] = _listed(given)
        if not all(type(number) in (int, float) for number in reward["weights"]):
            raise InputError(f"data.sources: the reward_weights of {name} must be numbers")
    rows = {key: source[key] for key in _OF_ROWS if key in source}
    rows |= {"holdout": None} if source.get("val") else {}
    return name, replace(
        config,
        data=replace(config.data, train=source["path"], sources=[], **rows),
        reward=replace(config.reward, **reward),
        rollout=replace(config.rollout, **play),
    )
