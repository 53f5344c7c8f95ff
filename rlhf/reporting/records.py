"""The JSON Lines files in the run's folder, and their cutting on a resume."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from numbers import Integral, Real
from pathlib import Path
from typing import Any, TextIO

from rlhf.errors import InputError
from rlhf.reporting.text import printable_json

Record = dict[str, Any]
Metrics = dict[str, float | None]
"""One step's row. None stands for a number that was not finite."""


def metrics_row(metrics: Mapping[str, Any]) -> Metrics:
    """Plain numbers, `step` first. NumPy and torch scalars are welcome."""
    row: Metrics = {"step": 0}
    for name, value in metrics.items():
        try:
            row[name] = _finite(value if isinstance(value, Real) else float(value))
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                f"The metric {name!r} is a {type(value).__name__}. Log one number for each name."
            ) from None
    row["step"] = int(metrics["step"])
    return row


def _finite(value: Any) -> Any:
    if isinstance(value, Integral):
        return int(value)
    if isinstance(value, Real):
        return float(value) if math.isfinite(value) else None
    return value


def _line(record: Record) -> str:
    plain = {name: _finite(value) for name, value in record.items()}
    return printable_json(json.dumps(plain, allow_nan=False, ensure_ascii=False)) + "\n"


@contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Write a file so that a reader, or a crash, finds either the old one or the whole new one."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("w", encoding="utf-8") as file:
            yield file
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class StepLog:
    """A file with one object a step."""

    def __init__(self, path: Path, first_step: int) -> None:
        """Keeps only the steps before `first_step`."""
        self.path = path
        with replacing(path) as kept:
            if path.exists():
                kept.writelines(_line(row) for row in self if row["step"] < first_step)

    def __iter__(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            for count, line in enumerate(file, 1):
                try:
                    row = json.loads(line)
                    row["step"] = int(row["step"])
                except (ValueError, TypeError, KeyError):
                    if not file.read(1):  # The last line, torn when the run was killed.
                        return
                    raise InputError(
                        f"{self.path}, line {count}, is not a JSON object with a step. "
                        "Delete the line, or choose another run.dir."
                    ) from None
                yield row

    def append(self, row: Record) -> None:
        with self.path.open("a", encoding="utf-8") as file:
            file.write(_line(row))


class SampleFiles:
    """`step-N.jsonl` for each step that has samples."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """Keeps only the steps before `first_step`."""
        self.folder = folder
        for step in self.steps():
            if step >= first_step:
                self._path(step).unlink()

    def _path(self, step: int) -> Path:
        return self.folder / f"step-{step}.jsonl"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.stem) for path in self.folder.glob("*.jsonl"))
        return sorted(int(name[1]) for name in names if name)

    def write(self, step: int, samples: list[Record]) -> None:
        self.folder.mkdir(exist_ok=True)
        with replacing(self._path(step)) as file:
            file.writelines(map(_line, samples))

    def read(self, step: int) -> list[Record]:
        try:
            return [json.loads(line) for line in self._path(step).read_bytes().splitlines()]
        except ValueError as error:
            raise InputError(f"{self._path(step)} is damaged ({error}). Delete it.") from None
