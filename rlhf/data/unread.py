"""Names what a table holds for the model, but the model will not read.

These are notes and not faults, since a reward or an episode may be what reads such a column.
"""

import re
from collections.abc import Iterator
from typing import Any

from rlhf.data import template
from rlhf.data.columns import SYSTEM_NAMES, fold, is_blank
from rlhf.data.render import as_messages
from rlhf.data.rows import Rows
from rlhf.errors import InputError
from rlhf.samples import Messages

_TEXT = (
    *("context", "contexts", "passage", "passages", "document", "documents", "paragraph"),
    *("article", "table", "input", "instruction", "history"),
)
_CHOICES = ("choices", "options")
_TOOLS = ("tools", "functions")
_MEDIA = re.compile(r"(\w+_)?(image|img|picture|photo|video|audio)s?(_\w+)?")
_MEDIA_MARKS = ("<image>", "<video>", "<audio>")


def notes(rows: Rows) -> Iterator[str]:
    table, layout, config = rows.table, rows.layout, rows.config
    hidden = set(map(fold, config.hidden_columns))
    # A row's own system message, or a cell that is not text, keeps the system column out.
    used = (layout.shown - set(layout.system or ())) | set((layout.answer or ())[:1])
    for column in table.columns:
        name = fold(column)
        media = _MEDIA.fullmatch(name)
        if not media and name not in (*_TEXT, *_CHOICES, *_TOOLS, *SYSTEM_NAMES):
            continue
        if column in used or name in hidden or (index := _first_unread(rows, column)) is None:
            continue
        hide = f"If it is not for the model, set data.hidden_columns=[{column}]"
        problem = f"{table.origin(index)}: the model does not read the column {column}"
        text, remedy = _text((prompt := rows.prompt(index)).content), _remedy(column, rows.sees)
        if media and not prompt.images and any(mark in text for mark in _MEDIA_MARKS):
            raise InputError(f"{problem}, to which the prompt refers. {remedy}. {hide}")
        yield f"{problem}. {remedy}. {hide}"
    for name in template.names(config.prompt_template):
        if name not in layout.slots and fold(name) not in hidden:
            yield (
                f"data.prompt_template: the model reads {{{name}}} as written, since that is the "
                f"answer or no column of {table.name}"
            )


def _remedy(column: str, sees: bool) -> str:
    if _MEDIA.fullmatch(fold(column)):
        if sees:
            return f"data.image_key={column} would name it as the one column of images"
        return "Images need a model with a vision tower, and video and sound are not trained on"
    show = f"To show it, put {{{column}}} in data.prompt_template"
    if fold(column) in _TOOLS:
        return f"{show}; rollout.tools offers tools that run"
    if fold(column) in SYSTEM_NAMES:
        return f"A row has one system message, which is text. {show}"
    return show


def _first_unread(rows: Rows, column: str) -> int | None:
    """The first row whose cell holds something that its prompt does not."""
    table = rows.table
    if not any(_pieces(row.get(column)) for row in table.scan({column})):
        return None
    for index, row in enumerate(table.scan({column, *rows.layout.shown})):
        if pieces := _pieces(row.get(column)):
            text = _text(rows.content(index, row))
            if _MEDIA.fullmatch(fold(column)) or not all(piece in text for piece in pieces):
                return index
    return None


def _pieces(cell: Any) -> list[str]:
    """The values in a cell, however nested, as text."""
    if isinstance(cell, (dict, list)):
        items = cell.values() if isinstance(cell, dict) else cell
        return [piece for item in items for piece in _pieces(item)]
    return [] if is_blank(cell) or cell in ("[]", "{}", "null") else [str(cell).strip()]


def _text(content: str | Messages) -> str:
    return "\n".join(turn["content"] for turn in as_messages(content))
