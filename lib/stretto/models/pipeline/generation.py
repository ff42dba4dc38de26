"""Generation through a pipeline. Each rank caches the keys and values of the layers that it runs.

The prompts, and then each further token, are one walk without gradients. The head's rank chooses the tokens
and broadcasts them after the walk, so that too stands at one place in the order that all ranks share.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.models.decoding import CachedSlice, Choose, Decoder
from stretto.models.inputs import Inputs
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline.stage import StageRunner
from stretto.models.pipeline.units import Unit, units_in
from stretto.models.pipeline.walk import ForwardWalk, Route
from stretto.overlap.pipeline import Action, Kind, forward_only
from stretto.overlap.split import split_seq


class StagedDecoder(Decoder):
    def __init__(
        self, route: Route, slices: int, model: LanguageModel, lengths: list[int], most: int
    ) -> None:
        self.route, self.prompt_slices = route, slices
        super().__init__(model, lengths, most)

    @cached_property
    def runner(self) -> StageRunner:
        """It keeps the model's mode, so it is made at its first use, when dropout is off."""
        return StageRunner(self.model, None)

    def _cuts(self, offsets: Sequence[int]) -> list[int]:
        """Within prompts even if there are many, as one may be much longer than the others."""
        return split_seq(offsets, self.prompt_slices, self.model.decoder.horizon)

    def _dtype(self) -> torch.dtype:
        return self.route.dtype

    def _next_tokens(self, ids: Tensor, choose: Choose) -> Tensor:
        stages, group = self.route.stages, self.route.group
        units = units_in([Inputs(ids, [*self.slices], [], None)], [0], self.model.decoder.group.size)
        walk = _DecodingWalk(self.route, self.runner, units)
        walk.run(forward_only(len(units), len(stages)))
        tokens = torch.empty_like(self.rows)
        if self.route.rank == stages[-1].rank:
            tokens.copy_(choose(self.model.head(torch.cat(walk.states))))
        if group:
            dist.broadcast(tokens, group=group, group_src=stages[-1].rank)
        return tokens


class _DecodingWalk(ForwardWalk):
    """In place of a loss, it leaves the normed `states` of the prompts' last tokens on the head's rank."""

    def __init__(self, route: Route, runner: StageRunner, units: Sequence[Unit]) -> None:
        super().__init__(route, runner, units)
        self.states: list[Tensor] = []

    def _act(self, action: Action) -> None:
        unit = self.units[action.unit]
        slices = cast(Sequence[CachedSlice], unit.slices)
        if action.kind is Kind.LOSS:
            self.states += self.runner.finish(unit, self._take(action), lambda i, x: slices[i].at_ends(x))
            return
        earlier_steps = max(self.route.stages[action.stage].parts.start - 1, 0)  # part 0 is the embedding
        for slice in slices:
            slice.layer = earlier_steps - 1
        super()._act(action)
