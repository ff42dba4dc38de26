"""Finds the tokens that hold given characters of a text.

A tokenizer takes a third longer if it has to report where each token lies. Mostly the tokens' own spellings
add up to the text, and then their lengths tell the same.
"""

import array
import re
from typing import Any

import numpy as np

from stretto.runtime.strings import common_prefix

type Spans = list[tuple[int, int]]  # ranges of characters, in order
type Targets = tuple[np.ndarray, np.ndarray]  # ids, and for each whether it is a target

BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
UNSPELLED = b"\xff"  # never occurs in UTF-8


def byte_letters() -> list[str]:
    """The letter that byte-level BPE writes for each byte; unprintable ones get the letters from 256 on."""
    hidden = [byte for byte in range(256) if byte == 32 or not chr(byte).isprintable()]
    return [chr(256 + hidden.index(byte) if byte in hidden else byte) for byte in range(256)]


def overlapping(places: np.ndarray, spans: Spans) -> np.ndarray:
    """Which tokens hold a character of a span. `places` is [tokens, 2]: each one's start and stop."""
    starts, stops = places.T
    wanted = np.zeros(len(places), bool)
    for start, stop in spans:
        # Some tokenizers trim spaces off a token's place, which leaves a lone space an empty one.
        wanted |= (stops > start) & ((starts < stop) | (stops == stop))
    return wanted


class Speller:
    """Encodes without offsets, and finds the spans by the tokens' spellings."""

    def __init__(self, backend: Any) -> None:
        self.backend = backend
        vocabulary, added = backend.get_vocab(), backend.get_added_tokens_decoder()
        to_bytes = {ord(letter): byte for byte, letter in enumerate(byte_letters())}
        is_byte_level = "ByteLevel" in repr(backend.pre_tokenizer)
        spellings = [UNSPELLED] * (max(vocabulary.values()) + 1)
        for token, index in vocabulary.items():
            if index in added:
                spellings[index] = token.encode()
            elif is_byte_level:
                spellings[index] = token.translate(to_bytes).encode("latin-1", "replace")
            elif found := BYTE_TOKEN.fullmatch(token):
                spellings[index] = bytes.fromhex(found[1])
            else:
                spellings[index] = token.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()
        self._initials = np.frombuffer(
            b"".join(spelling[:1] or UNSPELLED for spelling in spellings), np.uint8
        )
        self._lengths = np.array([len(spelling) for spelling in spellings])
        self._added = list(added.values())
        self.works = True  # until a batch shows that this tokenizer changes most texts

    def encode(self, texts: list[str], spans: list[Spans]) -> list[Targets | None]:
        """None for a text that its tokens do not spell."""
        cut = self._shared_start(texts)
        encodings = self.backend.encode_batch_fast(
            [texts[0][:cut], *(text[cut:] for text in texts)], add_special_tokens=False
        )
        flat, bounds, shared = array.array("I"), [0], array.array("I", encodings[0].ids)
        for encoding in encodings[1:]:
            flat.extend(shared)
            flat.fromlist(encoding.ids)
            bounds.append(len(flat))
        del encodings
        ids = np.frombuffer(flat, np.uint32)
        stops = np.concatenate([[0], self._lengths.take(ids).cumsum()])  # bytes before each token
        offsets = stops[bounds].tolist()

        # The tokens' lengths must add up to the text's, and each must start with the byte at its place.
        written, matches, edges = [], [], []
        for text, ranges, begin, end in zip(texts, spans, offsets, offsets[1:], strict=False):
            content = text.encode()
            matches.append(len(content) == end - begin)
            written.append(content if matches[-1] else bytes(end - begin))
            if matches[-1]:
                edges += _in_bytes(text, ranges, begin)
        found = np.frombuffer(b"".join(written), np.uint8).take(stops[:-1], mode="clip")
        wrong = np.flatnonzero(found != self._initials.take(ids))
        for index in np.unique(np.searchsorted(bounds, wrong, "right") - 1):
            matches[index] = False
        firsts = stops.searchsorted(edges[::2], "right") - 1
        lasts = stops.searchsorted(edges[1::2], "left")
        targets = np.zeros(len(ids), bool)
        for first, last in zip(firsts.tolist(), lasts.tolist(), strict=True):
            targets[first:last] = True
        self.works = 2 * sum(matches) >= len(matches)
        return [
            (ids[begin:end], targets[begin:end]) if match else None
            for match, begin, end in zip(matches, bounds, bounds[1:], strict=False)
        ]

    def _shared_start(self, texts: list[str]) -> int:
        """How much of the texts' common start, such as a system message, can be encoded once for all.

        A tokenizer begins afresh at an added token, unless that token depends on what stands before it.
        """
        common = common_prefix(texts)
        cuts = [
            common.rfind(token.content)
            for token in self._added
            if not (token.lstrip or token.single_word or token.normalized or token.content[0].isspace())
        ]
        cut = max([0, *cuts])
        for token in self._added:
            for before in range(1, min(len(token.content), cut + 1)):
                if token.content.startswith(common[cut - before : cut + 1]):
                    return 0  # another token may reach across the cut
        return cut


def _in_bytes(text: str, spans: Spans, offset: int) -> list[int]:
    """The starts and stops of the spans, counted in bytes from `offset`."""
    edges = [edge for span in spans for edge in span]
    if text.isascii():
        return [offset + edge for edge in edges]
    found = []
    for previous, edge in zip([0, *edges], edges, strict=False):
        offset += len(text[previous:edge].encode())
        found.append(offset)
    return found
