"""Where to cut packed tokens so that the slices cost about the same.

A run of t tokens from a row's start costs t + t^2 / `horizon`: the horizon is the length at which
causal attention costs as much as the matmuls. Cuts depend on row lengths alone, never on
documents, so that shapes stay the same from batch to batch.
"""

import bisect
import itertools
import math
from collections.abc import Sequence


def _cost(tokens: float, horizon: float) -> float:
    return tokens + tokens**2 / horizon


def _totals(rows: Sequence[int], horizon: float) -> list[float]:
    return [0.0, *itertools.accumulate(_cost(b - a, horizon) for a, b in itertools.pairwise(rows))]


def split_batch(rows: Sequence[int], slices: int, horizon: float = math.inf) -> list[int]:
    """Cut between rows. `rows` and the result are token offsets, from 0 to the number of tokens."""
    totals, count = _totals(rows, horizon), len(rows) - 1
    cuts = [0]
    for left in range(min(slices, count), 1, -1):
        goal = totals[cuts[-1]] + (totals[-1] - totals[cuts[-1]]) / left
        cuts.append(min(range(cuts[-1] + 1, count - left + 2), key=lambda row: abs(totals[row] - goal)))
    return [rows[cut] for cut in (*cuts, count)]


def split_seq(rows: Sequence[int], slices: int, horizon: float = math.inf) -> list[int]:
    """Cut within rows. Later slices are shorter, because their tokens attend to more."""
    totals, tokens = _totals(rows, horizon), rows[-1]

    def cost_before(token: float) -> float:
        row = bisect.bisect_right(rows, token) - 1
        return totals[row] + _cost(token - rows[row], horizon)

    # Matrix kernels prefer round sizes, where a slice is long enough not to notice.
    unit = next((unit for unit in (128, 64, 16, 8) if tokens >= 16 * unit * slices), 1)
    cuts = [0]
    for left in range(min(slices, tokens), 1, -1):
        goal = cost_before(cuts[-1]) + (totals[-1] - cost_before(cuts[-1])) / left
        # The first multiple of the unit that is less than half a unit short of the goal.
        cut = unit * bisect.bisect_left(
            range(tokens // unit), goal, key=lambda n: cost_before((n + 0.5) * unit)
        )
        cuts.append(min(max(cut, cuts[-1] + 1), tokens - left + 1))
    return [*cuts, tokens]


def split(rows: Sequence[int], slices: int, horizon: float = math.inf) -> list[int]:
    """Cut between rows if there are enough, and otherwise within them."""
    return (split_batch if len(rows) - 1 >= slices else split_seq)(rows, slices, horizon)
