"""The program of a reward process. It reads pickles from a socket and answers in JSON lines."""

import asyncio
import inspect
import json
import os
import pickle
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from rlhf.errors import InputError
from rlhf.plugins import load_function
from rlhf.rewards import answers, keeper, results
from rlhf.rewards.results import Outcome
from rlhf.rewards.signatures import Reward, RewardCall
from rlhf.rewards.specs import is_url


class RewardRunner:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._requests: BinaryIO = channel.makefile("rb")
        specs, self._timeout_s, self._concurrency, self._shared = pickle.load(self._requests)
        try:
            self._rewards = [self._load(spec) for spec in specs]
        except InputError as error:
            self._send(0, str(error))
            sys.exit(2)
        styles = [
            {"grouped": reward.grouped, "async": reward.is_async, "queries": reward.reads_queries}
            for reward in self._rewards
        ]
        self._send(0, styles)

    def serve(self) -> None:
        """Call on the main thread, and outside an event loop: the function may start its own."""
        with asyncio.Runner() as runner:
            if self._shared:
                runner.run(self._serve_concurrently())
            while True:
                number, call = pickle.load(self._requests)
                try:
                    result = self._rewards[call.reward](call)
                    if inspect.isawaitable(result):
                        result = runner.get_loop().run_until_complete(result)
                    outcomes = self._read(call, result)
                except BaseException as error:
                    outcomes = _describe(call, error)
                self._send(number, outcomes)

    async def _serve_concurrently(self) -> NoReturn:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(self._concurrency + 1))
        async with asyncio.TaskGroup() as tasks:
            while True:
                request = await asyncio.to_thread(pickle.load, self._requests)
                tasks.create_task(self._answer(*request))

    async def _answer(self, number: int, call: RewardCall) -> None:
        deadline = asyncio.timeout(self._timeout_s)
        try:
            async with deadline:
                outcomes = self._read(call, await self._rewards[call.reward](call))
        except BaseException as error:
            late = results.timed_out(len(call.completions), self._timeout_s)
            outcomes = late if deadline.expired() else _describe(call, error)
        self._send(number, outcomes)

    def _load(self, spec: str) -> Reward:
        # Imported only when named: SymPy alone takes longer than the rest of the start.
        if is_url(spec):
            from rlhf.rewards.server import Server

            return Reward(Server(spec, self._timeout_s, self._concurrency).score, grouped=True)
        if spec == "math":
            from rlhf.rewards.maths import math

            return Reward(math)
        if ":" not in spec and spec not in ("exact", "gsm8k"):
            raise InputError(
                f"reward.function={spec}: expected exact, gsm8k, math, file.py:name, "
                "module:name or a URL"
            )
        built_in = {"exact": answers.exact, "gsm8k": answers.gsm8k}
        return Reward(load_function(spec, "reward.function", built_in))

    def _read(self, call: RewardCall, result: Any) -> list[Outcome]:
        may_abstain = self._rewards[call.reward].may_abstain
        return call.log.add_to(results.read(result, len(call.completions), may_abstain))

    def _send(self, number: int, reply: Any) -> None:
        self._channel.sendall(json.dumps([number, reply]).encode() + b"\n")


def _describe(call: RewardCall, error: BaseException) -> list[Outcome]:
    if isinstance(error, InputError):
        return results.failures(len(call.completions), str(error), misuse=True)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    theirs = [frame for frame in theirs if Path(frame.filename).parent.name != "asyncio"]
    places = dict.fromkeys(f"{f.filename} line {f.lineno}" for f in theirs[:1] + theirs[-1:])
    where = f" (at {', then '.join(places)})" if places else ""
    text = f"raised {type(error).__name__}: {error!s:.1000}{where}"
    return results.failures(len(call.completions), text)


if __name__ == "__main__":
    parent = socket.socket(fileno=int(sys.argv.pop()))
    parent.set_inheritable(False)
    keeper.fork_worker(parent)
    try:
        RewardRunner(parent).serve()
    except* (EOFError, ConnectionError):
        os._exit(0)
