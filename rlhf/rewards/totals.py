"""Adds up the rewards of one sample. A score that is missing never counts as 0."""

from dataclasses import dataclass, field

from rlhf.rewards.results import Outcome


@dataclass(frozen=True)
class PartialScore:
    """What one reward said of one sample."""

    source: str
    """The config key and its value, for messages."""
    name: str
    """Its name in the metrics. Empty for a run's only function, whose value is not logged twice."""
    weight: float
    outcome: Outcome


@dataclass
class Score:
    total: float
    parts: dict[str, float] = field(default_factory=dict)
    """Each reward before its weight, if there are several, and their extra metrics."""
    extras: dict[str, str] = field(default_factory=dict)
    """Text that a reward logged for the sample."""


def fault(parts: list[PartialScore], origin: str) -> str | None:
    """Why the sample has no score: a reward failed, or none that has a weight gave a value."""
    for part in parts:
        if "error" in part.outcome:
            return f"{part.source} on {origin}: {part.outcome['error']}"
    counted = [part for part in parts if part.weight] or parts
    if any("value" in part.outcome for part in counted):
        return None
    sources = " and ".join(part.source for part in counted)
    return f"{sources} on {origin}: gave the reward None, and no other reward scored the sample"


def add_up(parts: list[PartialScore]) -> Score:
    score = Score(0.0)
    for part in parts:
        outcome, prefix = part.outcome, part.name and f"{part.name}/"
        if "value" in outcome:
            score.total += part.weight * outcome["value"]
            if part.name:
                score.parts[part.name] = outcome["value"]
        score.parts |= {prefix + key: value for key, value in outcome.get("metrics", {}).items()}
        score.extras |= {prefix + key: text for key, text in outcome.get("extras", {}).items()}
    return score
