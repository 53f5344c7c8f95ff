"""Starts an engine's processes as forks of a server, which has made their imports already.

A Ray actor cannot be forked, and a spawned process imports for as long as its parent has. The
server imports while the actor does.
"""

import os
from multiprocessing import context, forkserver


def start_server(*modules: str) -> None:
    """Returns at once. Importing `modules` must not start CUDA, which a fork cannot use."""
    forkserver.set_forkserver_preload(list(modules))
    forkserver.ensure_running()


class _Process(context.ForkServerProcess):
    """It gets its parent's variables as they are now, and not as they were for the server."""

    def start(self) -> None:
        self._variables = dict(os.environ)
        super().start()

    def run(self) -> None:
        """Only what differs is written: `setproctitle` finds its way by the original strings."""
        for name in os.environ.keys() - self._variables.keys():
            del os.environ[name]
        os.environ.update(self._variables.items() - os.environ.items())
        super().run()


class Context(context.ForkServerContext):
    Process = _Process
