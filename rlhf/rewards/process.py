"""The parent's end of one reward process.

It is a fresh interpreter, not a `multiprocessing` child: that would import the parent's main
module, and with it Ray or torch.
"""

import asyncio
import contextlib
import itertools
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
from typing import Any

from rlhf.config.inputs import RewardConfig
from rlhf.errors import InputError
from rlhf.rewards.results import Outcome
from rlhf.rewards.signatures import RewardCall
from rlhf.rewards.specs import terms

_START_LIMIT_S = 600


class Process:
    """Starts at once, on any thread. A `shared` one runs its calls concurrently."""

    def __init__(self, config: RewardConfig, shared: bool = False) -> None:
        self._specs = [term.spec for term in terms(config)]
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-u", "-P", "-m", "rlhf.rewards.worker", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                start_new_session=True,
            )
        set_up = self._specs, config.timeout_s, config.concurrency, shared
        self._socket.sendall(pickle.dumps(set_up))
        self._numbers = itertools.count(1)
        self._replies: dict[int, asyncio.Future[Any]] = {}
        self._listener: asyncio.Task[None] | None = None

    @property
    def alive(self) -> bool:
        return self._child.returncode is None

    @property
    def ending(self) -> str:
        code = self._child.returncode
        number = -code if code < 0 else code - 128
        known = number in signal.valid_signals()
        return signal.strsignal(number) or "" if known else f"exit status {code}"

    @property
    def idle(self) -> bool:
        return not self._replies

    async def ready(self) -> list[dict[str, bool]]:
        """Wait until the rewards are imported, and return how each must be called."""
        if self._listener is None:
            self._greeting = self._expect(0)
            self._listener = asyncio.create_task(self._listen())
        if not self._greeting.done():
            await asyncio.wait([self._greeting], timeout=_START_LIMIT_S)
        reply = self._greeting.result() if self._greeting.done() else None
        if isinstance(reply, list):
            return reply
        cause = "hung" if self.alive else f"ended the process ({self.ending})"
        self.kill()
        raise InputError(reply or f"reward.function: importing {', '.join(self._specs)} {cause}")

    def submit(self, call: RewardCall) -> "asyncio.Future[list[Outcome] | None]":
        """The result is None if the process ends first."""
        number = next(self._numbers)
        reply = self._expect(number)
        if self.alive:
            self._writer.write(pickle.dumps((number, call)))
        else:
            reply.set_result(None)
        return reply

    def kill(self) -> None:
        """End the process, and all that it started."""
        if self.alive:
            self._child.send_signal(signal.SIGCONT)
            self._child.communicate()  # This closes its input, which the keeper waits for.
        if self._listener is None:
            self._socket.close()

    def _expect(self, number: int) -> "asyncio.Future[Any]":
        self._replies[number] = asyncio.get_running_loop().create_future()
        return self._replies[number]

    async def _listen(self) -> None:
        try:
            reader, self._writer = await asyncio.open_connection(sock=self._socket, limit=2**26)
            with contextlib.closing(self._writer), contextlib.suppress(ConnectionError):
                while (line := await reader.readline()).endswith(b"\n"):
                    number, reply = json.loads(line)
                    self._replies.pop(number).set_result(reply)
        finally:
            self.kill()
            for future in self._replies.values():
                if not future.done():
                    future.set_result(None)
