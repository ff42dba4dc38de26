"""Deals rows to steps, replicas and micro-batches."""

import itertools
import math
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from stretto.data.store.rows import Batch, Rows
from stretto.errors import StrettoError


@dataclass
class StepBatches:
    batches: list[Batch]  # this replica's; their number and shape are the same on every replica and step
    targets: int  # over all replicas; never 0
    tokens: int  # over all replicas, filler aside


class Loader:
    """Endless shuffled epochs. The row at a position depends on the seed, not the batch or layout."""

    def __init__(
        self, rows: Rows, global_batch: int, micro_batch: int, seed: int, replica: int = 0, replicas: int = 1
    ) -> None:
        if global_batch < 1:
            raise StrettoError(f"train.global_batch={global_batch} must be at least 1.")
        self.rows, self.global_batch, self.micro_batch = rows, global_batch, micro_batch
        self.seed, self.replica, self.replicas = seed, replica, replicas
        self._order = rows.order(seed)

    def steps(self, first: int = 0) -> Generator[StepBatches, None, None]:
        """Steps `first`, `first` + 1 and so on, counted from 0, of a run whose batch never changed."""
        return self.from_row(first * self.global_batch)

    def from_row(self, start: int, stop: int | None = None) -> Generator[StepBatches, None, None]:
        """The steps from a position in the order of rows. A thread reads ahead until this is closed.

        The step that reaches `stop` is the last. It may have fewer rows, and filler keeps its shapes.
        """
        size = self.global_batch
        starts = itertools.count(start, size) if stop is None else range(start, stop, size)
        with ThreadPoolExecutor(1) as pool:
            ahead = (pool.submit(self._step, first, stop) for first in starts)
            for ready, _ in itertools.pairwise(itertools.chain(ahead, [None])):
                assert ready is not None
                yield ready.result()

    def _step(self, first: int, stop: int | None) -> StepBatches:
        end = first + self.global_batch if stop is None else min(first + self.global_batch, stop)
        indices = self._order(first, end)
        size, count = split_into_micro_batches(self.global_batch, self.micro_batch, self.replicas)
        batches = _fill(self.rows, indices[self.replica :: self.replicas], size, count)
        return StepBatches(list(batches), *self.rows.count(indices))


def validation_batches(rows: Rows, micro_batch: int, replica: int = 0, replicas: int = 1) -> Iterator[Batch]:
    """This replica's share of one pass over the rows, which holds `rows.targets` targets in all."""
    size, count = split_into_micro_batches(len(rows), micro_batch, replicas)
    return _fill(rows, np.arange(replica, len(rows), replicas), size, count)


def split_into_micro_batches(rows: int, micro_batch: int, replicas: int) -> tuple[int, int]:
    """The size and the count of the micro-batches in which each replica runs its share of `rows`.

    They are the fewest that have one size of at most `micro_batch`. Replicas' collectives then match, and
    nothing compiles twice. Splitting again with the resulting size as the limit changes nothing.
    """
    if micro_batch < 1:
        raise StrettoError(f"train.micro_batch={micro_batch} must be at least 1.")
    share = math.ceil(rows / replicas)
    count = math.ceil(share / micro_batch)
    return math.ceil(share / count), count


def _fill(rows: Rows, indices: np.ndarray, size: int, count: int) -> Iterator[Batch]:
    return (rows.batch(indices[batch * size : (batch + 1) * size], size) for batch in range(count))
