"""Tokenises records into one long file of documents, a batch at a time so that memory stays flat."""

import datetime
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from stretto.data.chat.turns import ChatTemplate
from stretto.data.records.fields import Chat, Completion, Record, Tokens
from stretto.data.records.messages import is_blank
from stretto.data.tokens.passages import LEAD, Passage, passages_of
from stretto.data.tokens.tokenizer import Tokenizer
from stretto.errors import StrettoError

TOKEN = np.dtype("<u4")
MASKED = 1 << 31  # set in a token that is not a target
DOCUMENT = np.dtype([("start", "<i8"), ("stop", "<i8"), ("whole", "<i8")])  # whole: 1 to avoid cutting it

BATCH = 2**19  # characters handed to the tokenizer at a time


class Encoded(NamedTuple):
    tokens: np.ndarray
    ends: list[tuple[int, bool]]  # of each document: its end in `tokens`, and `whole`


def write_documents(
    records: Iterable[Record], tokenizer: Tokenizer, folder: Path, *, today: datetime.date | None = None
) -> dict[str, Any]:
    """Writes tokens.bin and documents.bin, and returns their description.

    A chat template that asks for the date is told `today`.
    """
    template = ChatTemplate(tokenizer.template.tokenizer, today) if tokenizer.template else None
    meta: dict[str, Any] = {"records": 0, "unused": 0, "blank_answers": 0}
    meta |= {"kinds": Counter(), "notes": Counter()}
    digests = hashlib.sha256(), hashlib.sha256()
    position = start = 0
    with (folder / "tokens.bin").open("wb") as token_file, (folder / "documents.bin").open("wb") as index:
        for tokens, ends in _encoded(_batches(_passages(records, tokenizer, template, meta)), tokenizer):
            documents = []
            for end, whole in ends:
                documents.append((start, position + end, whole))
                start = position + end
            position += len(tokens)
            contents = tokens.tobytes(), np.array(documents, DOCUMENT).tobytes()
            for file, digest, content in zip((token_file, index), digests, contents, strict=True):
                file.write(content)
                digest.update(content)
    if not position:
        raise StrettoError(
            f"There is nothing to learn in the {meta['records']:,} records: every token is masked. A record "
            "needs text, a completion, or a conversation in which an 'assistant' message answers another."
        )
    dated = template is not None and template.renderer.dated
    return {**meta, "dated": dated, "sha256": [digest.hexdigest() for digest in digests]}


def describe_records(meta: dict[str, Any]) -> list[str]:
    """The summary's notes on what `write_documents` read and left out."""
    kinds = meta.get("kinds", {})
    notes = []
    if len(kinds) == 1:
        notes.append(f"read as {next(iter(kinds))}")
    elif kinds:
        notes.append("read as " + " + ".join(f"{kind} ({count:,})" for kind, count in kinds.items()))
    if meta["unused"]:
        notes.append(f"{meta['unused']:,} records left out as blank or unanswered")
    if meta.get("blank_answers"):
        notes.append(f"{meta['blank_answers']:,} empty answers left out")
    return notes + [f"{count:,} records {note}" for note, count in meta.get("notes", {}).items()]


def _passages(
    records: Iterable[Record], tokenizer: Tokenizer, template: ChatTemplate | None, meta: dict[str, Any]
) -> Iterator[Passage | Tokens]:
    for record in records:
        used = False
        for passage in passages_of(record, tokenizer, template):
            used = True
            yield passage
        meta["records"] += 1
        if not used:
            meta["unused"] += 1
            continue
        meta["kinds"][record.kind] += 1
        if isinstance(record, Completion) and template:
            meta["notes"]["joined without the chat template (data.kind=alpaca applies it)"] += 1
        if isinstance(record, Chat):
            if record.note:
                meta["notes"][record.note] += 1
            for message in record.messages:
                meta["blank_answers"] += message["role"] == "assistant" and is_blank(message)


def _batches(passages: Iterable[Passage | Tokens]) -> Iterator[list[Passage | Tokens]]:
    batch, size = [], 0
    for passage in passages:
        batch.append(passage)
        size += len(passage.ids if isinstance(passage, Tokens) else passage.text)
        size += 32  # tiny records cost more memory than their characters
        if size >= BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _encoded(batches: Iterable[list[Passage | Tokens]], tokenizer: Tokenizer) -> Iterator[Encoded]:
    """Keeps two batches in flight, so that the tokenizer's threads work while Python reads and writes."""
    with ThreadPoolExecutor(2) as pool:
        pending = []
        for batch in batches:
            pending.append(pool.submit(_encode, batch, tokenizer))
            if len(pending) > 2:
                yield pending.pop(0).result()
        yield from (future.result() for future in pending)


def _encode(batch: list[Passage | Tokens], tokenizer: Tokenizer) -> Encoded:
    passages = [passage for passage in batch if isinstance(passage, Passage)]
    plain = iter(tokenizer.encode_batch([passage.text for passage in passages if passage.spans is None]))
    marked = iter(
        tokenizer.encode_marked(
            [(passage.text, passage.spans, passage.escaped) for passage in passages if passage.spans]
        )
    )
    lead = len(tokenizer.encode(LEAD))
    start, end = np.array(tokenizer.start_ids, TOKEN), np.array([tokenizer.eos_id], TOKEN)
    closing = np.array([] if tokenizer.closing_id is None else [tokenizer.closing_id], TOKEN)
    arrays, ends, length = [], [], 0
    for passage in batch:
        if isinstance(passage, Tokens):
            parts, whole = [_masked(passage.ids, passage.targets)], not passage.targets[1:].all()
            is_last = True
        else:
            whole = passage.spans is not None
            if whole:
                parts = [_masked(*next(marked))]
            else:
                parts = [np.asarray(next(plain)[lead * passage.lead :], TOKEN)]
            if passage.start:
                parts.insert(0, start | TOKEN.type(MASKED) if whole else start)
            if passage.end:
                parts.append(end)
            is_last = whole or passage.end
            if is_last and len(closing) and parts[-1][-1] != closing[0]:
                parts.append(closing)
        arrays += parts
        length += sum(map(len, parts))
        if is_last:
            ends.append((length, whole))
    return Encoded(np.concatenate(arrays, dtype=TOKEN), ends)


def _masked(ids: np.ndarray, targets: np.ndarray) -> np.ndarray:
    return ids.astype(TOKEN, copy=False) | (~targets * TOKEN.type(MASKED))
