"""Where torch's CUDA allocator may use expandable segments.

They end fragmentation, so a trainer's peak is that of its tensors. But such memory cannot be shared
through CUDA IPC in an ordinary container, and both engines fail with it.
"""

import contextlib
import os
from collections.abc import Iterator

VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
OPTION = "expandable_segments"


def forbid_expansion() -> None:
    """For an engine and the processes that it starts. Call it before torch is imported."""
    for name in VARIABLES:
        kept = [option for option in _options(os.environ.pop(name, "")) if OPTION not in option]
        os.environ.update({name: ",".join(kept)} if kept else {})


def prefer_expansion() -> None:
    """For a trainer, unless the user has decided, or has chosen another allocator."""
    options = _current()
    if not any(option.startswith((OPTION, "backend")) for option in options):
        os.environ[VARIABLES[0]] = ",".join([*options, f"{OPTION}:True"])
        _apply(_current())


@contextlib.contextmanager
def shareable() -> Iterator[None]:
    """What is allocated in here can be shared with another process."""
    options = _current()
    _apply([option.replace(f"{OPTION}:True", f"{OPTION}:False") for option in options])
    try:
        yield
    finally:
        _apply(options)


def _current() -> list[str]:
    return _options(os.environ.get(VARIABLES[0]) or os.environ.get(VARIABLES[1], ""))


def _options(text: str) -> list[str]:
    return [option for option in text.replace(" ", "").split(",") if option]


def _apply(options: list[str]) -> None:
    import torch

    if any(OPTION in option for option in options):
        torch._C._accelerator_setAllocatorSettings(",".join(options))
