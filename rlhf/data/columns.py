"""Finds the prompt's and the answer's column in a table."""

import re
from dataclasses import dataclass
from typing import Any

from rlhf.config.inputs import DataConfig
from rlhf.data.table import Row, Table
from rlhf.errors import InputError

PROMPT_NAMES = (
    "prompt",
    "messages",
    "context_messages",
    "question",
    "problem",
    "query",
    "input",
    "instruction",
)
_SURE_ANSWER_NAMES = ("reward_model.ground_truth", "answer")
_OTHER_ANSWER_NAMES = ("ground_truth", "final_answer", "label", "solution", "target")
_STANDARD_NAMES = ("prompt", "data_source", "extra_info")

Field = tuple[str, ...]
"""A column, and the keys that lead into its nested objects."""


def fold(name: str) -> str:
    """`Ground Truth` and `ground_truth` name the same column."""
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def pick(row: Row, field: Field | None) -> Any:
    value: Any = row if field else None
    for key in field or ():
        value = value.get(key) if isinstance(value, dict) else None
    return value


@dataclass
class Layout:
    prompt: Field
    answer: Field | None

    def answer_of(self, row: Row) -> Any:
        """None also for a blank cell, and for the NaN that pandas writes in its place."""
        answer = pick(row, self.answer)
        blank = isinstance(answer, str) and not answer.strip()
        return None if blank or answer != answer else answer

    def columns_of(self, row: Row) -> Row:
        """Under their own names, since a reward may ask for `question` or `solution`."""
        row = {fold(k) if fold(k) in _STANDARD_NAMES else k: value for k, value in row.items()}
        if fold(self.prompt[0]) == "prompt":
            del row["prompt"]
        return row


def find_layout(table: Table, config: DataConfig) -> Layout:
    prompt = _choose(table, "prompt", config.prompt_key, PROMPT_NAMES[:1], PROMPT_NAMES[1:])
    if prompt is None:
        raise InputError(
            f"{table.name}: none of its columns ({', '.join(table.columns)}) has a usual name "
            "for the prompt. Set data.prompt_key"
        )
    answer = _choose(table, "answer", config.answer_key, _SURE_ANSWER_NAMES, _OTHER_ANSWER_NAMES)
    return Layout(prompt, answer)


def _choose(
    table: Table, role: str, given: str | None, sure: tuple[str, ...], others: tuple[str, ...]
) -> Field | None:
    """The given name; else the first of `sure`; else the only one of `others`."""
    for names in [(given,)] if given else [*((name,) for name in sure), others]:
        found = [field for name in names for field in _matches(table, name)]
        if given and (exact := [field for field in found if ".".join(field) == given]):
            return exact[0]
        if len(found) > 1:
            raise InputError(
                f"{table.name}: the {role} could be in {' or '.join(map('.'.join, found))}. "
                f"Choose with data.{role}_key"
            )
        if found:
            return found[0]
    if given:
        raise InputError(
            f"data.{role}_key={given}: {table.name} has no such column. "
            f"It has {', '.join(table.columns)}"
        )
    return None


def _matches(table: Table, name: str) -> list[Field]:
    if whole := [(column,) for column in table.columns if fold(column) == fold(name)]:
        return list(whole)
    outer, *inner = name.split(".")
    nested = [(column, *inner) for column in table.columns if fold(column) == fold(outer)]
    return [f for f in nested if any(pick(row, f) is not None for row in table.scan({f[0]}))]
