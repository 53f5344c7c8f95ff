"""The `math` reward, with its `undecided` metric. Importing it starts the process that compares."""

import atexit
import contextlib
import importlib.util
import json
import os
import subprocess
import sys
import threading
from pathlib import Path
from typing import Any

from rlhf.errors import InputError, RunError
from rlhf.rewards import expected, extraction
from rlhf.rewards.reasoning import without_reasoning

_LONGEST = 500
"""Characters. A model that loops writes formulas that would each use up the time limit."""


def math(completion: str, answer: Any, *, prompt_text: str = "") -> dict[str, float]:
    """An answer that cannot be read or compared, such as 9^9^9^9, scores 0 and is `undecided`."""
    right_answers = expected.formulas(answer)
    reply = without_reasoning(completion, prompt_text)
    final, *whole = [list(dict.fromkeys(parts)) for parts in extraction.final_answers(reply)]
    verdicts = []
    for right in right_answers:
        verdicts.append(_equal(right, final))
        if verdicts[-1] or any(_equal(right, parts) for parts in whole if parts != final):
            return {"score": 1.0, "undecided": 0.0}
    return {"score": 0.0, "undecided": float(None in verdicts)}


def _equal(right: list[str], given: list[str]) -> bool | None:
    if right == given:
        return True
    hedges = [any(map(extraction.HEDGE.search, parts)) for parts in (given, right)]
    if not given or hedges == [True, False]:
        return False
    if sum(map(len, given)) > _LONGEST + 2 * sum(map(len, right)):
        return None
    return _comparer.equal(right, given)


class _Comparer:
    """The caller's end of `formulas.py`. Threads take turns."""

    _child: subprocess.Popen[bytes] | None

    def __init__(self) -> None:
        self._forget()
        os.register_at_fork(after_in_child=self._forget)
        atexit.register(self._stop)
        self._process()

    def equal(self, right: list[str], given: list[str]) -> bool | None:
        with self._lock:
            line = b""
            try:
                requests, replies = self._process()
                requests.write(json.dumps([right, given]).encode() + b"\n")
                requests.flush()
                line = replies.readline()
            finally:
                # It met its time limit; or we were interrupted, and its reply would go astray.
                if not line:
                    self._stop()
            return json.loads(line) if line else None

    def _process(self) -> tuple[Any, Any]:
        """The pipes to and from a live process."""
        if self._child is None or self._child.poll() is not None:
            self._stop()
            self._child = subprocess.Popen(
                [sys.executable, "-P", Path(__file__).with_name("formulas.py")],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
            )
            if not (self._child.stdout and self._child.stdout.readline()):
                raise RunError("math-verify did not start; its error is printed above")
        return self._child.stdin, self._child.stdout

    def _stop(self) -> None:
        child, self._child = self._child, None
        if child:
            with contextlib.suppress(BrokenPipeError), child:
                child.kill()

    def _forget(self) -> None:
        self._lock = threading.Lock()
        self._child = None


if importlib.util.find_spec("math_verify") is None:
    raise InputError("reward.function=math needs the math extra: pip install math-verify")
_comparer = _Comparer()
