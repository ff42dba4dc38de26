"""Prints documents as they are trained, for `stretto.prepare show=N`."""

import itertools
import unicodedata
from pathlib import Path

import numpy as np

from stretto.data.tokens.documents import DOCUMENT, MASKED, TOKEN
from stretto.data.tokens.tokenizer import Tokenizer

LEGEND = "Targets are in ⟦brackets⟧; the rest is context."
LONGEST = 8192  # tokens that are shown of one document: half from its start and half from its end
UNSAFE = ("Cc", "Cs", "Cn", "Zl", "Zp")  # Unicode's categories
DIRECTION_CONTROLS = "\u061c\u200e\u200f\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069"


def preview(folders: list[Path], tokenizer: Tokenizer, count: int) -> str:
    """The first documents in some cache entries of tokens, taken from each in turn."""
    turns = itertools.zip_longest(*(_documents(folder, count) for folder in folders))
    documents = [tokens for turn in turns for tokens in turn if tokens is not None][:count]
    shown = [
        f"--- document {number}: {show_document(tokens, tokenizer)}"
        for number, tokens in enumerate(documents, 1)
    ]
    return "\n\n".join([LEGEND, *shown]) + "\n"


def _documents(folder: Path, count: int) -> list[np.ndarray]:
    tokens = np.asarray(np.memmap(folder / "tokens.bin", TOKEN, "r"))
    documents = np.memmap(folder / "documents.bin", DOCUMENT, "r")
    return [tokens[start:stop] for start, stop, _ in documents[:count].tolist()]


def show_document(tokens: np.ndarray, tokenizer: Tokenizer) -> str:
    """The document's size, and on further lines its text."""
    heading = f"{len(tokens):,} tokens, {np.count_nonzero(tokens[1:] < MASKED):,} targets"
    if len(tokens) <= LONGEST:
        return f"{heading}\n{_marked(tokens, tokenizer, True)}"
    head, tail = tokens[: LONGEST // 2], tokens[-LONGEST // 2 :]
    gap = f"[... {len(tokens) - LONGEST:,} tokens ...]"
    return "\n".join([heading, _marked(head, tokenizer, True), gap, _marked(tail, tokenizer, False)])


def _marked(tokens: np.ndarray, tokenizer: Tokenizer, is_start: bool) -> str:
    targets = tokens < MASKED
    targets[0] &= not is_start  # nothing predicts a document's first token
    decode = tokenizer.stream(special=True)
    pieces = zip(targets.tolist(), map(decode, (tokens & (MASKED - 1)).tolist()), strict=True)
    text = ""
    for is_target, run in itertools.groupby(pieces, lambda piece: piece[0]):
        shown = "".join(_harmless(character) for _, piece in run for character in piece)
        text += f"⟦{shown}⟧" if is_target else shown
    return text


def _harmless(character: str) -> str:
    """Data must not steer the terminal, nor pass for the brackets."""
    if character in "\n\t":
        return character
    if character in "⟦⟧" or character in DIRECTION_CONTROLS or unicodedata.category(character) in UNSAFE:
        return character.encode("unicode_escape").decode()
    return character
