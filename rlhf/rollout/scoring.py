"""Adds up a sample's rewards: from functions, from the reward model and from the episode."""

import asyncio
import itertools
import os
from typing import Any

import ray

from rlhf.cluster.host import Seat
from rlhf.config.inputs import RewardConfig
from rlhf.errors import PeerDied
from rlhf.rewards import Attempt, RewardPool, Score
from rlhf.samples import Prompt, Trajectory


class Scorer:
    def __init__(self, config: RewardConfig, seat: Seat, judges: list[Any]) -> None:
        """`judges` are the reward model's Ray actors, which take groups in rotation."""
        self._config = config
        self._judges = itertools.islice(itertools.cycle(enumerate(judges)), seat.rank, None)
        processes = min(max(len(os.sched_getaffinity(0)) // seat.sharers // 2, 1), 8)
        self._pool = None if config.function is None else RewardPool(config, processes)

    async def score(
        self, prompt: Prompt, text: str, completions: list[str], trajectories: list[Trajectory]
    ) -> list[Score | None]:
        attempts = [Attempt(text, c, t.ids) for c, t in zip(completions, trajectories, strict=True)]
        scores, judged = await asyncio.gather(
            self._by_functions(prompt, attempts), self._by_model(prompt, completions)
        )
        return [
            score and self._add(score, verdict, trajectory.reward)
            for score, verdict, trajectory in zip(scores, judged, trajectories, strict=True)
        ]

    def _add(self, score: Score, model: float | None, episode: float | None) -> Score:
        total = score.total + self._config.model_weight * (model or 0) + (episode or 0)
        others = {"model": model, "episode": episode}
        return Score(total, score.parts | {k: v for k, v in others.items() if v is not None})

    async def _by_functions(self, prompt: Prompt, attempts: list[Attempt]) -> list[Score | None]:
        if self._pool is None:
            return [Score(0.0, {}) for _ in attempts]
        return await self._pool.score(prompt, attempts)

    async def _by_model(self, prompt: Prompt, completions: list[str]) -> list[float | None]:
        rank, judge = next(self._judges, (0, None))
        if judge is None:
            return [None] * len(completions)
        try:
            return await judge.call.remote("score", prompt.origin, prompt.content, completions)
        except ray.exceptions.RayActorError:
            raise PeerDied(f"reward rank {rank}") from None
