"""What a step or an evaluation generated, as metrics and as the rows of `samples/`."""

import statistics
from collections import defaultdict
from dataclasses import replace
from typing import Any

from rlhf.payloads import fetch
from rlhf.rollout.producer import StepSamples
from rlhf.samples import Batch, Prompt, by_group, sequences_of


def metrics(generated: StepSamples, version: int) -> dict[str, float]:
    """Rewards and lengths cover filtered groups too: without them the means would hide progress.

    `version` is that of the weights which the step began with.
    """
    groups = [*by_group(generated.kept), *generated.filtered]
    found = describe(groups, generated.skipped)
    if generated.filtered:
        found["rollout/filtered_groups"] = len(generated.filtered)
    if versions := [sample.version for group in groups for sample in group]:
        found["rollout/staleness_max"] = version - min(versions)
    return found


def describe(groups: list[Batch], skipped: int) -> dict[str, float]:
    """The metrics that training and evaluation share, under training's names."""
    groups = [group for group in groups if group]
    samples = [sample for group in groups for sample in group]
    found: dict[str, float] = {"reward/skipped": skipped} if skipped else {}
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
    }


def rows(samples: Batch, prompts: dict[int, Prompt], trained: bool = True) -> list[dict[str, Any]]:
    """`prompts` has each group's."""
    sequences = sequences_of([replace(sample, parts=sample.parts[:1]) for sample in samples])
    texts = iter({"prompt": p["prompt"], "completion": p["completion"]} for p in fetch(sequences))
    contexts = [[next(texts) for _ in sample.sizes] for sample in samples]
    return [
        {
            "group": sample.group,
            **_provenance(prompts[sample.group]),
            **last,
            **({"earlier": earlier} if earlier else {}),
            "answer": prompts[sample.group].answer,
            "reward": sample.reward,
            "scores": sample.scores,
            "advantage": sample.advantage if trained else None,
            "finish_reason": sample.finish_reason,
            **({"extras": sample.extras} if sample.extras else {}),
        }
        for sample, (*earlier, last) in zip(samples, contexts, strict=True)
    ]


def _provenance(prompt: Prompt) -> dict[str, Any]:
    """An origin reads `FILE line N` or `FILE row N`."""
    file, _, number = prompt.origin.rsplit(" ", 2)
    source = prompt.columns.get("data_source")
    return {"file": file, "row": int(number), "source": file if source is None else source}
