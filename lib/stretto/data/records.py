"""The three kinds of record, and how the fields of a file's row become one."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from stretto.data.config import DataConfig
from stretto.errors import StrettoError

MAX_RECORD = 2**24  # characters
MAX_MESSAGES = 1000  # the template is rendered up to each answer, which takes time by the square
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")

Message = dict[str, Any]


@dataclass
class Text:
    """Plain text, in consecutive parts so that a huge file never has to be in memory at once."""

    parts: Iterable[str]


@dataclass
class Completion:
    prompt: str
    completion: str


@dataclass
class Chat:
    place: str  # a template may still refuse the conversation
    messages: list[Message]
    tools: list[Any] | None = None


Record = Text | Completion | Chat


def too_large(place: str) -> StrettoError:
    return StrettoError(
        f"{place}: a record may hold at most {MAX_RECORD:,} characters. "
        "Split it, or save it as a .txt file, which may have any size."
    )


def normal(name: str) -> str:
    """The form in which names of fields are compared."""
    return name.strip().casefold()


class Fields:
    """Finds a record among named values, whatever their letter case and whatever else is there."""

    def __init__(self, config: DataConfig) -> None:
        kinds = {
            ("messages",): (normal(config.messages_field),),
            ("prompt", "completion"): (normal(config.prompt_field), normal(config.completion_field)),
            ("text",): (normal(config.text_field),),
        }
        # A field that the user named outranks one that merely has a default name.
        self.kinds = sorted(kinds.items(), key=lambda kind: kind[0] == kind[1])
        self.names = {name for names in kinds.values() for name in names} | {"tools"}

    def require(self, columns: Iterable[str], place: str, hint: str = "") -> None:
        """Refuses a table whose columns cannot hold a record."""
        columns = list(columns)
        present = [normal(column) for column in columns]
        if twice := [name for name in self.names if present.count(name) > 1]:
            raise StrettoError(f"{place}: there are two fields called {twice[0]!r}. Rename or remove one.")
        if not any(set(names) <= set(present) for _, names in self.kinds):
            wanted = ", or ".join(" and ".join(map(repr, names)) for _, names in self.kinds)
            raise StrettoError(
                f"{place}: expected {wanted}, but found {str(columns)[:200]}. {hint}To use other names, set "
                "data.text_field, data.prompt_field and data.completion_field, or data.messages_field."
            )

    def records(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Record]:
        return (self._record(place, row) for place, row in rows)

    def _record(self, place: str, row: Any) -> Record:
        if not isinstance(row, dict):
            raise StrettoError(f'{place}: expected an object such as {{"text": "..."}}, not {row!r:.60}.')
        values = {normal(name): value for name, value in row.items()}
        if len(values) < len(row):
            self.require(row, place)
        # CSV has no null, so in a table of several kinds a row leaves the other kinds' cells empty.
        for kind, names in sorted(self.kinds, key=lambda kind: not any(map(values.get, kind[1]))):
            found = [values.get(name) for name in names]
            if None not in found:
                return _build(kind, names, found, values.get("tools"), place)
        self.require(row, place)
        empty = next(name for _, names in self.kinds for name in names if values.get(name, "") is None)
        raise StrettoError(f"{place}: the field {empty!r} is null. Fill it in or remove the record.")


def _build(kind: tuple[str, ...], names: tuple[str, ...], found: list[Any], tools: Any, place: str) -> Record:
    if kind == ("text",):
        return Text([_string(found[0], names[0], place)])
    if kind == ("messages",):
        messages = [_message(message, place) for message in _list(found[0], names[0], place)]
        if len(messages) > MAX_MESSAGES:
            raise StrettoError(
                f"{place}: a conversation may hold at most {MAX_MESSAGES:,} messages, and this one has "
                f"{len(messages):,}. Split it."
            )
        if sum(len(message["content"]) for message in messages) > MAX_RECORD:
            raise too_large(place)
        return Chat(place, messages, _list(tools, "tools", place) if tools else None)
    return Completion(_string(found[0], names[0], place), _string(found[1], names[1], place))


def _string(value: Any, name: str, place: str) -> str:
    if not isinstance(value, str):
        raise StrettoError(f"{place}: the field {name!r} must be a string, not {value!r:.60}.")
    if len(value) > MAX_RECORD:
        raise too_large(place)
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise StrettoError(
            f"{place}: the field {name!r} holds {value[error.start]!r}, half of a surrogate pair. Remove it."
        ) from None
    return value


def _list(value: Any, name: str, place: str) -> list[Any]:
    try:
        items = json.loads(value) if isinstance(value, str) else value  # a CSV cell holds a list as JSON
    except (RecursionError, ValueError):
        items = None
    if not isinstance(items, list):
        raise StrettoError(f"{place}: the field {name!r} must be a JSON list, not {value!r:.60}.")
    return items


def _message(given: Any, place: str) -> Message:
    # Parquet gives every message every key, and templates take a null key for a present one.
    items = given.items() if isinstance(given, dict) else ()
    message = {normal(key): value for key, value in items if value is not None}
    if "role" not in message or not message.keys() & {"content", "tool_calls"}:
        raise StrettoError(f"{place}: each message needs a 'role' and a 'content', unlike {given!r:.80}.")
    role = normal(_string(message["role"], "role", place))
    if role not in ROLES:
        raise StrettoError(f"{place}: the role {role!r} is unknown. Use one of {', '.join(ROLES)}.")
    return message | {"role": role, "content": _string(message.get("content", ""), "content", place)}
