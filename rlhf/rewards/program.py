"""The program of a reward process."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from rlhf import gym
from rlhf.config.inputs import RewardConfig
from rlhf.errors import InputError
from rlhf.plugins import load_function
from rlhf.processes.worker import Failure, Worker
from rlhf.rewards import answers, results
from rlhf.rewards.reasoning import without_reasoning
from rlhf.rewards.results import Outcome
from rlhf.rewards.signatures import Reward, RewardCall
from rlhf.rewards.specs import is_url, terms


class Rewards:
    def __init__(self, config: RewardConfig, args: dict[str, Any]) -> None:
        self._config = config
        self._rewards = [self._load(term.spec, args) for term in terms(config)]
        self._threads: ThreadPoolExecutor | None = None

    def styles(self) -> list[dict[str, bool]]:
        """How each reward must be called."""
        return [
            {"grouped": reward.grouped, "async": reward.is_async, "queries": reward.reads_queries}
            for reward in self._rewards
        ]

    def score(self, call: RewardCall) -> list[Outcome]:
        return self._read(call, Worker.current.finish(self._rewards[call.reward](call)))

    async def score_among_others(self, call: RewardCall) -> list[Outcome]:
        """The limit is kept here, since an interrupt would hit the other calls too."""
        if self._threads is None:
            self._threads = ThreadPoolExecutor(self._config.concurrency)
            asyncio.get_running_loop().set_default_executor(self._threads)
        deadline = asyncio.timeout(self._config.timeout_s)
        try:
            async with deadline:
                return self._read(call, await self._rewards[call.reward](call))
        except TimeoutError:
            if not deadline.expired():
                raise
        raise Failure("timeout", f"took longer than reward.timeout_s={self._config.timeout_s:g}")

    def _load(self, spec: str, args: dict[str, Any]) -> Reward:
        # Imported only when named: SymPy alone takes longer than the rest of the start.
        if is_url(spec):
            from rlhf.rewards.server import Server

            server = Server(spec, self._config.timeout_s, self._config.concurrency)
            return Reward(server.score, grouped=True)
        if spec == "math":
            from rlhf.rewards.maths import math

            return Reward(math)
        if spec == gym.NAME:
            return Reward(_by_gym)
        if ":" not in spec and spec not in ("exact", "gsm8k"):
            raise InputError(
                f"reward.function={spec}: expected exact, gsm8k, math, {gym.NAME}, file.py:name, "
                "module:name or a URL"
            )
        built_in = {"exact": answers.exact, "gsm8k": answers.gsm8k}
        return Reward(load_function(spec, "reward.function", built_in), args=args)

    def _read(self, call: RewardCall, result: Any) -> list[Outcome]:
        may_abstain = self._rewards[call.reward].may_abstain
        return call.log.add_to(results.read(result, len(call.completions), may_abstain))


def _by_gym(
    turns: list[dict[str, Any]], prompt_text: str, completion: str, **columns: Any
) -> float:
    reply = next(turn["content"] for turn in reversed(turns) if turn["role"] == "assistant")
    reply = without_reasoning(reply, prompt_text if reply == completion else "")
    return gym.score(reply, columns.get(gym.NAME))
