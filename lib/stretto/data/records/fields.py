"""The kinds of record, and how the fields of a file's row become one."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from stretto.data.config import DataConfig
from stretto.data.records.messages import Message, is_message, read_messages
from stretto.data.records.tools import Tool, function_of, read_tools
from stretto.data.records.values import (
    IGNORED,
    MAX_RECORD,
    Struct,
    as_list,
    as_text,
    is_empty,
    normal,
    too_deep,
    too_large,
    unquote,
)
from stretto.errors import StrettoError

MASKS = ("loss_mask", "completion_mask", "assistant_masks")
SYSTEM_FIELDS = ("system", "system_prompt")
INPUT_FIELDS = ("input", "context")  # what an instruction is about, in Alpaca and in Dolly
VERDICT_FIELDS = ("label", "kto_tag")  # false for a bad answer, in unpaired preference data
OPTIONAL_FIELDS = (
    *("tools", "functions", "history", "chat_template_kwargs", "labels", "attention_mask"),
    *(*SYSTEM_FIELDS, *INPUT_FIELDS, *VERDICT_FIELDS, *MASKS),
)
PATIENCE = 10_000  # rows at a file's start that may lack a record's fields before the file is refused
REORDERED = (
    "with a call's arguments in the order of their Arrow column (JSON strings keep each call's own order)"
)


@dataclass
class Text:
    """Plain text, in consecutive parts so that a huge file never has to be in memory at once."""

    parts: Iterable[str]
    kind: str = "text"


@dataclass
class Completion:
    prompt: str
    completion: str
    kind: str = "prompt and completion"


@dataclass
class Chat:
    place: str  # a template may still refuse the conversation
    messages: list[Message]
    tools: list[Tool] | None = None
    kind: str = "messages"
    note: str = ""  # for the summary
    variables: dict[str, Any] = field(default_factory=dict)  # for the template


@dataclass
class Tokens:
    place: str  # the ids have yet to be checked against the vocabulary
    ids: np.ndarray
    targets: np.ndarray  # of bool
    kind: str = "input_ids"


type Record = Text | Completion | Chat | Tokens


class Fields:
    """Finds a record among named values, whatever their letter case and whatever else is there."""

    def __init__(self, config: DataConfig) -> None:
        defaults = _kinds(DataConfig(kind=config.kind))
        # A field that the user named outranks one that merely has a default name.
        self.kinds = sorted(_kinds(config), key=defaults.__contains__)
        self.names = {name for _, names in self.kinds for name in names} | set(OPTIONAL_FIELDS)

    def require(self, columns: Iterable[str], place: str, hint: str = "") -> None:
        """Refuses a table whose columns cannot hold a record."""
        columns = list(columns)
        present = [normal(column) for column in columns]
        if twice := [name for name in self.names if present.count(name) > 1]:
            raise StrettoError(f"{place}: there are two fields called {twice[0]!r}. Rename or remove one.")
        if not any(set(names) <= set(present) for _, names in self.kinds):
            raise self._not_found(columns, place, hint)

    def _not_found(self, columns: list[str], place: str, hint: str = "") -> StrettoError:
        wanted = ", or ".join(" and ".join(map(repr, names)) for _, names in self.kinds)
        return StrettoError(
            f"{place}: expected {wanted}, but found {str(columns)[:200]}. {hint}To use other names, set "
            "data.text_field, data.prompt_field and data.completion_field, or data.messages_field. "
            "For questions and answers that should go through the chat template, add data.kind=alpaca."
        )

    def records(self, rows: Iterable[tuple[str, Any]]) -> Iterator[Record]:
        """The records of one file.

        A field that a row lacks is empty, as it would be in a table. But if the row has a field that none of
        the file's complete rows has, then a name is wrong.
        """
        known: set[str] = set()
        doubts: dict[str, StrettoError] = {}  # by the name of a field
        for number, (place, row) in enumerate(rows):
            if not isinstance(row, dict):
                raise StrettoError(f'{place}: expected an object such as {{"text": "..."}}, not {row!r:.60}.')
            if number == 0 and row and all(map(_is_column, row.values())):
                raise StrettoError(
                    f"{place} holds whole columns, as pandas writes them by default. "
                    "Save the table with to_json(..., orient='records', lines=True)."
                )
            values = {normal(name): value for name, value in row.items()}
            if len(values) < len(row):
                self.require(row, place)
            filled = {name for name, value in values.items() if not is_empty(value)}
            if any(all(map(values.__contains__, names)) for _, names in self.kinds):
                known.update(values)
            else:
                for name in values if not known else filled - known - self.names:
                    if name not in doubts:
                        doubts[name] = self._not_found(list(row), place)
                if doubts and not known and number >= PATIENCE:
                    break
            yield self._record(values, filled, place)
        for name, error in doubts.items():
            if not known or name not in known | self.names:
                raise error

    def _record(self, values: dict[str, Any], filled: set[str], place: str) -> Record:
        # A table of several kinds leaves the other kinds' cells empty, and may write an empty list as text.
        candidates = [(kind, names) for kind, names in self.kinds if names[-1] in filled]
        if len(candidates) > 1:
            candidates.sort(key=lambda item: not filled.issuperset(item[1]))
        for kind, names in candidates:
            if kind == "alpaca" and filled.isdisjoint((names[0], *INPUT_FIELDS)) and names[0] not in values:
                continue  # `output` and `response` are common names for other things
            try:
                record = BUILDERS[kind](values, names, place)
            except RecursionError:
                raise too_deep(place) from None
            if isinstance(record, Chat) and not record.messages:
                continue
            if isinstance(record, Tokens) and record.targets.all() and "text" in dict(candidates):
                continue  # the ids add nothing to the text, which is right for any tokenizer
            if not filled.isdisjoint(VERDICT_FIELDS) and isinstance(record, Chat | Completion):
                _require_good_answer(values, names, place)
            return record
        return Text([], kind="")


def _kinds(config: DataConfig) -> list[tuple[str, tuple[str, ...]]]:
    """Each kind's fields, of which the last is the one that is trained on. Earlier kinds are preferred."""
    pair = normal(config.prompt_field), normal(config.completion_field)
    kinds = [
        ("messages", (normal(config.messages_field),)),
        ("alpaca" if config.kind == "alpaca" else "completion", pair),
        ("sharegpt", ("conversations",)),
        ("alpaca", ("instruction", "output")),
        ("alpaca", ("instruction", "response")),
        ("input_ids", ("input_ids",)),
        ("text", (normal(config.text_field),)),
    ]
    return [(kind, names) for kind, names in kinds if all(names) and config.kind in (None, kind)]


