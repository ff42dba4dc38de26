"""How long a pipeline's actions take, predicted from the model's arithmetic and the hardware's rates."""

import math
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.nn.costs import ATTENTION_BACKWARD, Arithmetic
from stretto.planning.facts import ModelFacts
from stretto.planning.footprint import defers_in_stages
from stretto.planning.rates import Rates
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class Durations(NamedTuple):
    """Seconds, as `[units, parts]`."""

    forward: np.ndarray
    recompute: np.ndarray  # where that is an action of its own
    backward: np.ndarray
    weights: np.ndarray  # the same

    @classmethod
    def of(cls, model: ModelFacts, plan: "Plan", units: UnitSizes, rates: Rates) -> "Durations":
        matmuls, trained, attention = np.array([part.arithmetic for part in model.parts]).T / plan.tp
        if plan.precision == "fp8":  # those matmuls make their weights' gradients themselves
            trained = np.maximum(trained, matmuls * [p.local_trained > p.local_frozen for p in model.parts])
        matmuls[-1], trained[-1] = rates.targets * matmuls[-1], rates.targets * trained[-1]
        per_multiply = units.tokens / [rates.matmul_on(tokens) for tokens in units.slice_tokens]
        in_matmuls, weights = np.outer(per_multiply, matmuls), np.outer(per_multiply, trained)
        in_attention = np.outer(units.pairs / rates.attention, attention)
        # A GPU works while its host goes on. A CPU is its own host.
        with_host = np.maximum if plan.hardware.device == "cuda" else np.add
        host = rates.host * units.slices[:, None]
        forward = with_host(in_matmuls + in_attention, host)
        backward = with_host(in_matmuls + ATTENTION_BACKWARD * in_attention, host)
        again = forward * [part.is_step for part in model.parts]
        if plan.recompute == "full":
            backward = backward + again
        if not defers_in_stages(plan):
            backward, weights = backward + weights, np.zeros_like(weights)
        # On one rank, a unit that is a whole chain runs backward at once.
        recomputes = plan.recompute == "slice" and (plan.pp > 1 or len(units.chains) < len(units.tokens))
        return cls(forward, again * recomputes, backward, weights)

    @property
    def total(self) -> np.ndarray:
        return np.sum(self, 0)


def horizon_of(model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> float:
    """For `split`. Slices of equal time make a row's first the largest, so others are of equal length."""
    window = model.blueprint.architecture.window
    # One rank waits for no other. And past a short window, a token costs the same wherever it stands.
    if plan.pp == 1 or (window and 2 * window <= seq_len):
        return math.inf
    blocks = Arithmetic(*np.sum([part.arithmetic for part in model.parts if part.is_step], 0).tolist())
    return blocks.horizon(rates.attention / max(rates.matmul))
