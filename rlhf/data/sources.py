"""Finds the files and hub data sets that `data.train` or `data.val` names, and reads them."""

import glob
import hashlib
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from rlhf.data import text_files
from rlhf.data.table import Table
from rlhf.errors import InputError

_HUB_NAME = re.compile(r"(?P<name>\w[\w.-]*/[\w.-]+)(:(?P<subset>[^@]+))?(@(?P<split>.+))?")


def _read_parquet(name: str, prompt_key: str | None) -> Table:
    try:
        with pq.ParquetFile(name) as file:
            # In batches: one array of nested text holds at most 2 GiB.
            return Table(name, pa.Table.from_batches(file.iter_batches(), file.schema_arrow))
    except pa.ArrowException as error:
        raise InputError(f"{name} is not a whole Parquet file: {error}") from error


_READERS: dict[str, Callable[[str, str | None], Table]] = {
    ".parquet": _read_parquet,
    ".jsonl": text_files.read_json_lines,
    ".ndjson": text_files.read_json_lines,
    ".json": text_files.read_json,
    ".csv": text_files.read_csv,
    ".tsv": text_files.read_csv,
}


def read(value: Any, key: str, prompt_key: str | None) -> Iterator[tuple[Table, bytes]]:
    """Yield each table that config key `key` names, with a digest of its content."""
    specs = [value] if isinstance(value, str) else value
    if not isinstance(specs, Sequence) or not specs or not all(isinstance(s, str) for s in specs):
        raise InputError(f"{key}={value}: expected a file, a glob or a hub name, or a list of them")
    for spec in specs:
        path = Path(spec).expanduser()
        names = [str(path)] if path.exists() else sorted(glob.glob(str(path), recursive=True))
        hub = _HUB_NAME.fullmatch(spec)
        if names:
            yield from (_read_file(name, key, prompt_key) for name in names)
        elif hub and path.suffix.lower() not in _READERS:
            yield read_hub(key, **hub.groupdict())
        else:
            hint = ". Write several files as [a,b]" if "," in spec else ""
            raise InputError(f"{key}={spec}: there is no file {path.absolute()}{hint}")


def _read_file(name: str, key: str, prompt_key: str | None) -> tuple[Table, bytes]:
    path = Path(name)
    if path.is_dir():
        raise InputError(f"{key}: {name} is a folder. Name its files, as in {name}/train*.parquet")
    reader = _READERS.get(path.suffix.lower())
    if reader is None:
        raise InputError(f"{key}: {name} must be saved as one of {', '.join(_READERS)}")
    try:
        table = reader(name, prompt_key)
        with path.open("rb") as file:
            return table, hashlib.file_digest(file, "sha256").digest()
    except OSError as error:
        raise InputError(f"{key}: cannot read {name}: {error}") from error


def read_hub(key: str, name: str, subset: str | None, split: str | None) -> tuple[Table, bytes]:
    problem = f"{key}: there is no file {name}, and as a hub name it"
    try:
        import datasets
    except ImportError as error:
        raise InputError(f"{problem} needs the hub extra: pip install datasets") from error
    if split is None and key != "data.train":
        raise InputError(f"{problem} needs a split, as in {name}@test")
    split = split or "train"
    try:
        rows = datasets.load_dataset(name, subset, split=split).with_format("arrow")[:]
    except Exception as error:
        raise InputError(
            f"{problem} does not load (the full form is owner/name:subset@split): {error}"
        ) from error
    digest = hashlib.sha256()
    for batch in rows.to_batches():
        digest.update(batch.serialize())
    return Table(f"{name}@{split}", rows), digest.digest()
