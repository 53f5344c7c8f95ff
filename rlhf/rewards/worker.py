"""The program of a reward process. It reads pickles from a socket and answers in JSON lines."""

import asyncio
import inspect
import json
import os
import pickle
import signal
import socket
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO, NoReturn

from rlhf.errors import InputError
from rlhf.plugins import load_function
from rlhf.rewards import answers, results
from rlhf.rewards.results import Outcome
from rlhf.rewards.signatures import Call, Reward
from rlhf.rewards.specs import is_url


class Worker:
    def __init__(self, channel: socket.socket) -> None:
        self._channel = channel
        self._requests: BinaryIO = channel.makefile("rb")
        specs, self._timeout_s, self._concurrency, self._shared = pickle.load(self._requests)
        try:
            self._rewards = [self._load(spec) for spec in specs]
        except InputError as error:
            self._send(0, str(error))
            sys.exit(2)
        self._send(0, [{"grouped": r.grouped, "async": r.is_async} for r in self._rewards])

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

    async def _answer(self, number: int, call: Call) -> None:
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

    def _read(self, call: Call, result: Any) -> list[Outcome]:
        return results.read(result, len(call.completions), self._rewards[call.reward].may_abstain)

    def _send(self, number: int, reply: Any) -> None:
        self._channel.sendall(json.dumps([number, reply]).encode() + b"\n")


def _describe(call: Call, error: BaseException) -> list[Outcome]:
    if isinstance(error, InputError):
        return results.failures(len(call.completions), str(error), misuse=True)
    frames = traceback.extract_tb(error.__traceback__)
    theirs = [frame for frame in frames if Path(frame.filename).parent != Path(__file__).parent]
    theirs = [frame for frame in theirs if Path(frame.filename).parent.name != "asyncio"]
    places = dict.fromkeys(f"{f.filename} line {f.lineno}" for f in theirs[:1] + theirs[-1:])
    where = f" (at {', then '.join(places)})" if places else ""
    text = f"raised {type(error).__name__}: {error!s:.1000}{where}"
    return results.failures(len(call.completions), text)


def _die_with_parent(channel: socket.socket) -> None:
    """Leave a watcher that kills this process group once standard input closes.

    A thread would not run while a reward holds the GIL, and Linux's parent-death signal follows
    the parent's thread and spares the reward's own children.
    """
    if os.fork() == 0:
        channel.close()
        os.read(0, 1)
        os.killpg(0, signal.SIGKILL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


if __name__ == "__main__":
    parent = socket.socket(fileno=int(sys.argv.pop()))
    parent.set_inheritable(False)
    _die_with_parent(parent)
    try:
        Worker(parent).serve()
    except* (EOFError, ConnectionError):
        os._exit(0)
