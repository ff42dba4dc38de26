"""Splits records between training and validation by a hash of their content.

Equal records therefore fall on one side, and the order of the records, the files that they are in, the
tokenizer and the seed change nothing.
"""

import hashlib
import itertools
import re
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from stretto.data.chat.turns import is_trained
from stretto.data.records.fields import Chat, Completion, Record, Text, Tokens
from stretto.errors import StrettoError

LONG = 2**16  # characters; a longer text is too coarse to hold out whole, and is divided into sections
SECTION = 2**11  # characters at most
# Where a section ends, best first: after a paragraph, a line or a word.
ENDS = tuple(re.compile(f".*{end}", re.DOTALL) for end in (r"\n\n", r"\n", r"\s"))


@dataclass
class Holdout:
    threshold: int  # what has a lower hash is held out
    long: int = LONG

    @classmethod
    def of(cls, records: Iterable[Record], fraction: float) -> "Holdout":
        """The split that comes nearest to `fraction` with something on each side."""
        hashes, long, text = array("Q"), LONG, ""
        for record in records:
            for unit in _units(record, long):
                if (value := _hash(unit)) is not None:
                    hashes.append(value)
                    text = "".join(unit.parts) if isinstance(unit, Text) else ""
        values, counts = np.unique(hashes, return_counts=True)
        if len(values) == 1 and len(text) > SECTION // 8:  # one text is all there is, so it must be divided
            long = len(text) - 1
            hashes = array("Q", filter(None, map(_hash, _units(Text([text]), long))))
            values, counts = np.unique(hashes, return_counts=True)
        if len(values) < 2:
            raise StrettoError(
                f"data.valid_fraction={fraction} needs two different records with something to learn, and "
                f"data.train has {len(values)}. Add records, or set data.valid_fraction=null."
            )
        last = np.abs(counts.cumsum()[:-1] - fraction * len(hashes)).argmin()
        return cls(int(values[last + 1]), long)

    def select(self, records: Iterable[Record], held_out: bool) -> Iterator[Record]:
        """One side's records. Those with nothing to learn go to training, whose summary counts them."""
        for record in records:
            for side, units in itertools.groupby(_units(record, self.long), self._is_held_out):
                if side == held_out:
                    yield replace(record, parts=_parts(units)) if isinstance(record, Text) else record

    def _is_held_out(self, unit: Record) -> bool:
        value = _hash(unit)
        return value is not None and value < self.threshold


def _parts(sections: Iterable[Record]) -> Iterator[str]:
    return (part for section in sections if isinstance(section, Text) for part in section.parts)


def _units(record: Record, long: int) -> Iterator[Record]:
    """The record itself, or the sections of a text of more than `long` characters."""
    if not isinstance(record, Text):
        yield record
        return
    parts, start = iter(record.parts), ""
    for part in parts:
        start += part
        if len(start) > long:
            size = long * SECTION // LONG
            yield from (Text([text]) for text in _sections(itertools.chain([start], parts), size))
            return
    yield Text([start])


def _sections(parts: Iterable[str], size: int) -> Iterator[str]:
    rest = ""
    for part in parts:
        text, at = rest + part, 0
        while len(text) - at > size:
            found = (end.match(text, at, at + size) for end in ENDS)
            stop = next((match.end() for match in found if match), at + size)
            yield text[at:stop]
            at = stop
        rest = text[at:]
    yield rest


def _hash(unit: Record) -> int | None:
    """A hash of the words alone, or None if there is nothing to learn."""
    if isinstance(unit, Tokens):
        content = unit.ids.astype("<i8").tobytes() if unit.targets[1:].any() else b""
    else:
        content = "".join(_words(unit).split()).encode()
    return int.from_bytes(hashlib.sha256(content).digest()[:8]) if content else None


def _words(unit: Text | Completion | Chat) -> str:
    if isinstance(unit, Text):
        return "".join(unit.parts)
    if isinstance(unit, Completion):
        return unit.prompt + unit.completion if unit.completion.strip() else ""
    if not any(is_trained(message, index) for index, message in enumerate(unit.messages)):
        return ""
    return "".join(message["content"] for message in unit.messages)
