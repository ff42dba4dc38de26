"""What planning needs to know about a model, read from a build that holds no memory."""

import math
from dataclasses import dataclass

from torch import nn

from stretto.nn import ParallelContextDecoder, shards
from stretto.nn.builtin import is_builtin
from stretto.planning.blueprint import Blueprint


@dataclass(frozen=True)
class ParameterCounts:
    """Counts of the whole model, and of its first tensor-parallel rank, which holds the most."""

    trained: int
    frozen: int
    local_trained: int
    local_frozen: int

    @classmethod
    def of(cls, model: nn.Module) -> "ParameterCounts":
        parts = shards(model)
        trained = [part for part in parts if part.parameter.requires_grad]
        frozen = [part for part in parts if not part.parameter.requires_grad]
        # Several shards can be parts of one logical tensor, which counts once.
        return cls(
            trained=sum({part.name: math.prod(part.shape) for part in trained}.values()),
            frozen=sum({part.name: math.prod(part.shape) for part in frozen}.values()),
            local_trained=sum(part.parameter.numel() for part in trained),
            local_frozen=sum(part.parameter.numel() for part in frozen),
        )


@dataclass(frozen=True)
class ModelFacts:
    """The facts about a model at one tensor-parallel size."""

    blueprint: Blueprint
    parameters: ParameterCounts
    builtin: bool
    options: frozenset[str]  # the options of the built-in model that its class accepts
    default_slices: int  # how many slices it runs unless it is given a count

    @classmethod
    def of(cls, blueprint: Blueprint, tp: int) -> "ModelFacts":
        model = blueprint.build_on_meta(tp)
        slices = [module.slices for module in model.modules() if isinstance(module, ParallelContextDecoder)]
        return cls(
            blueprint=blueprint,
            parameters=ParameterCounts.of(model),
            builtin=is_builtin(model),
            options=blueprint.accepted_options(),
            default_slices=max(slices, default=1),
        )
