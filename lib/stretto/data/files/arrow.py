"""Turns Arrow's rows (Parquet files, hub data sets) back into the JSON values that they were made from.

A column has one type for all its rows. So objects gain each other's keys, and an integer becomes a float if
another row has a fraction in its place. To avoid that, some writers use maps, or columns of JSON text.
"""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow
import pyarrow.compute
from pyarrow import types

from stretto.data.records.values import Struct, normal

type Location = tuple[str, ...]  # a column's name, and the keys that lead on into it
type Restore = Callable[[Any], Any]

# datasets puts a string into a JSON column unquoted if it happens to be valid JSON, as the answer "42" is.
TEXT_FIELDS = ("content", "value", "prompt", "completion")


def arrow_rows(batches: Callable[[], Iterable[Any]]) -> Iterator[dict[str, Any]]:
    """The rows of record batches or tables. `batches` is called twice if they hold floats inside objects."""
    restore = None
    for batch in batches():
        if restore is None:
            has_floats = any(_floats(batch))
            fractional = _fractional(batches()) if has_floats else set()
            restore = {field.name: _restorer(field.type, (field.name,), fractional) for field in batch.schema}
        for row in batch.to_pylist(maps_as_pydicts="strict"):
            yield {name: restore[name](value) for name, value in row.items()}


def _is_list(kind: Any) -> bool:
    return types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind)


def _floats(batch: Any) -> Iterator[tuple[Location, Any]]:
    """Each array of floats that lies inside an object."""

    def within(array: Any, location: Location) -> Iterator[tuple[Location, Any]]:
        if types.is_floating(array.type) and len(location) > 1:
            yield location, array
        elif types.is_struct(array.type):
            for field, child in zip(array.type, array.flatten(), strict=True):
                yield from within(child, (*location, field.name))
        elif types.is_map(array.type):
            yield from within(array.items, (*location, ""))
        elif _is_list(array.type):
            yield from within(array.flatten(), location)

    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        for array in getattr(column, "chunks", [column]):
            yield from within(array, (name,))


def _fractional(batches: Iterable[Any]) -> set[Location]:
    """Where a fraction occurs, and so may have turned other rows' integers into floats."""
    return {
        location
        for batch in batches
        for location, array in _floats(batch)
        if pyarrow.compute.any(pyarrow.compute.not_equal(array, pyarrow.compute.floor(array))).as_py()
    }


def _restorer(kind: Any, location: Location, fractional: set[Location]) -> Restore:
    if types.is_struct(kind):
        fields = {field.name: _restorer(field.type, (*location, field.name), fractional) for field in kind}
        return lambda value: value and Struct({key: fields[key](item) for key, item in value.items()})
    if types.is_map(kind):
        restore = _restorer(kind.item_type, (*location, ""), fractional)
        return lambda value: value and {key: restore(item) for key, item in value.items()}
    if _is_list(kind):
        restore = _restorer(kind.value_type, location, fractional)
        return _same if restore is _same else lambda items: items and [restore(item) for item in items]
    if isinstance(kind, pyarrow.JsonType):
        return _text_or_parts if normal(location[-1]) in TEXT_FIELDS else _decoded
    if types.is_temporal(kind) and len(location) > 1:
        return _date
    return _whole if location in fractional else _same


def _same(value: Any) -> Any:
    return value


def _whole(value: float | None) -> float | None:
    return int(value) if value is not None and value.is_integer() else value


def _date(value: Any) -> str | None:
    """Arrow's JSON reader takes text such as "2024-05-01" for a time."""
    return None if value is None else value.isoformat().removesuffix("T00:00:00")


def _decoded(text: str | None) -> Any:
    try:
        return None if text is None else json.loads(text)
    except (RecursionError, ValueError):
        return text  # whatever expects an object here refuses it, with its place


def _text_or_parts(text: str | None) -> Any:
    value = _decoded(text)
    if isinstance(value, list) and all(
        isinstance(item, dict) and item.keys() & {"type", "role", "from"} for item in value
    ):
        return value
    return value if isinstance(value, str) else text
