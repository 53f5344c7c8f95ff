"""The ways in which a run fails."""

import errno
import os


class InputError(ValueError):
    """A fault in config, data or plan (exit status 2).

    The message names the key, or the file and row, and the remedy.
    """


class RunError(RuntimeError):
    """A failure while running whose message tells the whole story (exit status 1)."""

    recoverable = False
    """Whether a restart may cure it. An exception would only come again."""

    @property
    def summary(self) -> str:
        return str(self).splitlines()[0]


class NodeLost(RunError):
    """Ray has given up on a node that the run uses."""

    recoverable = True

    def __init__(self, names: list[str], ids: set[str]) -> None:
        super().__init__(f"Lost node{'s' * (len(names) > 1)} {', '.join(names)}")
        self.ids = ids


class SamplesLost(RunError):
    """The node that stored some samples is gone, or the pass that was to add to them failed."""

    recoverable = True

    def __str__(self) -> str:
        return "some samples of this step are lost"


class EngineDied(RunError):
    """An engine's own process is gone, though the replica around it lives."""


class PeerDied(RunError):
    """A worker that this one calls is gone. The message is that worker's name."""


class Damaged(RunError):
    """A checkpoint is not as it was written. The message says which file, and how."""


def on_all_ranks(error: Exception) -> Exception:
    """Mark an error that the ranks of a role have agreed to raise at one point."""
    error.on_all_ranks = True  # type: ignore[attr-defined]
    return error


def lack_of_space(error: BaseException) -> str | None:
    """The system's words for it, if this is the cause. Libraries in Rust pass on only those."""
    reasons = map(os.strerror, (errno.ENOSPC, errno.EDQUOT, errno.EFBIG))
    return next((reason for reason in reasons if reason in str(error)), None)


class Stopped(BaseException):
    """SIGINT or SIGTERM asked the run to stop. Like KeyboardInterrupt, it is no failure."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal


class Aborted(KeyboardInterrupt):
    """A second signal. It may land in the middle of an update, so nothing is saved."""

    def __init__(self, signal: int) -> None:
        super().__init__(signal)
        self.signal = signal
