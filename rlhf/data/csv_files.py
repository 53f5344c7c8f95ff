"""Reads CSV and TSV. Every cell stays text: `007` is not 7."""

import csv
import io
import itertools
import json
import re

from rlhf.config.inputs import DataConfig
from rlhf.data.columns import PROMPT_NAMES, fold, names_prompt
from rlhf.data.table import MAX_ROW_BYTES, Row, Table, check_depth, too_deep, too_large
from rlhf.data.text_files import whole_text
from rlhf.errors import InputError

_HEADER_SEARCH_ROWS = 20
_OBJECT_COLUMNS = ("reward_model", "extra_info")
"""verl's nested columns, which a cell holds as JSON."""
_OPENING_QUOTE = re.compile(r'(?:^|\t) *"', re.MULTILINE)
_QUOTED_CELL = re.compile(r'(?:^|\t) *"((?:[^"]|"")*+)"(?=\t|$)', re.MULTILINE)


def read_csv(name: str, config: DataConfig) -> Table:
    csv.field_size_limit(MAX_ROW_BYTES)
    with io.StringIO(whole_text(name), newline=None) as stream:
        title, separator = _find_header(stream, name, config)
        stream.seek(sum(map(len, title)))
        text, skipped = stream.read(), len(title)
    if separator == "\t" and _OPENING_QUOTE.search(text):
        table = _read_tabs(name, text, skipped, config.tsv_quoting)
    else:
        table = _parse(name, text, skipped, separator, quoting=True)
    _parse_objects(table)
    if "".join(title).strip():
        table.notes.append(
            f"{name}: the header is line {skipped + 1}; the lines above it are left out"
        )
    return table


def _read_tabs(name: str, text: str, skipped: int, quoting: bool | None) -> Table:
    """Spreadsheets and pandas quote cells as in CSV. In plain TSV a quote is text."""
    if quoting is None and text.startswith('"'):  # The header is quoted.
        quoting = True
    if quoting is not None:
        return _parse(name, text, skipped, "\t", quoting)
    try:
        plain = _parse(name, text, skipped, "\t", quoting=False)
    except InputError as plain_fault:
        try:
            return _parse(name, text, skipped, "\t", quoting=True)
        except InputError as fault:
            raise InputError(f"{fault}. Or, if its quotes are text: {plain_fault}") from fault
    as_text = (
        f"{name}: quotes are read as text, and each line as a row. "
        "If they enclose cells, set data.tsv_quoting=true"
    )
    try:
        quoted = _parse(name, text, skipped, "\t", quoting=True)
    except InputError:
        plain.notes.append(as_text)
        return plain
    if quoted.rows == plain.rows:
        return plain
    joins_whole_rows = len(quoted) < len(plain) and len(plain.columns) > 1
    if joins_whole_rows or not _is_quoted_by_a_program(text):
        plain.notes.append(as_text)
        plain.former_reading = "data.tsv_quoting=true"
        return plain
    quoted.notes.append(
        f"{name}: quotes around a cell are taken off. If they are text, set data.tsv_quoting=false"
    )
    return quoted


def _is_quoted_by_a_program(text: str) -> bool:
    """A program quotes for a reason, and quotes every cell that holds a quote."""
    needed = any(re.search(r'[",;\t\n]', cell) for cell in _QUOTED_CELL.findall(text))
    return needed and '"' not in _QUOTED_CELL.sub("", text)


def _parse(name: str, text: str, skipped: int, separator: str, quoting: bool) -> Table:
    """`text` starts with the header, which has `skipped` lines above it."""
    reader = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE,
        # A cell's leading spaces are its own, unless the header too has them after its separators.
        skipinitialspace=f"{separator} " in text.partition("\n")[0],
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
                rows.append(_row(header, cells, separator, f"{name} line {line}"))
                lines.append(line)
            line = skipped + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{name} line {line}") from error
        raise InputError(
            f"{name} line {line}: broken quoting ({error}). "
            'Put the whole cell in quotes, and write a quote inside it as ""'
        ) from error
    return Table(name, rows, lines)


def _find_header(stream: io.StringIO, name: str, config: DataConfig) -> tuple[list[str], str]:
    """Return the lines above the first that names the prompt's column, and its separator."""
    separators = "\t,;|" if ".tsv" in name.lower()[-8:] else ",;\t|"
    start = list(itertools.islice(stream, _HEADER_SEARCH_ROWS))
    for index, line in enumerate(start):
        for separator in separators:
            cells = next(csv.reader([line[:65536]], delimiter=separator, skipinitialspace=True), [])
            if names_prompt(cells, config):
                return start[:index], separator
    key = config.prompt_key
    wanted = f"data.prompt_key={key}" if key else f"any of {', '.join(PROMPT_NAMES)}"
    raise InputError(
        f"{name}: found no header with {wanted}. The file starts {''.join(start)[:80]!r}. "
        "Separate columns with commas, semicolons or tabs, and name the prompt's in data.prompt_key"
    )


def _row(header: list[str], cells: list[str], separator: str, origin: str) -> Row:
    if sum(map(len, cells)) > MAX_ROW_BYTES:
        raise too_large(origin)
    named = max(index for index, column in enumerate(header) if column) + 1
    if len(cells) < named or any(cell.strip() for cell in cells[named:]):
        raise InputError(
            f"{origin}: {len(cells)} cells, but the header has {named}. Fill or remove the row, "
            f"and put quotes around a cell that holds {separator!r} or a line break"
        )
    return {column: cell for column, cell in zip(header, cells, strict=False) if column}


def _parse_objects(table: Table) -> None:
    columns = [column for column in table.columns if fold(column) in _OBJECT_COLUMNS]
    for (index, row), column in itertools.product(enumerate(table.scan(set(columns))), columns):
        if row[column].startswith("{"):
            origin = table.origin(index)
            try:
                row[column] = json.loads(row[column])
            except RecursionError as error:
                raise too_deep(origin) from error
            except ValueError as error:
                raise InputError(
                    f"{origin}: {column} is not valid JSON ({error}). Save the data as Parquet"
                ) from error
            check_depth([row[column]], origin)
