"""What a step generated, as metrics and as the rows of `samples/`."""

import statistics
from collections import defaultdict
from typing import Any

from rlhf.payloads import fetch
from rlhf.rollout.producer import Harvest
from rlhf.samples import by_group


def metrics(harvest: Harvest, version: int) -> dict[str, float]:
    """Rewards and lengths cover filtered groups too: without them the means would hide progress.

    `version` is that of the weights which the step began with.
    """
    groups = [group for group in (*by_group(harvest.kept), *harvest.filtered) if group]
    samples = [sample for group in groups for sample in group]
    found: dict[str, float] = {"reward/skipped": harvest.skipped} if harvest.skipped else {}
    if harvest.filtered:
        found["rollout/filtered_groups"] = len(harvest.filtered)
    if not samples:
        return found
    parts = defaultdict(list)
    for sample in samples:
        for name, score in sample.scores.items():
            parts[f"reward/{name}"].append(score)
    rewards = [sample.reward for sample in samples]
    mean = statistics.fmean(rewards)
    found = {name: statistics.fmean(scores) for name, scores in parts.items()} | found
    if any(len(group) > 1 for group in groups):
        flat = [len({sample.reward for sample in group}) == 1 for group in groups]
        found["reward/flat_groups"] = statistics.fmean(flat)
    return found | {
        "reward/mean": mean,
        "reward/std": statistics.fmean((reward - mean) ** 2 for reward in rewards) ** 0.5,
        "rollout/length_mean": statistics.fmean(s.length for s in samples),
        "rollout/truncated": statistics.fmean(s.finish_reason == "length" for s in samples),
        "rollout/staleness_max": version - min(sample.version for sample in samples),
    }


def rows(harvest: Harvest, limit: int) -> list[dict[str, Any]]:
    samples = sorted(harvest.kept, key=lambda sample: sample.id)[:limit]
    texts = [(p["prompt"], p["completion"]) for p in fetch(samples)]
    return [
        {
            "group": sample.group,
            "prompt": prompt,
            "completion": completion,
            "reward": sample.reward,
            "advantage": sample.advantage,
            "finish_reason": sample.finish_reason,
        }
        for sample, (prompt, completion) in zip(samples, texts, strict=True)
    ]
