"""Tokenises records into one long file of documents, a batch at a time so that memory stays flat."""

import datetime
import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stretto.data.chat import Marked
from stretto.data.records import Chat, Completion, Record, Text
from stretto.data.tokenizer import Ids, Tokenizer
from stretto.errors import StrettoError

TOKEN = np.dtype("<u4")
MASKED = 1 << 31  # set in a token that is not a target
DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("whole", "<i8")])  # whole: 1 to avoid cutting it

PART = 2**13  # characters that one of the tokenizer's threads takes at a time
BATCH = 2**20  # characters handed to the tokenizer at a time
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


def write_documents(
    records: Iterable[Record], tokenizer: Tokenizer, folder: Path, *, today: datetime.date | None = None
) -> dict[str, Any]:
    """Writes tokens.bin and documents.bin, and returns their description. Chat templates see `today`."""
    counts = Counter(records=0, unused=0)
    digests = hashlib.sha256(), hashlib.sha256()
    position = start = 0
    with (folder / "tokens.bin").open("wb") as token_file, (folder / "documents.bin").open("wb") as index:
        for passages, arrays in _encoded(_batches(_passages(records, tokenizer, counts)), tokenizer):
            documents = []
            for passage, array in zip(passages, arrays, strict=True):
                position += len(array)
                if passage.end or passage.spans:
                    documents.append((start, position, passage.spans is not None))
                    start = position
            contents = np.concatenate(arrays).tobytes(), np.array(documents, DOCUMENT).tobytes()
            for file, digest, content in zip((token_file, index), digests, contents, strict=True):
                file.write(content)
                digest.update(content)
    if not position:
        raise StrettoError(
            f"There is nothing to learn in the {counts['records']:,} records: every token is masked. "
            "A record needs text, or a conversation in which an 'assistant' message answers another."
        )
    return {**counts, "sha256": [digest.hexdigest() for digest in digests]}


def describe_records(meta: dict[str, Any]) -> list[str]:
    """The summary's notes on what `write_documents` read and left out."""
    return [f"{meta['unused']:,} records left out as blank or unanswered"] if meta["unused"] else []


def _passages(records: Iterable[Record], tokenizer: Tokenizer, counts: Counter[str]) -> Iterator[Passage]:
    for record in records:
        used = False
        for passage in _record_passages(record, tokenizer):
            used = True
            yield passage
        counts["records"] += 1
        counts["unused"] += not used


def _record_passages(record: Record, tokenizer: Tokenizer) -> Iterable[Passage]:
    if isinstance(record, Text):
        return _text_passages(record.parts)
    if isinstance(record, Completion):
        text = record.prompt + record.completion
        return [Passage(text, True, True, [(len(record.prompt), len(text))])] if text.strip() else []
    return [Passage(marked.text, False, False, marked.spans) for marked in _render(record, tokenizer)]


def _render(chat: Chat, tokenizer: Tokenizer) -> list[Marked]:
    if tokenizer.template is None:
        raise StrettoError(
            f"{chat.place} is a conversation, but the tokenizer has no chat template. Use an instruct model, "
            "or set data.tokenizer to one that has a template."
        )
    return tokenizer.template.documents(chat)


def _text_passages(parts: Iterable[str]) -> Iterator[Passage]:
    """Cuts a text where that does not change its tokens, so that threads can share it."""

    def passage(text: str, last: bool) -> Passage:
        lead = not first and text[0].isspace()
        return Passage(LEAD * lead + text, first, last, lead=lead)

    first, rest = True, ""
    for part in parts:
        text, at = rest + part, 0
        while len(text) - at > PART:
            found = (cut.match(text, at, at + PART) for cut in CUTS)
            stop = next((match.end() for match in found if match), at + PART)
            yield passage(text[at:stop], last=False)
            first, at = False, stop
        rest = text[at:]
    if rest.strip() or not first:
        yield passage(rest, last=True)


def _batches(passages: Iterable[Passage]) -> Iterator[list[Passage]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.text) + 32  # tiny records cost more memory than their characters
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(
    batches: Iterable[list[Passage]], tokenizer: Tokenizer
) -> Iterator[tuple[list[Passage], list[np.ndarray]]]:
    """Keeps two batches in flight, so that the tokenizer's threads work while Python reads and writes."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for passages in batches:
            pending.append(pool.submit(_encode, passages, tokenizer))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def _encode(passages: list[Passage], tokenizer: Tokenizer) -> tuple[list[Passage], list[np.ndarray]]:
    plain = iter(tokenizer.encode_batch([passage.text for passage in passages if passage.spans is None]))
    located = iter(
        tokenizer.encode_located([passage.text for passage in passages if passage.spans is not None])
    )
    lead = len(tokenizer.encode(LEAD))
    arrays = []
    for passage in passages:
        ids = (
            next(plain)[lead * passage.lead :]
            if passage.spans is None
            else _mask(*next(located), passage.spans)
        )
        before = len(tokenizer.start_ids) * passage.start
        array = np.empty(before + len(ids) + passage.end, TOKEN)
        array[before : before + len(ids)] = ids
        if before:
            array[:before] = [token | MASKED * (passage.spans is not None) for token in tokenizer.start_ids]
        if passage.end:
            array[-1] = tokenizer.eos_id
        arrays.append(array)
    return passages, arrays


def _mask(ids: Ids, places: np.ndarray, spans: list[tuple[int, int]]) -> np.ndarray:
    """Sets MASKED in the tokens that hold no character of any span."""
    starts, stops = places.T
    wanted = np.zeros(len(ids), bool)
    for start, stop in spans:
        # Some tokenizers trim spaces off a token's place, which leaves a lone space an empty one.
        wanted |= (stops > start) & ((starts < stop) | (stops == stop))
    return np.asarray(ids, TOKEN) | np.where(wanted, 0, MASKED).astype(TOKEN)
