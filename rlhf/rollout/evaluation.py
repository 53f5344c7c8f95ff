"""Scores every held-out row once."""

import statistics
from collections import defaultdict, deque
from collections.abc import Callable

from rlhf.config.schema import Config
from rlhf.data import Prompts
from rlhf.rollout.engines import Sampling
from rlhf.rollout.pool import Job, Pool
from rlhf.rollout.replica import Order

IN_FLIGHT = 1024
"""Rows for each replica."""


def evaluate(
    config: Config, prompts: Prompts, pool: Pool, version: int, activity: Callable[[str], None]
) -> dict[str, float]:
    """A row passes if any of its samples has a reward of 1 or more."""
    settings = config.eval
    sampling = Sampling(settings.temperature, settings.top_p, settings.top_k)
    values: dict[str, list[float]] = defaultdict(list)
    jobs: deque[Job] = deque()
    skipped = 0
    for row in range(len(prompts)):
        while row + len(jobs) < len(prompts) and len(jobs) < IN_FLIGHT * len(pool.replicas):
            ahead = row + len(jobs)
            stream = config.run.seed, 1, 0, ahead
            order = Order(
                ahead, prompts[ahead], settings.samples_per_prompt, sampling, stream, version
            )
            jobs.append(pool.submit([order], "evaluate"))
        activity(f"evaluating {row}/{len(prompts)}")
        job = jobs.popleft()
        while pool.calls.first([job.call]).lost:
            pool.resend(job)
        rewards = [sample.reward for sample in job.call.value]
        skipped += settings.samples_per_prompt - len(rewards)
        source = job.orders[0].prompt.columns.get("data_source")
        for prefix in ["val", *[f"val/{source}"] * (source is not None)] if rewards else ():
            values[f"{prefix}/reward"].append(statistics.fmean(rewards))
            if settings.samples_per_prompt > 1:
                values[f"{prefix}/pass@{settings.samples_per_prompt}"].append(max(rewards) >= 1)
    metrics = {name: statistics.fmean(found) for name, found in values.items()}
    return metrics | ({"val/skipped": skipped} if skipped else {})
