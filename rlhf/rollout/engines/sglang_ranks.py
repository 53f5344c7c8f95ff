"""Calls the `Receiver` in each of SGLang's scheduler processes.

The one hook that hands a function the model is a custom weight loader, which takes only tensors
and gives nothing back. So the call and its results travel in files, and the loader triggers it.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch.distributed as dist
from torch import nn

from rlhf.sync.receiver import Receiver

LOADER = f"{__name__}.answer"
_PATHS = "RLHF_SGLANG_MAILBOX"


class Mailbox:
    """Make it before the schedulers start. Its files are in memory, and end with this process."""

    def __init__(self, ranks: int) -> None:
        paths = [f"/proc/{os.getpid()}/fd/{os.memfd_create('rlhf-call')}" for _ in range(1 + ranks)]
        os.environ[_PATHS] = os.pathsep.join(paths)
        self._call, *self._results = map(Path, paths)

    def post(self, method: str, args: list[Any]) -> None:
        self._call.write_text(json.dumps([method, args]))
        for result in self._results:
            result.write_text(json.dumps({"error": f"SGLang did not pass on the call of {method}"}))

    def collect(self) -> list[dict[str, Any]]:
        return [json.loads(result.read_text()) for result in self._results]


def answer(model: nn.Module, tensors: list[Any]) -> None:
    call, *results = map(Path, os.environ[_PATHS].split(os.pathsep))
    receiver = _receiver(model)
    results[receiver.rank].write_text(json.dumps(receiver.handle(*json.loads(call.read_text()))))


@functools.cache
def _receiver(model: Any) -> Receiver:
    return Receiver(model, model.load_weights, dist.get_rank())
