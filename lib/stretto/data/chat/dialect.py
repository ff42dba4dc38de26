"""Finds out by trial how a chat template wants reasoning and tool calls, and hands them over that way."""

import hashlib
import itertools
import json
import re
from functools import cached_property
from typing import Any, NamedTuple

from stretto.data.chat.escapes import BREAK
from stretto.data.chat.template import Renderer
from stretto.data.records.messages import REASONING, REASONING_KEYS, Message
from stretto.data.records.tools import Tool, function_of, wrapped
from stretto.errors import StrettoError

QUESTION = {"role": "user", "content": "question"}
OPEN, CLOSE = "<think>", "</think>"
HIDDEN_CLOSE = f"</think{BREAK}>"
LEADING_THOUGHT = re.compile(rf"\s*{OPEN}(.*?){CLOSE}(.*)", re.DOTALL)
# Stand-ins for text, which no template holds.
THOUGHT, ANSWER, NAME, VALUE = "Xthought7", "Xanswer7", "Xname7", "Xvalue7"
THOUGHTS: dict[str, Any] = dict.fromkeys(REASONING_KEYS, THOUGHT)
CALL = {"id": "a1b2c3d4e", "type": "function", "function": {"name": NAME, "arguments": {"key": VALUE}}}
TOOL = {
    "name": NAME,
    "description": "d",
    "parameters": {"type": "object", "properties": {"key": {"type": "string", "description": "d"}}},
}
# Roles that only some models know, and what they are to the others.
USUAL_ROLES = {"developer": "system", "ipython": "tool"}
RESULT_TAG = "<tool_response>"
WRAPPED_RESULT = re.compile(rf"{RESULT_TAG}(.*)</tool_response>\s*", re.DOTALL)
SHORT_ID = re.compile(r"[A-Za-z0-9]{9}")


class CallForm(NamedTuple):
    null_content: bool  # an answer without text has null for its content
    flat: bool  # name and arguments are the call's own keys, and not under "function"
    quoted: bool  # the arguments are a string of JSON


