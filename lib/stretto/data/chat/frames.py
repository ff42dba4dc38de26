"""What a template writes around the texts of a plain conversation, learned once for each order of roles.

Finding the answers takes two renderings for each, so its time grows with the square of the turns. Most
templates write the same around any texts. Then the answers' places follow from the texts' lengths.
"""

from bisect import bisect_right
from dataclasses import dataclass
from itertools import accumulate, chain

from stretto.data.records.messages import Message


@dataclass
class Marked:
    """A document's text, and the ranges of its characters that are trained on."""

    text: str
    spans: list[tuple[int, int]]


def placeholders(roles: tuple[str, ...]) -> list[Message]:
    """The white space around each text shows whether the template trims it."""
    return [{"role": role, "content": f"\t Xtext{index}x \t"} for index, role in enumerate(roles)]


@dataclass
class Frame:
    pieces: list[str]  # before each text, and after the last
    trims: list[bool]  # for each text
    edges: list[tuple[int, int]]  # of the spans: how many texts lie before each, and how much of the pieces

    @classmethod
    def of(cls, document: Marked, messages: list[Message]) -> "Frame | None":
        """From the document of some `placeholders`. None unless it has each text once, and in order."""
        text, pieces, trims, starts, stops = document.text, [], [], [], [0]
        for message in messages:
            trims.append(message["content"] not in text)
            written = message["content"].strip() if trims[-1] else message["content"]
            if text.count(written.strip()) != 1 or (start := text.find(written, stops[-1])) < 0:
                return None
            pieces.append(text[stops[-1] : start])
            starts.append(start)
            stops.append(start + len(written))
        pieces.append(text[stops[-1] :])
        lengths = [0, *accumulate(stop - start for start, stop in zip(starts, stops[1:], strict=True))]
        edges = []
        for edge in chain.from_iterable(document.spans):
            before = bisect_right(stops, edge) - 1
            if before < len(starts) and edge > starts[before]:
                return None  # it lies within a text
            edges.append((before, edge - lengths[before]))
        return cls(pieces, trims, edges)

    def fill(self, messages: list[Message]) -> Marked:
        texts = [
            message["content"].strip() if trim else message["content"]
            for message, trim in zip(messages, self.trims, strict=True)
        ]
        lengths = [0, *accumulate(map(len, texts))]
        edges = [lengths[before] + offset for before, offset in self.edges]
        parts = [*self.pieces, *texts]
        parts[::2], parts[1::2] = self.pieces, texts
        return Marked("".join(parts), list(zip(edges[::2], edges[1::2], strict=True)))
