"""Chooses the stages and slices of a finished model, which only runs forward."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch

from stretto.config import ModelParallelConfig
from stretto.errors import StrettoError
from stretto.overlap.pipeline import Stage, cut_stages
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.layout import choose_slices
from stretto.planning.pipeline import require_enough_parts
from stretto.planning.rates import Rates


class ForwardPlan(NamedTuple):
    stages: Sequence[Stage]
    slices: int  # of a micro-batch, or of all prompts together
    micro_batch: int = 1


class ForwardPlanner:
    """Arrays have one entry for each part of the model."""

    def __init__(
        self, model: ModelFacts, hardware: Hardware, dtype: torch.dtype, parallel: ModelParallelConfig
    ) -> None:
        self.model, self.parallel, self.shape = model, parallel, model.blueprint.architecture
        self.pp = parallel.least_pp
        self.rates, self.room = Rates.assumed(hardware.device), hardware.usable
        # In bytes; keys and values are for each token, and states for each sequence.
        self.weights = dtype.itemsize * model.local_parameters.sum(0)
        self.keys_and_values, self.states = dtype.itemsize * model.history, 4 * model.states

    def for_generation(self, lengths: Sequence[int], new_tokens: int) -> ForwardPlan:
        """A token visits one rank at a time wherever the cuts are, so they even out weights and cache."""
        self._require_stageable()
        cache = len(lengths) * ((max(lengths) + new_tokens) * self.keys_and_values + self.states)
        # The cache grows as it is needed, and a generous limit of tokens must not crowd the weights.
        spare = max(self.pp * self.room - self.weights.sum(), 0)
        sizes = self.weights + cache * min(spare / max(cache.sum(), 1), 1)
        return ForwardPlan(self._cut(sizes, sizes), self._slices(sum(lengths)))

    def for_evaluation(self, seq_len: int, micro_batch: int, trained_in_slices: bool) -> ForwardPlan | None:
        """None if whole micro-batches are to go through one layer after another."""
        # A user's sublayer need not work on a part of a row, unless it was trained so.
        is_long = self.model.builtin and seq_len > self.rates.tokens[-1]
        if not (self.pp > 1 or ((is_long or trained_in_slices) and not self.model.unstageable)):
            return None
        self._require_stageable()
        slices = self._slices(seq_len)
        rows = min(max(slices * self.rates.efficient_tokens // seq_len, 1), micro_batch)
        costs = np.array([part.arithmetic.turn(1, seq_len, "none").forward for part in self.model.parts])
        history = (rows * seq_len if slices > rows else 0) * self.keys_and_values
        return ForwardPlan(self._cut(costs, self.weights + history), slices, rows)

    def _slices(self, tokens: int) -> int:
        """For auto, they are no larger than speed needs."""
        fewest = choose_slices(self.parallel)
        if self.parallel.slices != "auto":
            return fewest
        return fewest * math.ceil(tokens / (fewest * self.rates.efficient_tokens))

    def _cut(self, costs: np.ndarray, sizes: np.ndarray) -> list[Stage]:
        """Two stages on each rank bring a tied head back to the embedding."""
        per_rank = 2 if self.shape.tied and self.pp > 1 else 1
        return cut_stages(costs.tolist(), sizes.tolist(), self.pp, per_rank, self.room)

    def _require_stageable(self) -> None:
        model, pp = self.model, self.pp
        if reason := model.unstageable or (pp > 1 and model.blueprint.why_entangled()):
            raise StrettoError(
                f"parallel.pp={pp} cannot run {model.blueprint.target}: {reason}. Set parallel.pp=1."
            )
        require_enough_parts(model, pp)
