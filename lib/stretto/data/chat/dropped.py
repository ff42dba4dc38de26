"""Notices what a chat template leaves out of a conversation, and says what to do about it."""

import json
import re
from typing import Any

from stretto.data.chat.dialect import CLOSE, OPEN
from stretto.data.chat.escapes import restore_breaks
from stretto.data.records.messages import REASONING, Message
from stretto.data.records.tools import Tool, function_of
from stretto.data.records.values import is_empty
from stretto.errors import StrettoError

THINK_TAGS = re.compile(f"{OPEN}|{CLOSE}")
REMEDIES = {
    "tools": "Describe them in the system message and remove the field 'tools'",
    "tool calls": "Write each call as text in its answer's 'content' and remove 'tool_calls'",
    "second tool call": "Give each call an answer of its own",
    "text beside the tool calls": "Remove that text",
    "reasoning": "Remove the reasoning",
    "text around the think tags": f"Give the reasoning as {REASONING!r} and only the answer as 'content'",
    **dict.fromkeys(["system", "developer"], "Move its text into the first 'user' message"),
    **dict.fromkeys(["tool", "ipython"], "Change its role to 'user'"),
}


def dropped(what: str, index: int | None = None, role: str = "") -> StrettoError:
    where = "" if index is None else f" of message {index + 1} ({role!r})"
    remedy = REMEDIES.get(what) or REMEDIES.get(role) or "Remove the record"
    return StrettoError(
        f"The chat template drops the {what}{where}, which would not be trained on. {remedy}, or set "
        "data.chat_template to a template that writes this (a file, or a model's hub id)."
    )


def shows(rendered: str, text: str) -> bool:
    """Whether all of the text is there, white space aside, as it is or quoted as in JSON or Python."""
    text = text.strip()
    if text in rendered:
        return True
    quoted = (json.dumps(text, ensure_ascii=False), json.dumps(text), repr(text))
    forms = [text, *(restore_breaks(form[1:-1]) for form in quoted)]
    squeezed = "".join(rendered.split())
    return any("".join(form.split()) in squeezed for form in forms)


def check_answer(answer: str, message: Message, index: int) -> None:
    """Refuses an `answer` that lacks part of the message that it was rendered from."""
    content, calls = message["content"], message.get("tool_calls", ())
    for number, call in enumerate(calls):
        if not all(shows(answer, text) for text in _strings(call["function"])):
            raise dropped("second tool call" if number else "tool calls", index, "assistant")
    if REASONING in message and not shows(answer, message[REASONING]):
        raise dropped("reasoning", index, "assistant")
    if not shows(answer, content):
        pieces = THINK_TAGS.split(content)
        lost = next((at for at, piece in enumerate(pieces) if not shows(answer, piece)), None)
        if lost is not None:
            what = "text beside the tool calls" if calls else "text"
            if lost < len(pieces) - 1:
                is_usual = len(pieces) == 3 and lost == 1
                what = "reasoning" if is_usual else "text around the think tags"
            raise dropped(what, index, "assistant")


def check_tools(prompt: str, tools: list[Tool]) -> None:
    if not all(shows(prompt, str(function_of(tool).get("name", ""))) for tool in tools):
        raise dropped("tools")


def _strings(value: Any) -> list[str]:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list):
        return [text for item in value for text in _strings(item)]
    return [value] if isinstance(value, str) else []


def stand_in(message: Message, index: int) -> Message:
    """A message of the same build, whose texts cannot turn up in a rendering by chance, as "7" could."""
    said = said_in(message)
    content = f"Xtext{index}x" if said.strip() else ""
    if said != message["content"]:
        content = f"{OPEN}Xinline{index}x{CLOSE}{content}"
    copy: Message = message | {"content": content}
    if REASONING in message:
        copy[REASONING] = f"Xthought{index}x"
    if "tool_calls" in message:
        copy["tool_calls"] = []
        for number, call in enumerate(message["tool_calls"]):
            arguments = {"key": f"Xvalue{index}x{number}x"} if call["function"]["arguments"] else {}
            function = {"name": f"Xcall{index}x{number}x", "arguments": arguments}
            copy["tool_calls"].append(call | {"function": function})
    return copy


def said_in(message: Message) -> str:
    """The content, bar an answer's reasoning."""
    content = message["content"]
    return content.rpartition(CLOSE)[2] if message["role"] == "assistant" and "<" in content else content


def build_of(message: Message) -> Any:
    """What `stand_in` keeps of a message, and so what decides whether a template writes its parts."""
    said = said_in(message)
    texts = is_empty(said), len(said) < len(message["content"])
    if len(message) == 2:
        return message["role"], texts
    calls = tuple(bool(call["function"]["arguments"]) for call in message.get("tool_calls", ()))
    return message["role"], texts, tuple(message), calls


def check_context(prompt: str, messages: list[Message], indices: range, every_role: bool) -> None:
    """Refuses a prompt that lacks the text of one of these messages.

    Templates may edit a real system message (to take out a switch such as /no_think) or an earlier answer, so
    those are looked for only with `every_role`, among stand-ins.
    """
    for index in indices:
        message = messages[index]
        role = message["role"]
        if role == "assistant" and every_role:
            # Earlier reasoning is dropped by design, and some templates take text beside a call for that.
            calls = message.get("tool_calls", ())
            check_answer(prompt, {"content": "" if calls else said_in(message), "tool_calls": calls}, index)
        elif (every_role or role in ("user", "tool", "ipython")) and not shows(prompt, message["content"]):
            raise dropped("text", index, role)
