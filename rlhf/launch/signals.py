"""The first SIGINT or SIGTERM asks the run to save and stop; a second stops it at once."""

import signal
import threading
from collections.abc import Callable
from typing import Any

from rlhf.errors import Aborted, Stopped


class StopSignal:
    def __init__(self, say: Callable[[str], None]) -> None:
        self.received: int | None = None
        self._say = say
        self._previous: dict[int, Any] = {}

    def __enter__(self) -> "StopSignal":
        if threading.current_thread() is threading.main_thread():
            numbers = signal.SIGINT, signal.SIGTERM
            self._previous = {number: signal.signal(number, self._handle) for number in numbers}
        return self

    def __exit__(self, *_: object) -> None:
        for number, handler in self._previous.items():
            signal.signal(number, handler)

    def raise_if_received(self) -> None:
        if self.received:
            raise Stopped(self.received)

    def _handle(self, number: int, _: object) -> None:
        if self.received:
            raise Aborted(number)
        self.received = number
        # A handler may interrupt a print, so it must not print itself.
        notice = "Saving, then stopping. Send the signal again to stop at once."
        threading.Thread(target=self._say, args=(notice,), daemon=True).start()
