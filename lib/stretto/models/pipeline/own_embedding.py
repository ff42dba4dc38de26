"""A user's embedding in a pipeline. It may mix a row's tokens, so it runs once for all units of a chain."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stretto.comm import Partial
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline.units import Unit


class ChainEmbedding:
    """The chain's first unit is the first in forward and the last in backward, so its graph has the call."""

    def __init__(self, model: LanguageModel, chain: Sequence[Unit]) -> None:
        self.model, self.chain = model, chain
        self.places = {id(unit): place for place, unit in enumerate(chain)}
        self.later: list[Tensor] = []  # for each further unit, a leaf that collects its gradient

    def of(self, unit: Unit) -> Partial:
        """This rank's term of the unit's embeddings."""
        if place := self.places[id(unit)]:
            return Partial(self.later[place - 1])
        ids = torch.cat([each.ids for each in self.chain])
        whole = self.model.embed(ids, [slice for each in self.chain for slice in each.slices]).term
        if not self.later:  # otherwise this is a recomputation, and they have their gradients already
            _, *others = whole.detach().split([len(each.ids) for each in self.chain])
            self.later = [x.requires_grad_() for x in others]
        whole, tokens, later = whole.view_as(whole), len(unit.ids), self.later
        if whole.requires_grad:
            whole.register_hook(lambda grad: torch.cat([grad[:tokens], *(_gradient(x) for x in later)]))
        return Partial(whole[:tokens])


def _gradient(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None  # the residual connection brings one
    return leaf.grad
