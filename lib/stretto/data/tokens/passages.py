"""Turns each record into text for the tokenizer, with the characters that are trained on."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from stretto.data.chat.turns import ChatTemplate, is_trained
from stretto.data.records.fields import Chat, Completion, Record, Text, Tokens
from stretto.data.tokens.tokenizer import Tokenizer
from stretto.errors import StrettoError

PART = 2**13  # characters that one of the tokenizer's threads takes at a time
# Where to cut text, best first. No tokenizer of a GPT joins a word to the space that follows it.
CUTS = (re.compile(r".*\w(?= \w)", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL))
LEAD = "a"  # stands before a part that continues a text, as tokenizers treat a text's start specially


class Passage(NamedTuple):
    """Text for the tokenizer, and how its ids join the file."""

    text: str
    start: bool  # the tokenizer's start ids go before it
    end: bool  # the end token goes after it
    spans: list[tuple[int, int]] | None = None  # the characters to train on; None for plain text
    lead: bool = False  # the text begins with LEAD, whose ids are dropped
    escaped: bool = False  # the text comes from a chat template


def passages_of(
    record: Record, tokenizer: Tokenizer, template: ChatTemplate | None
) -> Iterable[Passage | Tokens]:
    """Nothing, if the record has nothing to train on."""
    if isinstance(record, Text):
        return _text(record.parts, tokenizer)
    if isinstance(record, Completion):
        return _completion(record, tokenizer)
    if isinstance(record, Tokens):
        return _tokens(record, tokenizer)
    if template is not None:
        documents = template.documents(record)
        return [Passage(marked.text, False, False, marked.spans, False, True) for marked in documents]
    if record.kind == "Alpaca" and not record.tools:
        return _instructions(record, tokenizer)
    raise StrettoError(
        f"{record.place} is a conversation, but the tokenizer has no chat template. Use an instruct model, "
        "or set data.chat_template to a file that holds a template, or to the hub id of a chat model."
    )


def _without_end(text: str, tokenizer: Tokenizer) -> str:
    """The end token will be added, so text that has it already loses its own."""
    stripped = text.rstrip()
    return stripped.removesuffix(tokenizer.end_text) if stripped.endswith(tokenizer.end_text) else text


def _needs_start(text: str, tokenizer: Tokenizer) -> bool:
    return not text.startswith(tokenizer.start_text)


def _text(parts: Iterable[str], tokenizer: Tokenizer) -> Iterator[Passage]:
    """Cuts a text where that does not change its tokens, so that threads can share it."""

    def passage(text: str, last: bool) -> Passage:
        lead = not first and text[:1].isspace()
        return Passage(LEAD * lead + text, first and _needs_start(text, tokenizer), last, lead=lead)

    first, rest = True, ""
    for part in parts:
        text, at = rest + part, 0
        body = len(_without_end(text, tokenizer))
        while len(text) - at > PART:
            found = (cut.match(text, at, at + PART) for cut in CUTS)
            stop = next((match.end() for match in found if match), at + PART)
            if stop > body:
                break  # the cut would hide an end token from the check below
            yield passage(text[at:stop], last=False)
            first, at = False, stop
        rest = text[at:]
    rest = _without_end(rest, tokenizer)
    if rest.removeprefix(tokenizer.start_text).strip() or not first:
        yield passage(rest, last=True)


def _completion(record: Completion, tokenizer: Tokenizer) -> list[Passage]:
    completion = _without_end(record.completion, tokenizer)
    if not completion.strip():
        return []
    text = record.prompt + completion
    return [Passage(text, _needs_start(text, tokenizer), True, [(len(record.prompt), len(text))])]


def _instructions(chat: Chat, tokenizer: Tokenizer) -> list[Passage]:
    """Alpaca's records, for a tokenizer that has no chat template."""
    text, spans = "", []
    for index, message in enumerate(chat.messages):
        if message["role"] == "system":
            text += f"{message['content']}\n\n"
        elif message["role"] == "user":
            text += f"### Instruction:\n{message['content']}\n\n### Response:\n"
        else:
            answer = _without_end(message["content"], tokenizer) + tokenizer.end_text
            if is_trained(message, index):
                spans.append((len(text), len(text) + len(answer)))
            text += f"{answer}\n\n"
    return [Passage(text[: spans[-1][1]], _needs_start(text, tokenizer), False, spans)] if spans else []


def _tokens(record: Tokens, tokenizer: Tokenizer) -> list[Tokens]:
    outside = (record.ids < 0) | (record.ids >= tokenizer.vocab_size)
    if outside.any():
        raise StrettoError(
            f"{record.place}: 'input_ids' holds {record.ids[np.argmax(outside)]}, but the tokenizer's ids "
            f"are 0 to {tokenizer.vocab_size - 1:,}. Set data.tokenizer to the one that made these ids."
        )
    return [record] if record.targets[1:].any() else []
