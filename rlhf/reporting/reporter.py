"""The one object through which a run reports."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rlhf.reporting.display import Display
from rlhf.reporting.records import Record, SampleFiles, StepLog, metrics_row


class Reporter:
    def __init__(
        self,
        folder: Path,
        steps: int,
        loggers: list[str],
        config: dict[str, Any],
        first_step: int = 0,
    ) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._metrics = StepLog(folder / "metrics.jsonl", first_step)
        self._samples = SampleFiles(folder / "samples", first_step)
        self._display = Display(steps, first_step)

    def say(self, text: str) -> None:
        self._display.say(text)

    def activity(self, text: str) -> None:
        self._display.activity(text)

    def step(
        self,
        metrics: Mapping[str, float],
        samples: list[Record],
        spans: Iterable[tuple[str, str, float, float]],
    ) -> None:
        step, row = int(metrics["step"]), metrics_row(metrics)
        if samples:
            self._samples.write(step, samples)
        self._metrics.append(row)
        self._display.step(step, row)

    def close(self) -> None:
        self._display.close()
