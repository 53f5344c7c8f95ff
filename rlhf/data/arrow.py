"""Gives back the values that were written, for the types that Arrow's `to_pylist` alters."""

import json
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

Decoder = Callable[[Any], Any]


def decoder(kind: pa.DataType) -> Decoder | None:
    """A function that mends a value of this type, or None if the type needs none.

    A float32 or float16 becomes its shortest decimal: 0.1, not 0.10000000149. JSON, in which
    `datasets` keeps a column of mixed types, is parsed.
    """
    if _is_json(kind):
        return _or_none(json.loads)
    if pa.types.is_float32(kind) or pa.types.is_float16(kind):
        narrow = np.float32 if pa.types.is_float32(kind) else np.float16
        return _or_none(lambda number: float(str(narrow(number))))
    if pa.types.is_dictionary(kind):
        return decoder(kind.value_type)
    inner = {part.name: mend for part in _parts(kind) if (mend := decoder(part.type))}
    if not inner:
        return None
    if pa.types.is_struct(kind):
        return _or_none(lambda row: row | {key: mend(row[key]) for key, mend in inner.items()})
    if pa.types.is_map(kind):
        mend = decoder(kind.item_type)
        return mend and _or_none(lambda pairs: [(key, mend(item)) for key, item in pairs])
    (mend_item,) = inner.values()
    return _or_none(lambda items: list(map(mend_item, items)))


def json_columns(schema: pa.Schema) -> set[str]:
    return {column.name for column in schema if _holds_json(column.type)}


def without_padding(value: Any) -> Any:
    """Take out the keys that hold None: Arrow gives each object in a column the keys of all."""
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: pa.DataType) -> bool:
    return _is_json(kind) or any(_holds_json(part.type) for part in _parts(kind))


def _parts(kind: pa.DataType) -> list[pa.Field]:
    return [kind.field(index) for index in range(kind.num_fields)]


def _or_none(function: Decoder) -> Decoder:
    return lambda value: None if value is None else function(value)