def _is_column(value: Any) -> bool:
    return isinstance(value, dict) and bool(value) and all(key.isdigit() for key in value)


def _require_good_answer(values: dict[str, Any], names: tuple[str, ...], place: str) -> None:
    for name in VERDICT_FIELDS:
        if name not in names and normal(str(values.get(name))) == "false":
            raise StrettoError(
                f"{place}: {name!r} is false, which in preference data marks an answer that must not be "
                "learnt. Remove such records, or rename the field if it means something else."
            )


def _text(values: dict[str, Any], names: tuple[str, ...], place: str) -> Record:
    text = as_text(values[names[0]], names[0], place)
    if "instruction" in values and names[0] != "instruction" and _renders_unanswered(text, values):
        return Text([])
    return Text([text])


def _renders_unanswered(text: str, values: dict[str, Any]) -> bool:
    """Whether this is the text of an Alpaca record without an output, which would teach to stop at once."""
    outputs = [values[name] for name in ("output", "response") if name in values]
    instruction = str(values["instruction"] or "").strip()
    return bool(outputs and instruction) and all(map(is_empty, outputs)) and instruction in text


def _conversation(values: dict[str, Any], names: tuple[str, ...], place: str) -> Record:
    items = as_list(values[names[0]], names[0], place)
    is_sharegpt = bool(items) and is_message(items[0]) and bool(items[0].get("from"))
    return _chat("ShareGPT" if is_sharegpt else "messages", [], items, values, place)


def _completion(values: dict[str, Any], names: tuple[str, ...], place: str) -> Record:
    prompt, completion = (values.get(name) for name in names)
    context = _message_list(prompt, place)
    if context or isinstance(completion, list):
        context = context or (prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}])
        answers = _message_list(completion, place)
        if not answers and completion != "[]":  # as a CSV cell has no messages
            answers = [{"role": "assistant", "content": completion}]
        # Preference data often repeats the prompt in each of its conversations.
        if answers[: len(context)] == context:
            answers = answers[len(context) :]
        elif isinstance(prompt, str) and any(_asks(message, prompt) for message in answers):
            context = []
        return _chat("prompt and completion messages", context, answers, values, place)
    text = _question(values, names, place) if names[0] == "instruction" else as_text(prompt, names[0], place)
    if isinstance(system := _system(values, names), str):
        text = _paragraphs(as_text(system, "system", place), text)
    return Completion(text, as_text(completion, names[1], place))


def _asks(message: Any, question: str) -> bool:
    return isinstance(message, dict) and (message.get("role"), message.get("content")) == ("user", question)


def _system(values: dict[str, Any], used: tuple[str, ...] = ()) -> Any:
    for name in SYSTEM_FIELDS:
        if name in values and name not in used and not is_empty(values[name]):
            return values[name]
    return None


def _question(values: dict[str, Any], names: tuple[str, ...], place: str) -> str:
    """An instruction, and what it is about."""
    text = as_text(values.get(names[0]), names[0], place)
    for name in INPUT_FIELDS:
        if name not in names:
            text = _paragraphs(text, as_text(values.get(name), name, place))
    return text


