"""Finds the assistant's words in a rendered conversation, for any chat template.

An answer is what the template adds to the prompt that generation would have been given. That needs no
`{% generation %}` marks, and training sees exactly the context that inference will.
"""

from dataclasses import dataclass
from functools import cached_property
from os.path import commonprefix
from typing import Any

from stretto.data.records import MAX_RECORD, Chat, Message
from stretto.errors import StrettoError

QUESTION = {"role": "user", "content": "question"}


@dataclass
class Marked:
    """A document's text, and the ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        """`tokenizer` is one of transformers' that has a template."""
        self.tokenizer = tokenizer
        self.eos = tokenizer.eos_token
        added = (token.content for token in tokenizer.added_tokens_decoder.values())
        self.markers = tuple(marker for marker in added if marker.strip())

    def prompt(self, messages: list[Message], tools: list[Any] | None = None) -> str:
        """The text after which the assistant answers `messages`."""
        return self._render(messages, tools, prompt=True)

    def _render(self, messages: list[Message], tools: list[Any] | None = None, prompt: bool = False) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=prompt, tokenize=False
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise StrettoError(f"The tokenizer's chat template failed: {error}") from None

    @cached_property
    def turn_end(self) -> str | None:
        """The token that closes an answer, if the template writes one."""
        answer = {"role": "assistant", "content": "\N{SNOWMAN}"}
        after = self._render([QUESTION, answer]).rpartition(answer["content"])[2]
        written = (marker for marker in self.markers if marker in after)
        return min(written, key=lambda marker: (after.index(marker), -len(marker)), default=None)

    def documents(self, chat: Chat) -> list[Marked]:
        """One document as a rule; a further one wherever the template rewrites what came before."""
        documents: list[Marked] = []
        for index, message in enumerate(chat.messages):
            # Nothing prompts an opening greeting, and a weight of 0 marks an answer as context only.
            if message["role"] != "assistant" or index == 0 or message.get("weight") == 0:
                continue
            try:
                prompt, answer = self._turn(chat.messages[:index], message, chat.tools)
            except StrettoError as error:
                raise StrettoError(f"{chat.place}, up to message {index + 1}: {error}") from None
            earlier = documents.pop().spans if documents and prompt.startswith(documents[-1].text) else []
            documents.append(Marked(prompt + answer, [*earlier, (len(prompt), len(prompt) + len(answer))]))
            if sum(len(document.text) for document in documents) > 2 * MAX_RECORD:
                raise StrettoError(
                    f"{chat.place}: the chat template rewrites earlier turns, so each answer needs its own "
                    f"copy of them, and these come to more than {2 * MAX_RECORD:,} characters. Split it."
                )
        return documents

    def _turn(self, history: list[Message], message: Message, tools: list[Any] | None) -> tuple[str, str]:
        prompt, transcript = self.prompt(history, tools), self._render([*history, message], tools)
        if transcript.startswith(prompt):
            return prompt, self._close(transcript[len(prompt) :])
        # Either the answer changed how the history is written (Mistral then drops the system message), or
        # the prompt has a lead-in that transcripts lack (an opened <think>). A bare exchange shows which.
        bare_prompt, bare = self.prompt([QUESTION], tools), self._render([QUESTION, message], tools)
        shared = len(commonprefix([bare_prompt, bare]))  # noqa: RUF071 (these are not paths)
        if QUESTION["content"] in bare_prompt[shared:]:
            raise StrettoError(
                "The tokenizer's chat template writes a question differently once it is answered, so the "
                "answer's start cannot be found. Give the data as prompt and completion instead."
            )
        return prompt.removesuffix(bare_prompt[shared:]), self._close(bare[shared:])

    def _close(self, answer: str) -> str:
        """The answer up to the token at which generation stops; what follows that is never generated."""
        if self.turn_end and self.turn_end in answer:
            return answer[: answer.rindex(self.turn_end) + len(self.turn_end)]
        answer = answer.rstrip()
        return answer if self.turn_end and answer.endswith(self.markers) else answer + self.eos
