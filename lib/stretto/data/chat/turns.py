"""Finds the assistant's words in a rendered conversation, for any chat template.

An answer is what the template adds to the prompt that generation would have been given. That needs no
`{% generation %}` marks, and training sees exactly the context that inference will.
"""

import datetime
from functools import cached_property, lru_cache, partial
from typing import Any

from stretto.data.chat.dialect import (
    ANSWER,
    CLOSE,
    HIDDEN_CLOSE,
    OPEN,
    QUESTION,
    TOOL,
    Dialect,
    has_reasoning,
)
from stretto.data.chat.dropped import build_of, check_answer, check_context, check_tools, stand_in
from stretto.data.chat.escapes import Escaper, restore_breaks
from stretto.data.chat.frames import Frame, Marked, placeholders
from stretto.data.chat.template import Renderer
from stretto.data.records.fields import Chat
from stretto.data.records.messages import REASONING, Message, is_blank
from stretto.data.records.tools import Tool, wrapped
from stretto.data.records.values import MAX_RECORD, is_empty, too_deep
from stretto.errors import StrettoError
from stretto.runtime.strings import common_prefix

BUILDS = 2**14  # how many builds of conversation are remembered as checked
FRAMES = 2**8  # how many orders of roles have their frame remembered


def is_trained(message: Message, index: int) -> bool:
    # Nothing prompts an opening greeting.
    return message["role"] == "assistant" and index > 0 and "train" not in message and not is_blank(message)