class Dialect:
    def __init__(self, renderer: Renderer) -> None:
        self.renderer = renderer
        self._source = str(renderer.tokenizer.chat_template)

    def messages(self, messages: list[Message]) -> list[Message]:
        """The messages as the template wants them."""
        if self._needs_short_ids:
            messages = _with_short_ids(messages)
        return [message if message["role"] == "user" else self._message(message) for message in messages]

    def _message(self, message: Message) -> Message:
        role, content, reasoning = message["role"], message["content"], message.get(REASONING)
        if role == "tool" and (found := WRAPPED_RESULT.fullmatch(content)) and RESULT_TAG in self._source:
            return message | {"content": found[1].strip("\n")}  # the template writes these tags itself
        if role != "assistant":
            return message | {"role": USUAL_ROLES[role]} if role in self._unknown_roles else message
        if reasoning is None and "<" in content and CLOSE in content and self._wants_reasoning_apart:
            if found := LEADING_THOUGHT.match(content):
                reasoning, content = found[1].strip("\n"), found[2].lstrip("\n")
                message = message | {"content": content}
        elif reasoning is not None and not (
            self._reads_reasoning["tool_calls" in message] or self.thought_tags
        ):
            message = {key: value for key, value in message.items() if key != REASONING}
            message["content"], reasoning = _inline(reasoning, content), None
        if reasoning:
            message = message | dict.fromkeys(REASONING_KEYS, reasoning)
        return _in_form(message, self._call_form) if "tool_calls" in message else message

    def tools(self, tools: list[Tool]) -> list[Tool]:
        """The tools as they are, unless the template reads only the other of their two forms."""
        bare, nested = self._tool_forms
        if bare == nested:
            return tools
        return [function_of(tool) if bare else wrapped(tool) for tool in tools]

    @cached_property
    def strips_reasoning(self) -> bool:
        """Whether even the last answer loses all before its </think>, as under DeepSeek-R1's template."""
        rendered = self._try(content=_inline(THOUGHT, ANSWER))
        return ANSWER in rendered and THOUGHT not in rendered

    @cached_property
    def knows_reasoning(self) -> bool:
        """Whether reasoning is more to the template than any other text."""
        return self.strips_reasoning or self._reads_reasoning[False] or bool(self.thought_tags)

    @cached_property
    def thought_tags(self) -> tuple[str, str] | None:
        """The tags around reasoning, if the template has its own and writes them only before a call."""
        if self._reads_reasoning != (False, True):
            return None
        call, prompt = _in_form({"content": "", "tool_calls": [CALL]}, self._call_form), self._try()
        plain, reasoned = self._try(**call), self._try(**call, **THOUGHTS)
        after = plain.removeprefix(prompt)
        if not (reasoned.startswith(prompt) and reasoned.endswith(after)) or CLOSE in reasoned:
            return None
        opening, _, closing = reasoned.removeprefix(prompt).removesuffix(after).partition(THOUGHT)
        return opening, closing

    @cached_property
    def empty_thought(self) -> str:
        """What ends a prompt to turn reasoning off, if it has no think tags and is in no transcript."""
        try:
            prompt = self.renderer.render([QUESTION], None, prompt=True)
            transcript = self.renderer.render([QUESTION, {"role": "assistant", "content": ANSWER}], None)
        except StrettoError:
            return ""
        before = transcript.partition(ANSWER)[0]
        ending = prompt.removeprefix(before) if prompt.startswith(before) else ""
        return "" if OPEN in ending or CLOSE in ending or self._try().endswith(ending) else ending

    @cached_property
    def _unknown_roles(self) -> set[str]:
        """Those that it never names, and so would drop, or write although the model has not seen them."""
        return {role for role in USUAL_ROLES if not re.search(rf"""['"]{role}\\?['"]""", self._source)}

    @cached_property
    def _needs_short_ids(self) -> bool:
        """Whether it refuses a call unless its id has nine letters and digits, as Mistral's do."""
        short, long = (
            self._try(**_in_form({"content": "", "tool_calls": [call]}, self._call_form))
            for call in (CALL, CALL | {"id": "call_0123456789abcdef"})
        )
        return bool(short) and not long

    @cached_property
    def _reads_reasoning(self) -> tuple[bool, bool]:
        """Whether it writes the field of an answer, and of one that calls a tool."""
        call = _in_form({"content": "", "tool_calls": [CALL]}, self._call_form)
        return THOUGHT in self._with_reasoning, THOUGHT in self._try(**call, **THOUGHTS)

    @cached_property
    def _wants_reasoning_apart(self) -> bool:
        """Whether think tags in the content would come out otherwise than the field, white space aside."""
        if self.thought_tags:
            return True
        inline = self._try(content=_inline(THOUGHT, ANSWER))
        return self._reads_reasoning[False] and "".join(inline.split()) != "".join(
            self._with_reasoning.split()
        )

    @cached_property
    def _with_reasoning(self) -> str:
        return self._try(content=ANSWER, **THOUGHTS)

    @cached_property
    def _call_form(self) -> CallForm:
        forms = [CallForm(*flags) for flags in itertools.product([False, True], repeat=3)]

        def faults(form: CallForm) -> tuple[bool, ...]:
            rendered = self._try(**_in_form({"content": "", "tool_calls": [CALL]}, form))
            is_garbled = f"'key': '{VALUE}'" in rendered or '\\"key\\"' in rendered
            return NAME not in rendered, VALUE not in rendered, is_garbled

        return min(forms, key=faults)

    @cached_property
    def _tool_forms(self) -> tuple[bool, bool]:
        return NAME in self._try([TOOL]), NAME in self._try([wrapped(TOOL)])

    def _try(self, tools: list[Tool] | None = None, **answer: Any) -> str:
        """A question with this answer, or else with a prompt; nothing if the template refuses it."""
        messages = [QUESTION, {"role": "assistant", **answer}] if answer else [QUESTION]
        if "tool_calls" in answer and isinstance(self.renderer.tokenizer.chat_template, dict):
            tools = [wrapped(TOOL | {"name": "other"})]  # which selects the template for tools
        try:
            return self.renderer.render(messages, tools, prompt=not answer, thinking=True)
        except StrettoError:
            return ""


def has_reasoning(message: Message) -> bool:
    """In a field of its own, or before a </think> in the content."""
    content = message["content"] or ""
    if "<" in content and content.rpartition(CLOSE)[0].replace(OPEN, "").strip():
        return True
    return REASONING in message


def _inline(reasoning: str, content: str) -> str:
    thought = reasoning.strip("\n")
    return f"{OPEN}\n{thought}\n{CLOSE}\n\n{content}"


def _with_short_ids(messages: list[Message]) -> list[Message]:
    """Calls and their results, with ids of nine characters. Results without one go by the calls' order."""
    result: list[Message] = []
    waiting: list[str] = []
    for index, message in enumerate(messages):
        if "tool_calls" in message:
            seed = f"{messages[index - 1]['content']} {index}"
            calls = [
                call | {"id": _short_id(call.get("id") or f"{seed} {number}")}
                for number, call in enumerate(message["tool_calls"])
            ]
            waiting = [call["id"] for call in reversed(calls)]
            result.append(message | {"tool_calls": calls})
        elif message["role"] in ("tool", "ipython") and (waiting or "tool_call_id" in message):
            in_order = waiting.pop() if waiting else None
            result.append(message | {"tool_call_id": _short_id(message.get("tool_call_id", in_order))})
        else:
            result.append(message)
    return result


def _short_id(given: object) -> str:
    text = str(given)
    return text if SHORT_ID.fullmatch(text) else hashlib.sha256(ascii(text).encode()).hexdigest()[:9]


def _in_form(message: Message, form: CallForm) -> Message:
    calls = []
    for call in message["tool_calls"]:
        function = call["function"]
        if form.quoted:
            function = function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}
        others = {key: value for key, value in call.items() if key != "function"}
        calls.append(others | (function if form.flat else {"function": function}))
    content = None if form.null_content and not message["content"] else message["content"]
    return message | {"content": content, "tool_calls": calls}
