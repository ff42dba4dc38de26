"""Cutting a model into stages, so that the ranks have equal work and each has room for its weights.

A model is a list of parts: the embedding, each step of each block, and the head. The stages run along the
ranks and back again. With two a rank that is a V, which puts a tied embedding and head on one rank.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_LONGEST_RUN = 16  # of cuts that are moved together
_FEW_MOVES = 1000  # with more, trying all of them after each takes too long
_UNEVENNESS = 0.02  # what unequal stages on one rank count for, beside unequal ranks


class Stage(NamedTuple):
    rank: int  # in the pipeline
    parts: range


def cut_stages(
    costs: Sequence[float], sizes: Sequence[float], ranks: int, per_rank: int, room: float = math.inf
) -> list[Stage]:
    """Stages for parts of these `costs`, whose `sizes` add up to at most `room` on a rank if they can.

    Stages that would be empty are left out. The search moves runs of cuts while that helps.
    """
    route = [rank if lap % 2 == 0 else ranks - 1 - rank for lap in range(per_rank) for rank in range(ranks)]
    on_rank = np.eye(ranks)[route]
    cost_before, size_before = (np.cumsum([0.0, *values]) for values in (costs, sizes))
    cost_before *= ranks / cost_before[-1]

    def badness(cuts: np.ndarray) -> np.ndarray:
        """Of each row of cuts."""
        stages, parts = np.diff(cost_before[cuts]), np.diff(cuts)
        overflow = np.maximum(np.diff(size_before[cuts]) @ on_rank / room - 1, 0).sum(1)
        unused = (parts @ on_rank == 0).sum(1)
        # The 16-norm is near the maximum, but every rank counts. Squaring is far quicker than a power.
        slowest = np.square(np.square(np.square(np.square(stages @ on_rank)))).sum(1) ** (1 / 16)
        return 1e3 * (overflow + unused) + slowest + _UNEVENNESS * np.square(stages).mean(1) * per_rank**2

    count, moves = len(costs), _moves(len(route))
    cuts = np.abs(cost_before[:, None] - np.linspace(0, ranks, len(route) + 1)).argmin(0).clip(1, count - 1)
    cuts[0], cuts[-1] = 0, count
    if not (np.diff(cuts) @ on_rank).all():  # the search cannot fetch a part for a rank from far away
        cuts = _with_a_part_for_each(cuts, ranks)
    # Only the moves that helped are tried again, until none of them does. Then all get another turn.
    promising = moves
    while True:
        parts = np.diff(cuts + promising)
        valid = promising[(parts >= 0).all(1) & (parts[:, 0] > 0) & (parts[:, -1] > 0)]
        scores = badness(cuts + valid)
        helps = scores < scores[0] - 1e-9
        if helps.any():
            cuts = cuts + valid[scores.argmin()]
            promising = moves if len(moves) < _FEW_MOVES else np.vstack([valid[:1], valid[helps]])
        elif promising is moves:
            break
        else:
            promising = moves
    spans = (range(start, stop) for start, stop in itertools.pairwise(cuts.tolist()))
    return [Stage(rank, parts) for rank, parts in zip(route, spans, strict=True) if parts]


def _with_a_part_for_each(cuts: np.ndarray, ranks: int) -> np.ndarray:
    """Push cuts along until each stage on the way to the last rank has a part, as far as there are enough."""
    cuts, parts = cuts.copy(), cuts[-1]
    first = np.arange(1, min(ranks + 1, len(cuts) - 1))  # the cuts that end those stages
    # Each lies one part after the last, and further by what the stages before it have to spare.
    spare = np.maximum.accumulate(cuts[first] - first)
    cuts[first] = first + spare.clip(0, max(parts - 1 - len(first), 0))
    return np.maximum.accumulate(cuts)


@functools.lru_cache(8)
def _moves(stages: int) -> np.ndarray:
    """Changes to the cuts, of which the first is none. A block has two steps, so cuts also move by two."""
    moves = [np.zeros(stages + 1, dtype=int)]
    for first in range(1, stages):
        for stop in range(first + 1, min(first + _LONGEST_RUN, stages) + 1):
            run = np.zeros(stages + 1, dtype=int)
            run[first:stop] = 1
            moves += [run * distance for distance in (-2, -1, 1, 2)]
    return np.stack(moves)
