"""Scores groups of completions. A reward that fails never turns into a number."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rlhf.config.inputs import RewardConfig
from rlhf.errors import InputError, RunError
from rlhf.rewards.process import Process
from rlhf.rewards.results import Outcome, failures, timed_out
from rlhf.rewards.signatures import RewardCall, TrainerState
from rlhf.rewards.specs import terms
from rlhf.rewards.totals import Score, Term, add_up, fault

if TYPE_CHECKING:  # Reward processes import this package, and need no NumPy.
    from rlhf.samples import Prompt

_log = logging.getLogger(__name__)
_WARNINGS = 10
_SHARED_GRACE_S = 1.0
_FIRST_STEP = TrainerState(global_step=0, max_steps=1)


@dataclass
class Attempt:
    """One sample, as rewards read it."""

    prompt_text: str
    """The rendered prompt, decoded."""
    completion: str
    completion_ids: list[int]
    decode_query: Callable[[], str] | None = None
    """Decodes prompt and reply as one, with every special token. Few rewards need that."""

    def query(self) -> str:
        return self.decode_query() if self.decode_query else self.prompt_text + self.completion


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

    async def score(
        self,
        prompt: Prompt,
        attempts: list[Attempt],
        state: TrainerState = _FIRST_STEP,
        others: Sequence[Awaitable[list[Term]]] = (),
    ) -> list[Score | None]:
        """One entry for each attempt: None if it has no score and `reward.on_error=skip`.

        `others` are the rewards that are no functions. Each gives a part for every attempt.
        """
        try:
            # A cancelled caller must not leave a process busy with calls that nobody times.
            table = await asyncio.shield(self._parts(prompt, attempts, state, others))
        except InputError as error:
            raise RunError(str(error)) from error
        scores: list[Score | None] = []
        for attempt, parts in zip(attempts, table, strict=True):
            message = fault(parts, prompt.origin)
            scores.append(None if message else add_up(parts))
            if message and self._config.on_error == "stop":
                raise RunError(
                    f"{message}\nThe completion was {attempt.completion!r:.300}\n"
                    "Set reward.on_error=skip to leave such samples out"
                )
            if message:
                self._skipped += 1
                if self._skipped <= _WARNINGS:
                    _log.warning("Skipped a sample: %r", message)  # It may hold terminal escapes.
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

    async def _parts(
        self,
        prompt: Prompt,
        attempts: list[Attempt],
        state: TrainerState,
        others: Sequence[Awaitable[list[Term]]] = (),
    ) -> list[list[Term]]:
        """For each attempt, what each reward said."""
        own = (self._apply(index, prompt, attempts, state) for index in range(len(self._terms)))
        return [list(row) for row in zip(*await asyncio.gather(*own, *others), strict=True)]

    async def _apply(
        self, reward: int, prompt: Prompt, attempts: list[Attempt], state: TrainerState
    ) -> list[Term]:
        if not self._styles:
            self._styles = await next(iter(self._processes)).ready()
        style = self._styles[reward]
        calls = [
            RewardCall(
                reward,
                prompt.content,
                prompt.answer,
                prompt.columns,
                [attempt.prompt_text for attempt in part],
                [attempt.completion for attempt in part],
                [attempt.completion_ids for attempt in part],
                [attempt.query() for attempt in part if style["queries"]],
                state,
            )
            for part in ([attempts] if style["grouped"] else [[one] for one in attempts])
            if part
        ]
        if style["async"]:
            replies = await asyncio.gather(*map(self._call_shared, calls))
            outcomes = [outcome for reply in replies for outcome in reply]
        else:
            outcomes = await self._call_alone(calls)
        term = self._terms[reward]
        name = term.name if len(self._terms) > 1 else ""
        return [Term(f"reward.function={term.spec}", name, term.weight, one) for one in outcomes]

    async def _call_alone(self, calls: list[RewardCall]) -> list[Outcome]:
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

    async def _call_shared(self, call: RewardCall) -> list[Outcome]:
        async with self._in_flight:
            if self._shared is None or not self._shared.alive:
                self._shared = self._start(shared=True)
            process = self._shared
            await process.ready()
            reply = process.submit(call)
            limit = self._config.timeout_s + _SHARED_GRACE_S
            if await _arrives(reply, limit) and (result := reply.result()) is not None:
                # What a cancelled call started ends only with its process, which takes no more.
                late = result == timed_out(len(result), self._config.timeout_s)
                if late and process is self._shared:
                    self._shared = None
                if process is not self._shared and process.idle:
                    process.kill()
                return result
            process.kill()
        # Some call blocked or ended the shared process. Calling again alone tells whose it was.
        return await self._call_alone([call])


async def _arrives(reply: asyncio.Future[list[Outcome] | None], timeout_s: float) -> bool:
    # The second wait reads what came in time while other work held up this event loop.
    for limit in (timeout_s, 0.05):
        if not reply.done():
            await asyncio.wait([reply], timeout=limit)
    return reply.done()


def check(
    config: RewardConfig,
    prompt: Prompt,
    prompt_text: str,
    end_token: str = "",
    steps: int = _FIRST_STEP.max_steps,
    episode: bool = False,
) -> None:
    """Try each function once, with the row's answer as the completion.

    Under `reward.on_error=skip`, a failure that another completion might not meet only warns.
    With an `episode` or a reward model, which may score the sample, a None is no failure.
    """
    if not terms(config):
        return
    completion = "The answer is 1." if prompt.answer is None else str(prompt.answer)
    attempt = Attempt(prompt_text, completion, [0], lambda: prompt_text + completion + end_token)
    pool = RewardPool(config, 1)
    try:
        [parts] = asyncio.run(pool._parts(prompt, [attempt], TrainerState(0, steps)))
    finally:
        pool.close()
    failed = [part for part in parts if "error" in part.outcome]
    misused = [part for part in failed if part.outcome["misuse"]]
    message = fault(misused or parts, prompt.origin)
    if message and (failed or not (episode or config.model)):
        trial = f"This was a trial with the completion {completion!r:.100}"
        if misused or config.on_error == "stop":
            raise InputError(f"{message}\n{trial}")
        _log.warning("%r\n%s", message, trial)  # It may hold terminal escapes.