def _message_list(value: Any, place: str) -> list[Any]:
    """The messages in a field that might as well hold text."""
    if isinstance(value, str) and not value.startswith("["):
        return []
    items = unquote(value, place)
    return items if isinstance(items, list) and items and is_message(unquote(items[0], place)) else []


def _paragraphs(first: str, second: str) -> str:
    return first if is_empty(second) else second if is_empty(first) else f"{first}\n\n{second}"


def _alpaca(values: dict[str, Any], names: tuple[str, ...], place: str) -> Record:
    question = _question(values, names, place)
    history = as_list(values.get("history"), "history", place)
    if not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise StrettoError(
            f"{place}: the field 'history' must be a list of [instruction, output] pairs, "
            f"not {history!r:.60}."
        )
    items = [
        {"role": role, "content": content}
        for pair in [*history, [question, as_text(values[names[1]], names[1], place)]]
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]
    return _chat("Alpaca", [], items, values, place)


def _chat(kind: str, context: list[Any], items: list[Any], values: dict[str, Any], place: str) -> Chat:
    """Of the answers, only those among `items` are trained on."""
    tools = []
    if "tools" in values and not is_empty(values["tools"]):
        tools = read_tools(values["tools"], place, bare=kind in ("ShareGPT", "Alpaca"))
    if not tools and "functions" in values and not is_empty(values["functions"]):
        tools = read_tools(values["functions"], place, bare=True)
    messages = read_messages([*context, *items], tools, place)
    if context:
        for message in messages[: len(read_messages(context, tools, place))]:
            if message["role"] == "assistant":
                message["train"] = False
    if messages and (given := _system(values)) is not None:
        system = read_messages([{"role": "system", "content": given}], tools, place)
        if messages[0]["role"] != "system":
            messages = system + messages
        elif system and system[0]["content"].strip() != messages[0]["content"].strip():
            raise StrettoError(
                f"{place}: the field 'system' and the conversation's system message differ. Remove one."
            )
    if tools and messages and _lists_tools(messages[0], tools):
        tools = []
    calls = (call for message in messages if "tool_calls" in message for call in message["tool_calls"])
    reordered = any(isinstance(call["function"]["arguments"], Struct) for call in calls)
    variables = _variables(values["chat_template_kwargs"], place) if "chat_template_kwargs" in values else {}
    return Chat(place, messages, tools or None, kind, REORDERED if reordered else "", variables)


def _lists_tools(message: Message, tools: list[Tool]) -> bool:
    """Whether a system message has the tools written out already, as in the Hermes data sets."""
    listed = message["content"].partition("<tools>")[2] if message["role"] == "system" else ""
    names = (function_of(tool).get("name") for tool in tools)
    return all(f'"{name}"' in listed or f"'{name}'" in listed for name in names)


def _variables(value: Any, place: str) -> dict[str, Any]:
    """What a record tells the chat template besides its messages, as TRL and vLLM name it."""
    given = unquote(value, place)
    if is_empty(given):
        return {}
    if not isinstance(given, dict):
        raise StrettoError(f"{place}: 'chat_template_kwargs' must be a JSON object, not {given!r:.60}.")
    return {name: value for name, value in given.items() if not is_empty(value)}


def _tokens(values: dict[str, Any], names: tuple[str, ...], place: str) -> Record:
    ids = _integers(values, "input_ids", place)
    targets, kept = np.ones(len(ids), bool), np.ones(len(ids), bool)
    for name in ("attention_mask", *MASKS, "labels"):
        column = _integers(values, name, place)
        if not len(column):
            continue
        if len(column) != len(ids):
            raise StrettoError(
                f"{place}: {name!r} has {len(column):,} values and 'input_ids' has {len(ids):,}. "
                "Give one for each id."
            )
        if name == "labels":
            targets &= column != IGNORED
            wrong = targets & kept & (column != ids)
            rule = f"Each label must be the id in the same position (not shifted), or {IGNORED}."
        else:
            (kept if name == "attention_mask" else targets)[column == 0] = False
            wrong, rule = (column != 0) & (column != 1), "A mask holds 0 and 1."
        if wrong.any():
            at = int(wrong.argmax())
            raise StrettoError(f"{place}: {name!r} has {column[at]} at position {at}. {rule}")
    return Tokens(place, ids[kept], targets[kept])


def _integers(values: dict[str, Any], name: str, place: str) -> np.ndarray:
    items = as_list(values.get(name), name, place)
    if len(items) > MAX_RECORD:
        raise too_large(place)
    if set(map(type, items)) <= ({int, float} if name in ("input_ids", "labels") else {int, float, bool}):
        array = np.array(items)
        if array.dtype != object and (np.abs(array) < 2**53).all() and (array == array // 1).all():
            return array.astype(np.int64)
    raise StrettoError(f"{place}: the field {name!r} must be a flat list of integers, not {items!r:.60}.")


BUILDERS = {
    "messages": _conversation,
    "completion": _completion,
    "text": _text,
    "sharegpt": _conversation,
    "alpaca": _alpaca,
    "input_ids": _tokens,
}
