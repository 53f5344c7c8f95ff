"""Reads what a reward function returned. Anything but a finite number is a failure."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, TypedDict

_SCORE_KEYS = ("rewards", "score", "reward")


class Outcome(TypedDict, total=False):
    """One reward's verdict on one sample. Empty if the reward does not apply to it."""

    value: float
    metrics: dict[str, float]
    error: str
    misuse: bool
    """The error lies in the set-up, not in this completion."""


def failures(count: int, error: str, misuse: bool = False) -> list[Outcome]:
    return [Outcome(error=error, misuse=misuse)] * count


def timed_out(count: int, timeout_s: float) -> list[Outcome]:
    return failures(count, f"took longer than reward.timeout_s={timeout_s:g}")


def read(result: Any, count: int, may_abstain: bool) -> list[Outcome]:
    """Return an outcome for each of the `count` samples of a call."""
    values, extras = _split(result)
    if not isinstance(values, list):
        values = [values]
    if len(values) != count:
        return failures(count, f"returned {result!r:.100} for {count} completions", misuse=True)
    outcomes = []
    for index, item in enumerate(values):
        value, own = _split(item)
        while isinstance(value, list) and len(value) == 1:
            value = value[0]
        if value is None and may_abstain:
            outcomes.append(Outcome())
        elif _is_finite(value):
            outcomes.append(
                Outcome(value=float(value), metrics=_metrics(extras | own, index, count))
            )
        else:
            misuse = value is not None and not isinstance(value, float)
            expected = "a finite number, or a dict with one under `score`"
            outcomes += failures(1, f"returned {value!r:.100}; expected {expected}", misuse)
    return outcomes


def _split(result: Any) -> tuple[Any, dict[str, Any]]:
    """Separate the score from the extra metrics."""
    if isinstance(result, Mapping):
        for key in _SCORE_KEYS:
            if key in result:
                extras = {name: value for name, value in result.items() if name != key}
                logs = extras.pop("extra_logs", None)
                return _plain(result[key]), extras | dict(logs or {})
    return _plain(result), {}


def _metrics(extras: dict[str, Any], index: int, count: int) -> dict[str, float]:
    """Only numbers can be logged; verl's functions also return text, such as `pred`."""
    metrics = {}
    for name, value in extras.items():
        value = _plain(value)
        if isinstance(value, list) and len(value) == count:
            value = _plain(value[index])
        if _is_finite(value):
            metrics[str(name)] = float(value)
    return metrics


def _plain(value: Any) -> Any:
    """Tensors, arrays and tuples as Python numbers and lists."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return list(value) if isinstance(value, tuple) else value


def _is_finite(value: Any) -> bool:
    return isinstance(value, numbers.Real | Decimal) and math.isfinite(value)
