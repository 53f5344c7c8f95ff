"""Scores groups of completions. A reward that fails never turns into a number."""

from __future__ import annotations

import asyncio
import logging
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from rlhf.config.inputs import RewardConfig
from rlhf.errors import InputError, RunError
from rlhf.rewards.process import Process
from rlhf.rewards.results import Outcome, failures, timed_out
from rlhf.rewards.signatures import Call
from rlhf.rewards.specs import terms

if TYPE_CHECKING:  # Reward processes import this package, and need no NumPy.
    from rlhf.samples import Prompt

_log = logging.getLogger(__name__)
_WARNINGS = 10
_SHARED_GRACE_S = 1.0
_ABSTAINED = Outcome(error="returned None, and no other reward scored the sample", misuse=False)


@dataclass
class Attempt:
    prompt_text: str
    """The rendered prompt, decoded."""
    completion: str
    completion_ids: list[int]


@dataclass
class Score:
    total: float
    parts: dict[str, float] = field(default_factory=dict)
    """Each reward before its weight, if there are several, and their extra metrics."""


class RewardPool:
    """Build it on any thread, and use it from one event loop.

    A plain function has a process to itself while it runs, so that it can be killed alone. Async
    functions and URLs share one more process, where their calls overlap.
    """

    def __init__(self, config: RewardConfig, processes: int) -> None:
        self._config = config
        self._terms = terms(config)
        self._processes: set[Process] = set()
        self._closed = False
        self._idle: asyncio.Queue[Process] = asyncio.Queue()
        for _ in range(max(processes, 1) if self._terms else 0):
            self._idle.put_nowait(self._start())
        self._shared: Process | None = None
        self._in_flight = asyncio.Semaphore(config.concurrency)
        self._styles: list[dict[str, bool]] = []
        self._skipped = 0

    async def score(self, prompt: Prompt, attempts: list[Attempt]) -> list[Score | None]:
        """One entry for each attempt: None if it failed and `reward.on_error=skip`."""
        if not self._terms:
            return [Score(0.0) for _ in attempts]
        try:
            # A cancelled caller must not leave a process busy with calls that nobody times.
            table = await asyncio.shield(self._outcomes(prompt, attempts))
        except InputError as error:
            raise RunError(str(error)) from error
        scores: list[Score | None] = []
        for attempt, outcomes in zip(attempts, table, strict=True):
            fault = self._fault(prompt, outcomes)
            scores.append(None if fault else self._combine(outcomes))
            if fault and self._config.on_error == "stop":
                raise RunError(
                    f"{fault[0]}\nThe completion was {attempt.completion!r:.300}\n"
                    "Set reward.on_error=skip to leave such samples out"
                )
            if fault:
                self._skipped += 1
                if self._skipped <= _WARNINGS:
                    _log.warning("Skipped a sample: %s", fault[0])
        return scores

    def close(self) -> None:
        self._closed = True
        for process in list(self._processes):
            process.kill()

    def _start(self, shared: bool = False) -> Process:
        if self._closed:
            raise asyncio.CancelledError("the reward pool is closed")
        process = Process(self._config, shared)
        self._processes = {process, *(other for other in self._processes if other.alive)}
        return process

    async def _outcomes(self, prompt: Prompt, attempts: list[Attempt]) -> list[list[Outcome]]:
        """For each attempt, the outcome of each reward."""
        if not self._styles:
            self._styles = await next(iter(self._processes)).ready()
        rewards = (self._apply(index, prompt, attempts) for index in range(len(self._terms)))
        return [list(row) for row in zip(*await asyncio.gather(*rewards), strict=True)]

    async def _apply(self, reward: int, prompt: Prompt, attempts: list[Attempt]) -> list[Outcome]:
        style = self._styles[reward]
        calls = [
            Call(
                reward,
                prompt.content,
                prompt.answer,
                prompt.columns,
                [attempt.prompt_text for attempt in part],
                [attempt.completion for attempt in part],
                [attempt.completion_ids for attempt in part],
            )
            for part in ([attempts] if style["grouped"] else [[one] for one in attempts])
            if part
        ]
        if not style["async"]:
            return await self._call_alone(calls)
        replies = await asyncio.gather(*map(self._call_shared, calls))
        return [outcome for reply in replies for outcome in reply]

    async def _call_alone(self, calls: list[Call]) -> list[Outcome]:
        """Send all calls at once. Each one's time starts when the one before it is answered."""
        outcomes: list[Outcome] = []
        replies: dict[int, asyncio.Future[list[Outcome] | None]] = {}
        process = await self._idle.get()
        try:
            for index, call in enumerate(calls):
                count = len(call.completions)
                if self._config.on_error == "stop" and outcomes and "error" in outcomes[-1]:
                    process.kill()
                    outcomes += [outcomes[-1]] * count
                    continue
                if not replies:
                    process = process if process.alive else self._start()
                    await process.ready()
                    replies = {i: process.submit(calls[i]) for i in range(index, len(calls))}
                reply = replies.pop(index)
                if not await _arrives(reply, self._config.timeout_s):
                    process.kill()
                    outcomes += timed_out(count, self._config.timeout_s)
                    replies = {}
                elif (result := reply.result()) is None:
                    outcomes += failures(count, f"ended its process ({process.ending})")
                    replies = {}
                else:
                    outcomes += result
        finally:
            self._idle.put_nowait(process)
        return outcomes

    async def _call_shared(self, call: Call) -> list[Outcome]:
        async with self._in_flight:
            if self._shared is None or not self._shared.alive:
                self._shared = self._start(shared=True)
            process = self._shared
            await process.ready()
            reply = process.submit(call)
            limit = self._config.timeout_s + _SHARED_GRACE_S
            if await _arrives(reply, limit) and (result := reply.result()) is not None:
                return result
            process.kill()
        # Some call blocked or ended the shared process. Calling again alone tells whose it was.
        return await self._call_alone([call])

    def _fault(self, prompt: Prompt, outcomes: list[Outcome]) -> tuple[str, bool] | None:
        """The first failure's message, and whether it lies in the set-up."""
        for term, outcome in zip(self._terms, outcomes, strict=True):
            outcome = outcome if any(outcomes) else _ABSTAINED
            if "error" in outcome:
                message = f"reward.function={term.spec} on {prompt.origin}: {outcome['error']}"
                return message, outcome["misuse"]
        return None

    def _combine(self, outcomes: list[Outcome]) -> Score:
        score = Score(0.0)
        for term, outcome in zip(self._terms, outcomes, strict=True):
            if not outcome:
                continue
            score.total += term.weight * outcome["value"]
            if len(self._terms) == 1:
                score.parts = outcome["metrics"]
            else:
                score.parts[term.name] = outcome["value"]
                score.parts |= {f"{term.name}/{k}": v for k, v in outcome["metrics"].items()}
        return score


async def _arrives(reply: asyncio.Future[list[Outcome] | None], timeout_s: float) -> bool:
    # The second wait reads what came in time while other work held up this event loop.
    for limit in (timeout_s, 0.05):
        if not reply.done():
            await asyncio.wait([reply], timeout=limit)
    return reply.done()


def check(config: RewardConfig, prompt: Prompt, prompt_text: str) -> None:
    """Try each reward once, with the row's answer as the completion.

    Under `reward.on_error=skip`, a failure that another completion might not meet only warns.
    """
    if not terms(config):
        return
    completion = "The answer is 1." if prompt.answer is None else str(prompt.answer)
    pool = RewardPool(config, 1)
    try:
        [outcomes] = asyncio.run(pool._outcomes(prompt, [Attempt(prompt_text, completion, [0])]))
    finally:
        pool.close()
    misused = [outcome if outcome.get("misuse") else Outcome(value=0.0) for outcome in outcomes]
    if fault := pool._fault(prompt, misused) or pool._fault(prompt, outcomes):
        message = f"{fault[0]}\nThis was a trial with the completion {completion!r:.100}"
        if fault[1] or config.on_error == "stop":
            raise InputError(message)
        _log.warning("%s", message)
