"""One rollout replica: runs a group's episodes on its engine, scores them, and takes syncs."""

import asyncio
from dataclasses import dataclass
from typing import Any

from rlhf.config.schema import Config, RolloutConfig
from rlhf.data import Renderer
from rlhf.errors import RunError
from rlhf.models import Source
from rlhf.planning.plan import Plan
from rlhf.plugins import load_function
from rlhf.rewards import Score
from rlhf.rollout import episodes
from rlhf.rollout.engines import EngineSetup, Sampling, start_engine
from rlhf.rollout.scoring import Scorer
from rlhf.rollout.texts import Decoder
from rlhf.rollout.tools import ToolEpisode
from rlhf.runtime.host import WorkerInfo
from rlhf.samples import Batch, Payload, Prompt, Reply, Sample, SampleId, Trajectory


@dataclass(frozen=True)
class GroupRequest:
    """A request for one group."""

    group: int
    prompt: Prompt
    samples: int
    sampling: Sampling
    stream: tuple[int, ...]
    """With the sample's index and turn, this seeds its sampling, whichever replica runs it."""
    min_version: int


def choose_episode(config: RolloutConfig) -> tuple[episodes.Episode, list[dict[str, Any]] | None]:
    """The episode, and the schemas of its tools."""
    if config.tools:
        with_tools = ToolEpisode(config)
        return with_tools, with_tools.schemas
    if config.episode:
        return load_function(config.episode, "rollout.episode"), None
    return episodes.one_turn, None


def _header(group: int, index: int, played: Trajectory, score: Score, version: int) -> Sample:
    sizes = len(played.prompt_ids), len(played.ids), len(played.logprobs)
    header = Sample(group, index, *sizes, score.total, played.finish_reason, version, score.parts)
    header.extras, header.prompt_hash = score.extras, hash(tuple(played.prompt_ids))
    return header


class Replica:
    def __init__(
        self, info: WorkerInfo, config: Config, plan: Plan, source: Source, judges: list[Any]
    ) -> None:
        self.config, self.tokenizer = config, source.tokenizer()
        self._episode, tools = choose_episode(config.rollout)
        self._renderer = Renderer(self.tokenizer, config.data, tools)
        self._scorer = Scorer(config, info, judges)
        stop_tokens = source.stop_tokens(self.tokenizer)
        self._decoder = Decoder(self.tokenizer, config, stop_tokens, self._renderer.template)
        self.engine = start_engine(EngineSetup(config, plan, source, stop_tokens))
        self.version: int | None = None
        """None while the engine's weights are unproven, lost or partly written."""
        self._open = asyncio.Event()
        self._open.set()
        self._in_flight, self._paused = 0, False

    @property
    def dead(self) -> bool:
        return self.engine.dead

    async def generate(self, *requests: GroupRequest) -> tuple[Batch, dict[SampleId, Payload]]:
        """Headers and payloads. A sample whose reward was skipped is left out."""
        groups = await asyncio.gather(*map(self._group, requests))
        headers = [sample for samples, _ in groups for sample in samples]
        return headers, {key: payload for _, part in groups for key, payload in part.items()}

    async def _group(self, request: GroupRequest) -> tuple[Batch, dict[SampleId, Payload]]:
        await self._open.wait()
        version = self.version
        if version is None or version < request.min_version:
            held = "no proven weights" if version is None else f"weights of version {version}"
            raise RunError(
                f"it has {held}, but this step needs version {request.min_version}: a sync was "
                "skipped. A loop must call run.sync() after run.update()"
            )
        prompt = request.prompt
        prompt.ids = self._renderer.encode(prompt.content)
        trajectories = await asyncio.gather(
            *(self._play(request, i) for i in range(request.samples))
        )
        attempts = self._decoder.attempts(trajectories)
        scores = await self._scorer.score(prompt, attempts, trajectories, version)
        headers, payloads = [], {}
        for index, (played, score) in enumerate(zip(trajectories, scores, strict=True)):
            if score is not None:
                headers.append(_header(request.group, index, played, score, version))
                attempt = attempts[index]
                texts = {"prompt": attempt.prompt_text, "completion": attempt.completion}
                payloads[request.group, index] = played.arrays() | texts
        return headers, payloads

    async def check_alive(self) -> None:
        if self.dead:
            raise RunError("its engine is gone")

    async def _play(self, request: GroupRequest, index: int) -> Trajectory:
        async def complete(ids: list[int], limit: int, seed: int) -> Reply:
            await self._open.wait()
            self._in_flight += 1
            try:
                return await self.engine.generate(ids, limit, request.sampling, seed)
            finally:
                self._in_flight -= 1

        longest = len(request.prompt.ids) + self.config.rollout.max_new_tokens
        generate = episodes.Generate(self.tokenizer, longest, complete, (*request.stream, index))
        trajectory = await self._episode(request.prompt, generate)
        episodes.check(trajectory, request.prompt)
        return trajectory

    async def on_ranks(self, method: str, *args: Any) -> list[Any]:
        """Call a method of the `Receiver` in each of the engine's ranks."""
        results = await self.engine.on_ranks(method, list(args))
        for rank, result in enumerate(results):
            if "error" in result:
                raise RunError(f"weight sync, engine rank {rank}: {result['error']}")
        return [result["value"] for result in results]

    async def use_loaded_weights(self) -> None:
        """Generate from the weights that the engine read from disk, in a run with no trainer."""
        self.version = 0

    async def remember_disk(self) -> None:
        self._from_disk = await self.on_ranks("digests")

    async def compare_with_disk(self) -> None:
        ranks = zip(self._from_disk, await self.on_ranks("digests"), strict=True)
        if wrong := sorted({name for old, new in ranks for name in old if old[name] != new[name]}):
            raise RunError(
                f"after a sync of the untrained weights, {len(wrong)} of its tensors differ from "
                f"those that it loaded from disk, such as {', '.join(wrong[:3])}. The trainer's "
                "names or layout do not fit this engine's model"
            )

    async def begin_sync(self) -> None:
        self._open.clear()
        self.version = None
        if self._in_flight and not self._paused:
            await self.engine.pause()
            self._paused = True

    async def sync(self, version: int, first_stamp: int, updates: int) -> float:
        """Take the actor's weights. Gives the most GPU memory, in GiB, that a rank has held."""
        await self.begin_sync()
        peaks = await self.on_ranks("receive", first_stamp, updates)
        if not await self.engine.empty_cache():
            raise RunError("its prefix cache still holds what the old weights computed")
        if self._paused:
            await self.engine.resume()
        self.version, self._paused = version, False
        self._open.set()
        return max(peaks)

    async def sleep(self) -> None:
        self.version = None
        await self.engine.sleep()

    async def wake_weights(self) -> None:
        await self.engine.wake_weights()

    async def wake_cache(self) -> None:
        await self.engine.wake_cache()
