"""Brings messages into one form, whether OpenAI's API, ShareGPT or a table wrote them.

A message then has a `role` and a string `content`. If it has them, its reasoning is under REASONING, its
calls are under `tool_calls`, and `"train": False` marks an answer that is only context. No value is empty
but the content.
"""

import json
from typing import Any

from stretto.data.records.tools import Tool, read_calls
from stretto.data.records.values import (
    MAX_RECORD,
    as_flag,
    as_structs,
    as_text,
    is_empty,
    normal,
    too_large,
    unquote,
)
from stretto.errors import StrettoError

type Message = dict[str, Any]

MAX_MESSAGES = 1000  # a template may be rendered up to each answer, which takes time by the square
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
CALLERS = ("function_call", "tool_call")  # roles whose content is a call
OTHER_ROLE_NAMES = {
    **dict.fromkeys(["human", "prompter"], "user"),
    **dict.fromkeys(["gpt", "chatgpt", "bard", "bing", "model", "bot", "ai", *CALLERS], "assistant"),
    **dict.fromkeys(["observation", "function", "function_response", "tool_response"], "tool"),
}
REASONING = "reasoning_content"
REASONING_KEYS = (REASONING, "thinking", "reasoning")
# Keys that say whether an answer is trained on, each with the value that means yes.
TRAIN_KEYS = {"weight": True, "train": True, "training": True, "loss": True, "masked": False}
TEXT_PARTS = ("text", "input_text", "output_text")


def read_messages(items: list[Any], tools: list[Tool], place: str) -> list[Message]:
    if len(items) > MAX_MESSAGES:
        raise StrettoError(
            f"{place}: a conversation may hold at most {MAX_MESSAGES:,} messages, and this one has "
            f"{len(items):,}. Split it."
        )
    if items and _shows_table(items[0]):
        items = as_structs(items)
    messages, size = [], 0
    for item in items:
        message = _message(item, tools, place)
        size += len(message["content"])
        if message["role"] not in ("system", "developer") or not is_empty(message["content"]):
            messages.append(message)
    if size > MAX_RECORD:
        raise too_large(place)
    return messages


def _shows_table(item: Any) -> bool:
    """Only a table gives a question a null for its calls. The calls' arguments have then gained nulls too."""
    return type(item) is dict and item.get("tool_calls", ()) is None and item.get("role") != "assistant"


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and any(normal(str(key)) in ("role", "from") for key in value)


def is_blank(message: Message) -> bool:
    return is_empty(message["content"]) and "tool_calls" not in message and REASONING not in message


def _message(given: Any, tools: list[Tool], place: str) -> Message:
    if isinstance(given, dict) and len(given) == 2 and given.get("role") in ROLES:  # as most messages are
        content = given.get("content")
        if isinstance(content, str):
            return {"role": given["role"], "content": as_text(content, "content", place)}
    fields = unquote(given, place)
    if not is_message(fields):
        raise StrettoError(
            f"{place}: each message needs a 'role' and a 'content', or a 'from' and a 'value', "
            f"unlike {given!r:.80}."
        )
    values = {normal(str(key)): value for key, value in fields.items()}
    has_content = "content" in values or "value" in values
    content, value = values.pop("content", None), values.pop("value", None)
    content = value if is_empty(content) and value is not None else content
    others = {key: value for key, value in values.items() if not is_empty(value)}

    speaker = normal(as_text(_take(others, "role", "from"), "role", place)).replace("-", "_")
    role = OTHER_ROLE_NAMES.get(speaker, speaker)
    if role not in ROLES:
        raise StrettoError(f"{place}: the role {speaker!r} is unknown. Use one of {', '.join(ROLES)}.")
    calls = _take(others, "tool_calls", "function_call")
    if speaker in CALLERS and calls is None:
        calls, content = content, None
    if role == "assistant" and isinstance(content, list) and (thoughts := list(filter(_is_thought, content))):
        others[REASONING] = "".join(_content(part.get("thinking"), role, place) for part in thoughts)
        content = [part for part in content if not _is_thought(part)]
    message: Message = {"role": role, "content": _content(content, role, place)}
    if refusal := as_text(others.pop("refusal", None), "refusal", place):
        message["content"] += refusal
    if reasoning := as_text(_take(others, *REASONING_KEYS), REASONING, place):
        message[REASONING] = reasoning
    if calls is not None and (calls := read_calls(calls, tools, place)):
        message["tool_calls"] = calls
    flags = {key: others.pop(key) for key in TRAIN_KEYS if key in others}
    if role == "assistant" and any(as_flag(flags[key], key, place) != TRAIN_KEYS[key] for key in flags):
        message["train"] = False
    if not has_content and is_blank(message) and others.keys() - {"name", "id", "tool_call_id"}:
        raise StrettoError(f"{place}: each message needs its text under 'content', unlike {given!r:.80}.")
    return others | message


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "thinking"


def _take(values: dict[str, Any], *names: str) -> Any:
    """Removes all of these synonyms, and returns the value of the first."""
    found = [values.pop(name) for name in names if name in values]
    return found[0] if found else None


def _content(value: Any, role: str, place: str) -> str:
    if type(value) in (str, int) or is_empty(value):
        return as_text(value, "content", place)
    parts = value if isinstance(value, list) else [value]
    if all(isinstance(part, dict) and part.get("type") in TEXT_PARTS for part in parts):
        return "".join(as_text(part.get("text"), "text", place) for part in parts)
    kinds = [str(part.get("type")) for part in parts if isinstance(part, dict) and part.get("type")]
    others = [kind for kind in kinds if kind not in TEXT_PARTS]
    is_media = any(word in kind for kind in others for word in ("image", "audio", "video", "file"))
    if role in ("tool", "ipython") and not is_media:  # a tool may return any JSON value
        return as_text(json.dumps(value, ensure_ascii=False, default=str), "content", place)
    if others:
        raise StrettoError(
            f"{place}: a message has a part of type {others[0]!r:.40}, and only text can be trained on. "
            "Remove that part, or the record."
        )
    raise StrettoError(
        f"{place}: the field 'content' must be a string or a list of text parts, not {value!r:.60}."
    )
