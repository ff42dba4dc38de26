"""What planning needs to know about a model, read from a build that holds no memory."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from torch import Tensor, nn

from stretto.models.language_model import LanguageModel
from stretto.models.pipeline import Part, parts_of, why_unstageable
from stretto.nn import ParallelContextDecoder, shards
from stretto.nn.builtin import is_builtin
from stretto.nn.costs import Arithmetic
from stretto.nn.linear import QKVParallelLinear, parallel_linears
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
class PartFacts:
    """About the embedding, one step of a block, or the head."""

    name: str
    arithmetic: Arithmetic
    local: Arithmetic  # the first tensor-parallel rank's, with LoRA's matmuls
    is_step: bool
    feeds: bool  # whether it has a feed-forward network
    parameters: frozenset[str]
    # On the first tensor-parallel rank. A parameter counts in the first part that uses it.
    local_trained: int
    local_frozen: int
    factors: int  # values for each token that its queued weight gradients hold

    @classmethod
    def of_all(cls, model: LanguageModel) -> tuple["PartFacts", ...]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        uncounted, found = set(names), []
        for part in parts_of(model):
            own = [parameter for parameter in part.parameters() if parameter in uncounted]
            uncounted.difference_update(own)
            found.append(
                cls(
                    part.name,
                    Arithmetic.of(part.modules),
                    _local_arithmetic(part),
                    part.step is not None,
                    part.feeds,
                    frozenset(names[parameter] for parameter in part.parameters()),
                    sum(parameter.numel() for parameter in own if parameter.requires_grad),
                    sum(parameter.numel() for parameter in own if not parameter.requires_grad),
                    _factors(part),
                )
            )
        return tuple(found)

    @cached_property
    def attends(self) -> bool:
        return self.arithmetic.attention > 0


def _local_arithmetic(part: Part) -> Arithmetic:
    layers = parallel_linears(part.modules)
    matrices = [p for layer in layers for p in layer.parameters(recurse=False) if p.dim() == 2]
    queries = (layer.spans[0][0] for layer in layers if isinstance(layer, QKVParallelLinear))
    return Arithmetic(
        sum(matrix.numel() for matrix in matrices),
        sum(matrix.numel() for matrix in matrices if matrix.requires_grad),
        sum(2 * len(span) for span in queries),
    )


def _factors(part: Part) -> int:
    """Each trained matrix leaves its input, and the gradient of its output."""
    matrices = [matrix for layer in parallel_linears(part.modules) for matrix in layer.trained_matrices()]
    return sum(m.parts[0].shape[1] + sum(map(len, m.parts)) for m in matrices) if part.step else 0


@dataclass(frozen=True)
class ModelFacts:
    """The facts about a model at one tensor-parallel size."""

    blueprint: Blueprint
    tp: int
    parameters: ParameterCounts
    builtin: bool
    options: frozenset[str]  # the options of the built-in model that its class accepts
    default_slices: int  # how many slices it runs unless it is given a count
    parts: tuple[PartFacts, ...]  # between which a pipeline can be cut
    unstageable: str | None = None  # why it cannot; the parts are then the built-in model's of that shape

    @cached_property
    def local_arithmetic(self) -> np.ndarray:
        """`[3, parts]`, for the fields of `Arithmetic`. A search reads it for each of hundreds of layouts."""
        return np.array([part.local for part in self.parts], dtype=float).T

    @cached_property
    def kinds(self) -> np.ndarray:
        """`[3, parts]`: whether each is a step, attends, and has a feed-forward network."""
        return np.array([(part.is_step, part.attends, part.feeds) for part in self.parts]).T

    @cached_property
    def in_steps(self) -> Arithmetic:
        """Of all blocks together."""
        return Arithmetic(*np.sum([part.arithmetic for part in self.parts if part.is_step], 0).tolist())

    @classmethod
    def of(cls, blueprint: Blueprint, tp: int) -> "ModelFacts":
        model = blueprint.build_on_meta(tp)
        slices = [module.slices for module in model.modules() if isinstance(module, ParallelContextDecoder)]
        unstageable = why_unstageable(model)
        in_parts = Blueprint(blueprint.architecture).build_on_meta(tp) if unstageable else model
        assert isinstance(in_parts, LanguageModel)
        return cls(
            blueprint=blueprint,
            tp=tp,
            parameters=ParameterCounts.of(model),
            builtin=is_builtin(model),
            options=blueprint.accepted_options(),
            default_slices=max(slices, default=1),
            parts=PartFacts.of_all(in_parts),
            unstageable=unstageable,
        )