class ChatTemplate:
    """The text that it returns is escaped, and is for `Tokenizer.encode_marked`."""

    def __init__(self, tokenizer: Any, today: datetime.date | None = None) -> None:
        """`tokenizer` is one of transformers' that has a template, which takes `today` for the date."""
        self.tokenizer = tokenizer
        self.renderer = Renderer(tokenizer, today or datetime.date.today())
        self.dialect = Dialect(self.renderer)
        self.eos = tokenizer.eos_token
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self.markers = tuple(marker for marker in added if marker.strip())
        self._checked: set[Any] = set()
        self._frame = lru_cache(FRAMES)(self._learn_frame)

    def prompt(self, messages: list[Message]) -> str:
        """The text after which the assistant answers `messages`."""
        return self.renderer.render([self._escape(message) for message in messages], None, prompt=True)

    @cached_property
    def turn_end(self) -> str | None:
        """The token that closes an answer, if the template writes one."""
        answer = {"role": "assistant", "content": ANSWER}
        after = self.renderer.render([QUESTION, answer], None).rpartition(ANSWER)[2]
        written = (marker for marker in self.markers if marker in after)
        return min(written, key=lambda marker: (after.index(marker), -len(marker)), default=None)

    @cached_property
    def control_tokens(self) -> frozenset[str]:
        """Those that only the template may write: the special tokens, and any others that mark its turns."""
        exchange = [QUESTION, {"role": "assistant", "content": ANSWER}, QUESTION]
        plain = ""
        # A template's own system message may mention any token, so it is replaced where that is allowed.
        for messages in ([{"role": "system", "content": "system"}, *exchange], exchange):
            try:
                plain = plain or self.renderer.render(messages, None, prompt=True)
            except StrettoError:
                continue
        return frozenset(
            token.content
            for token in self.tokenizer.added_tokens_decoder.values()
            if token.content.strip()
            and (token.special or (token.content in plain and _could_mark_turns(token.content)))
        )

    @cached_property
    def _escapers(self) -> tuple[Escaper, Escaper]:
        """For answers, whose think tags are meant as tokens, and for all else."""
        return Escaper(self.control_tokens - {OPEN, CLOSE}), Escaper(self.control_tokens)

    def _escape(self, message: Message) -> Message:
        escape = self._escapers[message["role"] != "assistant"].escape
        if len(message) == 2:
            return {"role": message["role"], "content": escape(message["content"])}
        return {key: value if key == "role" else escape(value) for key, value in message.items()}

    def documents(self, chat: Chat) -> list[Marked]:
        """One document as a rule; a further one wherever the template rewrites what came before."""
        try:
            messages = [self._escape(message) for message in chat.messages]
            is_plain = not (chat.tools or chat.variables) and messages == chat.messages
            if is_plain and (document := self._framed(messages)):
                return [document]
            tools = self._escapers[1].escape(chat.tools) if chat.tools else None
            variables = self._escapers[1].escape(chat.variables) if chat.variables else {}
            build = (tools is not None, tuple(variables), *map(build_of, messages))
            escaped = (messages, tools, variables) != (chat.messages, chat.tools, chat.variables)
            documents = self._documents(messages, tools, variables, escaped=escaped)
            if build not in self._checked:
                # The real texts were found, but a short one might have been there by chance.
                stand_ins = [stand_in(message, index) for index, message in enumerate(messages)]
                self._documents(stand_ins, tools and [wrapped(TOOL)], variables, every_role=True)
                if len(self._checked) >= BUILDS:
                    self._checked.clear()
                self._checked.add(build)
        except RecursionError:
            raise too_deep(chat.place) from None
        except _TurnError as error:
            raise StrettoError(f"{chat.place}, up to message {error.args[0] + 1}: {error.args[1]}") from None
        except StrettoError as error:
            raise StrettoError(f"{chat.place}: {error}") from None
        return documents

    def _framed(self, messages: list[Message]) -> Marked | None:
        """The document from one rendering, if that shows that the template wrote just its usual frame."""
        if any(len(message) > 2 or is_empty(message["content"]) for message in messages):
            return None
        if not (frame := self._frame(tuple(message["role"] for message in messages))):
            return None
        texts = "".join(message["content"] for message in messages)
        if any(sought in texts for sought in (OPEN, CLOSE, *self.renderer.sought)):
            return None
        return self._confirmed(frame, messages)

    def _learn_frame(self, roles: tuple[str, ...]) -> Frame | None:
        messages = placeholders(roles)
        try:
            documents = self._documents(messages, None, {}, every_role=True)
        except (StrettoError, _TurnError):
            return None  # the real conversation will get the error
        frame = Frame.of(documents[0], messages) if len(documents) == 1 else None
        return frame if frame and self._confirmed(frame, messages) else None

    def _confirmed(self, frame: Frame, messages: list[Message]) -> Marked | None:
        document = frame.fill(messages)
        try:
            transcript = self.renderer.render(self.dialect.messages(messages), None)
        except StrettoError:
            return None
        return document if transcript.startswith(document.text) else None

    def _documents(
        self,
        messages: list[Message],
        tools: list[Tool] | None,
        variables: dict[str, Any],
        escaped: bool = False,
        every_role: bool = False,
    ) -> list[Marked]:
        adapted = self.dialect.messages(messages)
        given_tools = self.dialect.tools(tools) if tools else None
        documents: list[Marked] = []
        size = unchecked = 0
        for index, message in enumerate(messages):
            if not is_trained(message, index):
                continue
            try:
                prompt, answer = self._turn(adapted[:index], adapted[index], given_tools, variables)
            except StrettoError as error:
                raise _TurnError(index, error) from None
            if escaped:
                prompt, answer = restore_breaks(prompt), restore_breaks(answer)
            check_answer(answer, message, index)
            if tools and not documents:
                check_tools(prompt, tools)
            earlier = Marked("", [])
            if documents and prompt.startswith(documents[-1].text):
                earlier = documents.pop()
            check_context(prompt[len(earlier.text) :], messages, range(unchecked, index), every_role)
            unchecked = index + 1
            earlier.spans.append((len(prompt), len(prompt) + len(answer)))
            documents.append(Marked(prompt + answer, earlier.spans))
            size += len(prompt) + len(answer) - len(earlier.text)
            if size > 2 * MAX_RECORD:
                raise StrettoError(
                    "the chat template rewrites earlier turns, so each answer needs its own copy of them, "
                    f"and these come to more than {2 * MAX_RECORD:,} characters. Split it."
                )
        return documents

    def _turn(
        self, history: list[Message], message: Message, tools: list[Tool] | None, variables: dict[str, Any]
    ) -> tuple[str, str]:
        """The prompt before an answer, and the answer."""
        thinking, content = has_reasoning(message), message["content"] or ""
        hide = "<" in content and CLOSE in content and self.dialect.strips_reasoning
        if hide:
            message = message | {"content": content.replace(CLOSE, HIDDEN_CLOSE)}
        switch = (thinking or hide) and (REASONING in message or self.dialect.knows_reasoning)
        prompt, shared, answer = self._split(history, message, tools, switch, variables)
        if not thinking and not hide:
            return shared, self._close(answer)
        if (tags := self.dialect.thought_tags) and REASONING in message and "tool_calls" not in message:
            answer = tags[0] + message[REASONING] + tags[1] + answer
        elif prompt.rstrip().endswith(OPEN):
            shared, answer = prompt, _after_opening(prompt, shared, answer, hide)
        elif prompt.rstrip().endswith(CLOSE) and (OPEN in content or CLOSE not in content):
            raise StrettoError(
                "The chat template's prompt closes the reasoning, so the answer's own could never be "
                "generated. Remove the reasoning, or set data.chat_template to a reasoning model's template."
            )
        return shared, self._close(answer.replace(HIDDEN_CLOSE, CLOSE) if hide else answer)

    def _split(
        self,
        history: list[Message],
        message: Message,
        tools: list[Tool] | None,
        thinking: bool,
        variables: dict[str, Any],
    ) -> tuple[str, str, str]:
        """The generation prompt, as much of it as a transcript has too, and what follows there."""
        render = partial(self.renderer.render, variables=variables) if variables else self.renderer.render
        prompt = render(history, tools, True, thinking)
        transcript = render([*history, message], tools, False, thinking)
        if transcript.startswith(prompt):
            return prompt, prompt, transcript[len(prompt) :]
        if transcript.startswith(bare_prompt := prompt.removesuffix(self.dialect.empty_thought)):
            return prompt, prompt, transcript[len(bare_prompt) :]
        # Either the answer changed how the history is written (Mistral then drops the system message), or
        # the prompt has a lead-in that transcripts lack (an opened <think>). A bare exchange shows which.
        bare_prompt = render([QUESTION], tools, True, thinking)
        bare = render([QUESTION, message], tools, False, thinking)
        shared = len(common_prefix([bare_prompt, bare]))
        if QUESTION["content"] in bare_prompt[shared:]:
            if tools:  # some write the tools only before an unanswered question
                bare_prompt, bare = render([QUESTION], None, True), render([QUESTION, message], None)
                shared = len(common_prefix([bare_prompt, bare]))
            if QUESTION["content"] in bare_prompt[shared:]:
                raise StrettoError(
                    "The tokenizer's chat template writes a question differently once it is answered, so the "
                    "answer's start cannot be found. Give the data as prompt and completion strings instead."
                )
        text = (message["content"] or "").strip()
        if text and shared < len(bare_prompt) and 0 <= bare.rfind(text) < shared:
            shared = bare.rfind(text)  # the answer happens to begin like the lead-in
        return prompt, prompt.removesuffix(bare_prompt[shared:]), bare[shared:]

    def _close(self, answer: str) -> str:
        """The answer up to the token at which generation stops; what follows that is never generated."""
        if self.turn_end and (at := answer.rfind(self.turn_end)) >= 0:
            return answer[: at + len(self.turn_end)]
        answer = answer.rstrip()
        return answer if self.turn_end and answer.endswith(self.markers) else answer + self.eos


class _TurnError(Exception):
    """The index of the answer that could not be rendered, and the cause."""


def _could_mark_turns(token: str) -> bool:
    return token not in (OPEN, CLOSE) and not token.strip().isalnum()


def _after_opening(prompt: str, shared: str, answer: str, hidden: bool) -> str:
    """An answer as it follows a prompt that has opened its reasoning already."""
    opening = prompt.rindex(OPEN)
    if shared != prompt:
        answer = shared[opening:] + answer
    if hidden and answer.lstrip().startswith(CLOSE):  # the template's own, for reasoning that it expects gone
        answer = answer.lstrip().removeprefix(CLOSE)
    if answer.lstrip().startswith(OPEN):
        answer = answer.lstrip().removeprefix(OPEN).removeprefix(prompt[opening + len(OPEN) :])
    return answer
