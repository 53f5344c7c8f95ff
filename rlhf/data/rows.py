"""Serves the rows of tables as prompts, which are built on demand."""

import bisect
import copy
import hashlib
import itertools

import numpy as np

from rlhf.config.inputs import DataConfig
from rlhf.data.columns import find_layout
from rlhf.data.content import Builder
from rlhf.data.table import Table
from rlhf.samples import Prompt


class Rows:
    """One table, and how its rows become prompts."""

    def __init__(self, table: Table, digest: bytes, config: DataConfig, chat: bool) -> None:
        self.table, self.digest, self.config = table, digest, config
        self.layout = find_layout(table, config)
        self.builder = Builder(self.layout, config, chat, table.padded)

    def prompt(self, index: int) -> Prompt:
        row = copy.deepcopy(self.table.row(index))
        content, answer = self.builder.build(row)
        return Prompt(self.table.origin(index), content, answer, self.layout.columns_of(row))

    def describe(self) -> str:
        """Say where prompts and answers come from. Build every row first."""
        layout = self.layout
        fields = dict.fromkeys(filter(None, (layout.prompt, layout.input, *layout.slots.values())))
        answers = [".".join(layout.answer)] if layout.answer else []
        answers += ["the last assistant message"] * self.builder.gave_reply
        parts = [f"prompts from {' and '.join(map('.'.join, fields))}"]
        if layout.system and self.builder.gave_system:
            parts.append(f"system messages from {layout.system[0]}")
        return ", ".join([*parts, f"answers from {' or else '.join(answers) or 'no column'}"])

    def added_columns(self) -> set[str]:
        """The columns that the first release did not show the model. Build every row first."""
        layout = self.layout
        fields = [layout.system] if self.builder.gave_system else []
        if "{prompt}" in (self.config.prompt_template or ""):
            fields += layout.slots.values()
        return {field[0] for field in fields if field}


class Prompts:
    """The usable rows of one or more tables."""

    def __init__(self, tables: list[Rows], rows: np.ndarray, former: str | None = None) -> None:
        """`former` is the setting under which the first release's choice of `rows` is made."""
        self._tables = tables
        self._starts = [0, *itertools.accumulate(len(each.table) for each in tables)]
        self._rows = rows
        digests = b"".join(each.digest for each in tables)
        self.fingerprint = hashlib.sha256(digests + rows.astype("<i8").tobytes()).hexdigest()
        """Covers the files' content, how it is read and the rows in use, but not the paths.

        A refused resume prints it. So where a stored run may have read the same files in another
        way, it names the settings that do so.
        """
        added = sorted({column for each in tables for column in each.added_columns()})
        hide = ",".join([*tables[0].config.hidden_columns, *added]) if added else None
        settings = {former, hide and f"data.hidden_columns=[{hide}]"}
        settings |= {each.table.former_reading for each in tables}
        if remedy := " ".join(sorted(filter(None, settings))):
            self.fingerprint = (
                f"{self.fingerprint[:16]}; the first release read it as with {remedy}"
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> Prompt:
        row = int(self._rows[index])
        table = bisect.bisect_right(self._starts, row) - 1
        return self._tables[table].prompt(row - self._starts[table])

    def subset(self, mask: np.ndarray, former: str | None = None) -> "Prompts":
        return Prompts(self._tables, self._rows[mask], former)
