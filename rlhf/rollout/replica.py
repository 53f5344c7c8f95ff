"""One rollout replica: runs a group's episodes on its engine, and scores them."""

import asyncio
from typing import Any

from rlhf.config.schema import Config, RolloutConfig
from rlhf.data import Renderer
from rlhf.errors import RunError
from rlhf.models import Source
from rlhf.planning.plan import Plan
from rlhf.plugins import load_function
from rlhf.rewards import Score
from rlhf.rollout import episodes
from rlhf.rollout.engines import Engine, EngineSetup, start_engine
from rlhf.rollout.scoring import Scorer
from rlhf.rollout.texts import Decoder
from rlhf.rollout.tools import ToolEpisode
from rlhf.runtime.host import WorkerInfo, stores_part
from rlhf.samples import Batch, GroupRequest, Part, Reply, Sample, Trajectory
from rlhf.sync.synced import SyncedReplica


def choose_episode(config: RolloutConfig) -> tuple[episodes.Episode, list[dict[str, Any]] | None]:
    """The episode, and the schemas of its tools."""
    if config.tools:
        with_tools = ToolEpisode(config)
        return with_tools, with_tools.schemas
    if config.episode:
        return load_function(config.episode, "rollout.episode"), None
    return episodes.one_turn, None


def _header(
    request: GroupRequest, index: int, played: list[Trajectory], score: Score, version: int
) -> Sample:
    sizes = tuple(trajectory.size() for trajectory in played)
    return Sample(
        request.group,
        index,
        prompt_length=sum(size.prompt_length for size in sizes),
        length=sum(size.length for size in sizes),
        live=sum(size.live for size in sizes),
        reward=score.total,
        finish_reason=played[-1].finish_reason,
        version=version,
        scores=score.parts,
        extras=score.extras,
        sizes=sizes,
        spent=max(size.prompt_length + size.length for size in sizes) - len(request.prompt.ids),
    )


class Replica(SyncedReplica):
    engine: Engine

    def __init__(
        self, info: WorkerInfo, config: Config, plan: Plan, source: Source, judges: list[Any]
    ) -> None:
        self.config, self.tokenizer = config, source.tokenizer()
        self._episode, tools = choose_episode(config.rollout)
        self._renderer = Renderer(self.tokenizer, config.data, tools)
        self._scorer = Scorer(config, info, judges)
        stop_tokens = source.stop_tokens(self.tokenizer)
        self._decoder = Decoder(self.tokenizer, config, stop_tokens, self._renderer.template)
        super().__init__(start_engine(EngineSetup(config, plan, source, stop_tokens)))

    @stores_part
    async def generate(self, *requests: GroupRequest) -> tuple[Batch, Part]:
        """Play and score whole groups. A sample whose reward was skipped is left out."""
        groups = await asyncio.gather(*map(self._group, requests))
        headers = [sample for samples, _ in groups for sample in samples]
        return headers, {key: payload for _, part in groups for key, payload in part.items()}

    async def _group(self, request: GroupRequest) -> tuple[Batch, Part]:
        version, prompt = await self._version_for(request), request.prompt
        prompt.ids = self._renderer.encode(prompt.content)
        played = await asyncio.gather(*(self._play(request, i) for i in range(request.samples)))
        texts = iter(self._decoder.attempts([one for own in played for one in own]))
        attempts = [[next(texts) for _ in own] for own in played]
        scores = await self._scorer.score(prompt, [own[-1] for own in attempts], played, version)
        headers, part = [], Part()
        for index, score in enumerate(scores):
            if score is not None:
                headers.append(_header(request, index, played[index], score, version))
                for number, attempt in enumerate(attempts[index]):
                    payload = played[index][number].payload(attempt.prompt_text, attempt.completion)
                    part[request.group, index, number] = payload
        return headers, part

    async def _version_for(self, request: GroupRequest) -> int:
        await self._open.wait()
        version = self.version
        if version is None or version < request.min_version:
            held = "no proven weights" if version is None else f"weights of version {version}"
            raise RunError(
                f"it has {held}, but this step needs version {request.min_version}: a sync was "
                "skipped. A loop must call run.sync() after run.update()"
            )
        return version

    async def _play(self, request: GroupRequest, index: int) -> list[Trajectory]:
        async def complete(ids: list[int], limit: int, seed: int) -> Reply:
            await self._open.wait()
            self._in_flight += 1
            try:
                return await self.engine.generate(ids, limit, request.sampling, seed)
            finally:
                self._in_flight -= 1

        longest = len(request.prompt.ids) + self.config.rollout.max_new_tokens
        generate = episodes.Generate(self.tokenizer, longest, complete, (*request.stream, index))
        return episodes.checked(await self._episode(request.prompt, generate), request.prompt)
