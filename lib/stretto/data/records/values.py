"""Reads single values of a record, however a server or a table format spelled them."""

import ast
import json
import re
from typing import Any

from stretto.data.records import strict_json
from stretto.errors import StrettoError

MAX_RECORD = 2**24  # characters
FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
IGNORED = -100  # the label of a token that is not a target
# Where NumPy's way to print arrays differs from a Python literal. Strings are matched only to skip them.
NUMPY_NOTATION = re.compile(
    r"""(?P<string>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""
    r"|(?P<gap>(?<=[\d}\])])\s++(?=[-\d{\[]|array\())"
    r"|(?P<wrapper>array(?=\()|,\s*+dtype=\w+)"
    r"|(?P<nan>\bnan\b)"
)


class Struct(dict[str, Any]):
    """An object from an Arrow column, which has a null for each key that only other rows have."""


def as_structs(value: Any) -> Any:
    """A JSON value that came from such a column, with each of its objects marked."""
    if isinstance(value, dict):
        return Struct({key: as_structs(item) for key, item in value.items()})
    return [as_structs(item) for item in value] if isinstance(value, list) else value


def too_large(place: str) -> StrettoError:
    return StrettoError(
        f"{place}: a record may hold at most {MAX_RECORD:,} characters. "
        "Split it, or save it as a .txt file, which may have any size."
    )


def too_deep(place: str) -> StrettoError:
    return StrettoError(f"{place}: a value is nested too deeply. Remove it, or write it as a string.")


def normal(name: str) -> str:
    """The form in which names of fields are compared."""
    return name.strip().casefold()


def is_empty(value: Any) -> bool:
    """Whether this is one of the ways to write nothing: null, NaN, blank text, [] or {}."""
    if isinstance(value, str):
        return not value or value.isspace()
    if isinstance(value, list | dict):
        return not value
    return value is None or value != value


def as_text(value: Any, name: str, place: str) -> str:
    if not isinstance(value, str):
        if is_empty(value):
            return ""
        if type(value) is int:  # as a spreadsheet's cell "42" is exported
            return str(value)
        raise StrettoError(f"{place}: the field {name!r} must be a string, not {value!r:.60}.")
    if len(value) > MAX_RECORD:
        raise too_large(place)
    try:
        if not value.isascii():
            value.encode()
    except UnicodeEncodeError as error:
        raise StrettoError(
            f"{place}: the field {name!r} holds {value[error.start]!r}, half of a surrogate pair. Remove it."
        ) from None
    return value


def as_flag(value: Any, name: str, place: str) -> bool:
    flag = FLAGS.get(normal(str(value)).removesuffix(".0"))
    if flag is None:
        raise StrettoError(
            f"{place}: a message has {name!r}: {value!r:.30}, but an answer is either trained on or not. "
            "Use 1 or 0, or true or false."
        )
    return flag


def as_list(value: Any, name: str, place: str) -> list[Any]:
    items = unquote(value, place)
    if isinstance(items, list):
        return items
    if is_empty(items):
        return []
    raise StrettoError(f"{place}: the field {name!r} must be a JSON list, not {value!r:.60}.")


def unquote(value: Any, place: str) -> Any:
    """What a string holds as JSON, or as pandas and datasets write lists to CSV; else the value."""
    if not isinstance(value, str):
        return value
    try:
        return unquote(strict_json.loads(value), place)
    except strict_json.RepeatedKey as error:
        raise StrettoError(f"{place}: {error}") from None
    except (RecursionError, ValueError):
        if not value.startswith(("[", "{")):
            return value
    try:
        return json.loads(json.dumps(ast.literal_eval(NUMPY_NOTATION.sub(_as_python, value))))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return value


def _as_python(found: re.Match[str]) -> str:
    return {"gap": ",", "wrapper": "", "nan": "None"}.get(found.lastgroup or "", found[0])
