"""The rows of one file, whatever its format."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from rlhf.errors import InputError

Row = dict[str, Any]
MAX_ROW_BYTES = 16 * 2**20


def too_large(origin: str) -> InputError:
    return InputError(
        f"{origin}: a row may hold at most {MAX_ROW_BYTES >> 20} MiB. "
        "Move the bulk to a file that the reward reads"
    )


@dataclass
class Table:
    name: str
    rows: list[Row] | pa.Table
    """Text formats stay Python values: Arrow would force one type on each column."""
    lines: Sequence[int] | None = None
    """The line on which each row starts, where rows have lines."""
    notes: list[str] = field(default_factory=list)
    columns: list[str] = field(init=False)

    def __post_init__(self) -> None:
        if not len(self.rows):
            raise InputError(f"{self.name} has no rows")
        if isinstance(self.rows, list):
            self.columns = list({name: None for row in self.rows for name in row})
        else:
            self.columns = self.rows.column_names
            self._check_sizes(self.rows, 0)

    def __len__(self) -> int:
        return len(self.rows)

    def origin(self, index: int) -> str:
        where = f"line {self.lines[index]}" if self.lines else f"row {index + 1}"
        return f"{self.name} {where}"

    def row(self, index: int) -> Row:
        """Every column, with None for those that the row leaves out."""
        if isinstance(self.rows, list):
            return dict.fromkeys(self.columns) | self.rows[index]
        return self.rows.slice(index, 1).to_pylist()[0]

    def scan(self, columns: set[str]) -> Iterator[Row]:
        """Every row, with at least those of `columns` that it has."""
        if isinstance(self.rows, list):
            yield from self.rows
        else:
            for batch in self.rows.select(sorted(columns)).to_batches(4096):
                yield from batch.to_pylist()

    def _check_sizes(self, rows: pa.Table, start: int) -> None:
        if rows.nbytes <= MAX_ROW_BYTES:
            return
        if len(rows) == 1:
            raise too_large(self.origin(start))
        half = len(rows) // 2
        self._check_sizes(rows.slice(0, half), start)
        self._check_sizes(rows.slice(half), start + half)
