"""Ends all that a reward process started, when it ends or its parent's pipe closes.

A thread could not do this while a reward holds the GIL, and a signal to the process group would
miss a child with a session of its own. So there are three processes:

- the *front* is the one that the parent started. It only passes on the exit status, so that the
  others are still cleared away if Ray kills its worker's children;
- the *keeper* adopts every orphan below it, and kills them all at the end;
- the *worker* calls the rewards.
"""

import contextlib
import ctypes
import os
import signal
import socket
import threading
from typing import NoReturn

import psutil

_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36


def fork_worker(channel: socket.socket) -> None:
    """Returns only in the worker, which alone keeps `channel` open."""
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)  # A stopped process could end nothing.
    if keeper := os.fork():
        channel.close()
        signal.signal(signal.SIGCONT, lambda *_: os.kill(keeper, signal.SIGCONT))
        _exit_like(os.waitpid(keeper, 0)[1])
    prctl(_PR_SET_PDEATHSIG, signal.SIGCONT, 0, 0, 0)
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    if worker := os.fork():
        channel.close()
        _keep(worker)
    os.setpgid(0, 0)  # A reward that signals its own group must not reach the keeper.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)


def _keep(worker: int) -> NoReturn:
    def kill_when_input_closes() -> None:
        os.read(0, 1)
        with contextlib.suppress(ProcessLookupError):
            os.kill(worker, signal.SIGKILL)

    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=kill_when_input_closes, daemon=True).start()
    while (ended := os.wait())[0] != worker:
        pass
    with contextlib.suppress(ProcessLookupError):
        os.killpg(worker, signal.SIGKILL)
    with contextlib.suppress(ChildProcessError):  # Raised once no child is left.
        while True:
            for child in psutil.Process().children():
                os.kill(child.pid, signal.SIGKILL)
            os.wait()
    _exit_like(ended[1])


def _exit_like(status: int) -> NoReturn:
    """As in a shell, death by a signal becomes 128 plus its number."""
    code = os.waitstatus_to_exitcode(status)
    os._exit(code if code >= 0 else 128 - code)
