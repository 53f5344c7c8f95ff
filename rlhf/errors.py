"""The two ways in which a run fails."""


class InputError(ValueError):
    """A fault in config, data or plan (exit status 2).

    The message names the key, or the file and row, and the remedy.
    """


class RunError(RuntimeError):
    """A failure while running whose message tells the whole story (exit status 1)."""
