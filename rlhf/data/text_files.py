"""Reads JSON Lines, JSON, CSV and TSV. No value changes its type: `007` stays text."""

import csv
import io
import itertools
import json
from pathlib import Path
from typing import Any

from rlhf.data.columns import PROMPT_NAMES, fold
from rlhf.data.table import MAX_ROW_BYTES, Row, Table, too_large
from rlhf.errors import InputError

_HEADER_SEARCH_ROWS = 20
_OBJECT_COLUMNS = ("reward_model", "extra_info")
"""verl's nested columns, which a cell holds as JSON."""


def read_json_lines(name: str, prompt_key: str | None) -> Table:
    rows, lines = [], []
    with open(name, "rb") as file:
        for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_BYTES + 1), b""), 1):
            if len(line) > MAX_ROW_BYTES:
                raise too_large(f"{name} line {number}")
            text = _decode(line, name, number)
            if not text.strip():
                continue
            try:
                row = json.loads(text)
            except (ValueError, RecursionError) as error:
                raise InputError(
                    f"{name} line {number}: not valid JSON ({_json_fault(error)}). "
                    "Write one whole object on each line, and nothing else"
                ) from error
            rows.append(_require_object(row, f"{name} line {number}"))
            lines.append(number)
    return Table(name, rows, lines)


def read_json(name: str, prompt_key: str | None) -> Table:
    """A list of objects, alone or as an object's only list; or JSON Lines, as `datasets` saves."""
    text = _decode(Path(name).read_bytes(), name)
    try:
        rows = json.loads(text)
    except json.JSONDecodeError as error:
        if error.msg == "Extra data" and text.lstrip().startswith("{"):
            return read_json_lines(name, prompt_key)
        raise InputError(
            f"{name} line {error.lineno}: not valid JSON ({_json_fault(error)})"
        ) from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name}: not valid JSON ({error})") from error
    if isinstance(rows, dict):
        lists = [value for value in rows.values() if isinstance(value, list)]
        if _names_prompt(list(rows), prompt_key):
            rows = [rows]
        elif len(lists) == 1:
            rows = lists[0]
    if not isinstance(rows, list):
        raise InputError(f"{name}: expected one list of objects, with an object for each row")
    for number, row in enumerate(rows, 1):
        _require_object(row, f"{name} row {number}")
        if len(text) > MAX_ROW_BYTES and len(json.dumps(row, ensure_ascii=False)) > MAX_ROW_BYTES:
            raise too_large(f"{name} row {number}")
    return Table(name, rows)


def read_csv(name: str, prompt_key: str | None) -> Table:
    stream = io.StringIO(_decode(Path(name).read_bytes(), name), newline=None)
    csv.field_size_limit(MAX_ROW_BYTES)
    skipped, separator = _find_header(stream, name, prompt_key)
    stream.seek(0)
    title = [line.strip() for line in itertools.islice(stream, skipped)]
    first = stream.readline()
    # A cell's leading spaces are its own, unless the header too has them after its separators.
    padded = f"{separator} " in first
    reader = csv.reader(
        itertools.chain([first], stream), delimiter=separator, strict=True, skipinitialspace=padded
    )
    rows, lines, line = [], [], skipped + 1
    try:
        header = [cell.strip() for cell in next(reader)]
        if twice := [cell for cell in header if cell and header.count(cell) > 1]:
            raise InputError(f"{name} line {line}: two columns are named {twice[0]}. Rename one")
        line = skipped + reader.line_num + 1
        for cells in reader:
            stripped = [cell.strip() for cell in cells]
            if any(stripped) and stripped != header:
                rows.append(_csv_row(header, cells, separator, f"{name} line {line}"))
                lines.append(line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name} line {line}") from error
        raise InputError(
            f"{name} line {line}: broken quoting ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as ""'
        ) from error
    notes = [f"{name}: the header is line {skipped + 1}; the lines above it are left out"]
    return Table(name, rows, lines, notes if any(title) else [])


def _find_header(stream: io.StringIO, name: str, prompt_key: str | None) -> tuple[int, str]:
    """Return the index of the first line that names the prompt's column, and its separator."""
    separators = "\t,;|" if name.lower().endswith(".tsv") else ",;\t|"
    start = [line[:65536] for line in itertools.islice(stream, _HEADER_SEARCH_ROWS)]
    for index, line in enumerate(start):
        for separator in separators:
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
            if _names_prompt(cells, prompt_key):
                return index, separator
    wanted = f"data.prompt_key={prompt_key}" if prompt_key else f"any of {', '.join(PROMPT_NAMES)}"
    raise InputError(
        f"{name}: found no header with {wanted}. The file starts {''.join(start)[:80]!r}. "
        "Separate columns with commas, semicolons or tabs, and name the prompt's in data.prompt_key"
    )


def _names_prompt(names: list[str], prompt_key: str | None) -> bool:
    wanted = {fold(prompt_key), fold(prompt_key.split(".")[0])} if prompt_key else PROMPT_NAMES
    return any(fold(name) in wanted for name in names)


def _csv_row(header: list[str], cells: list[str], separator: str, origin: str) -> Row:
    if sum(map(len, cells)) > MAX_ROW_BYTES:
        raise too_large(origin)
    named = max(index for index, column in enumerate(header) if column) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{origin}: {len(cells)} cells, but the header has {named}. Fill or remove the row, "
            f"and put quotes around a cell that holds {separator!r} or a line break"
        )
    row: Row = {column: cell for column, cell in zip(header, cells, strict=False) if column}
    for column in row:
        if row[column].startswith("{") and fold(column) in _OBJECT_COLUMNS:
            try:
                row[column] = json.loads(row[column])
            except ValueError as error:
                raise InputError(
                    f"{origin}: {column} is not valid JSON ({error}). Save the data as Parquet"
                ) from error
    return row


def _decode(data: bytes, name: str, line: int = 1) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        line += data.count(b"\n", 0, error.start)
        raise InputError(f"{name} line {line}: not UTF-8 text. Save the file as UTF-8") from error


def _json_fault(error: Exception) -> str:
    if not isinstance(error, json.JSONDecodeError):
        return str(error)
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"{error.msg} near {near!r}" if error.doc.strip() else "the file is empty"


def _require_object(row: Any, origin: str) -> Row:
    if not isinstance(row, dict):
        raise InputError(
            f'{origin}: expected an object such as {{"prompt": "..."}}, found {row!r:.60}'
        )
    return row
