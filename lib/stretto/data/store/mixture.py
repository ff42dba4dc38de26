"""Draws rows from several data sets, so that each gives its share of the tokens all through a run."""

import bisect
import heapq
import itertools
from collections import Counter
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from stretto.data.store import cache
from stretto.data.store.rows import Order, Rows


class Mixture(Rows):
    """The rows of its parts, numbered end to end. An epoch draws as many rows as they have together.

    This is stride scheduling: part i's k-th draw is due at (2k + 1) * strides[i], and draws are taken in
    the order in which they are due. All of it is in integers, so every machine finds the same order.
    """

    def __init__(self, parts: Sequence[Rows], weights: Sequence[float], names: Sequence[str]) -> None:
        self.parts, self.names = parts, names
        exact = [Fraction(str(weight)) for weight in weights]  # so that [0.7, 0.3] is [7, 3]
        self.shares = [weight / sum(exact) for weight in exact]
        # A part whose rows hold more filler needs more rows for its share.
        self._strides = [
            round(2**32 * Fraction(part.tokens, len(part)) / share)
            for part, share in zip(parts, self.shares, strict=True)
        ]
        self._firsts = [0, *itertools.accumulate(map(len, parts))]
        self.folder, self.folders = parts[0].folder, [part.folder for part in parts]
        self.seq_len = parts[0].seq_len
        self.fingerprint = cache.key([part.fingerprint for part in parts], self._strides)
        rates = [1 / stride for stride in self._strides]
        # How often an epoch goes through each part.
        self.passes = [len(self) * rate / sum(rates) / len(p) for p, rate in zip(parts, rates, strict=True)]
        self.tokens = round(np.dot(self.passes, [part.tokens for part in parts]))
        self.targets = round(np.dot(self.passes, [part.targets for part in parts]))

    def __len__(self) -> int:
        return self._firsts[-1]

    def order(self, seed: int, *stream: int) -> Order:
        orders = [part.order(seed, *stream, number) for number, part in enumerate(self.parts, 1)]

        def indices(start: int, stop: int) -> np.ndarray:
            drawn = self._drawn_before(start)
            turns = self._turns(drawn, stop - start)
            result = np.empty(len(turns), np.int64)
            for part, count in Counter(turns).items():
                own = orders[part](drawn[part], drawn[part] + count)
                result[np.equal(turns, part)] = self._firsts[part] + own
            return result

        return indices

    def _drawn_before(self, position: int) -> list[int]:
        """How many rows each part has given before a position."""
        # The draws that are due by any one time are a start of the order. By this time there are at most
        # `position` of them, and at least `position` less two for each part.
        rate = sum(Fraction(1, 2 * stride) for stride in self._strides)
        time = max(position - len(self.parts), 0) // rate
        drawn = [(time + stride) // (2 * stride) for stride in self._strides]
        for part in self._turns(drawn, position - sum(drawn)):
            drawn[part] += 1
        return drawn

    def _turns(self, drawn: list[int], count: int) -> list[int]:
        """The parts that give the next rows."""
        due = (
            zip(itertools.count((2 * drawn[part] + 1) * stride, 2 * stride), itertools.repeat(part))
            for part, stride in enumerate(self._strides)
        )
        return [part for _, part in itertools.islice(heapq.merge(*due), count)]

    def _locate(self, index: int) -> tuple[Rows, int]:
        part = bisect.bisect_right(self._firsts, index) - 1
        return self.parts[part], index - self._firsts[part]

    def _row(self, index: int) -> np.void:
        part, index = self._locate(index)
        return part._row(index)

    def _row_pieces(self, index: int) -> list[np.ndarray]:
        part, index = self._locate(index)
        return part._row_pieces(index)

    def _describe(self) -> str:
        lines = [f"a mixture of {len(self):,} rows of {self.seq_len:,} tokens an epoch"]
        for name, share, passes, part in zip(self.names, self.shares, self.passes, self.parts, strict=True):
            use = f"{float(share):.1%} of the tokens, read {passes:,.2f} times an epoch"
            lines.append(f"{name}: {use}; {part.summary()}")
        return "\n".join(lines)
