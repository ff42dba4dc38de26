"""What planning needs to know about a model, read from a build that holds no memory."""

import math
from collections.abc import Callable
from dataclasses import astuple, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from stretto.models.config import GPTConfig
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline import Part, parts_of, why_unstageable
from stretto.nn import ParallelContextDecoder, shards
from stretto.nn.builtin import is_builtin
from stretto.nn.costs import Arithmetic
from stretto.nn.linear import parallel_linears
from stretto.nn.output_scale import OutputScale
from stretto.planning.blueprint import Blueprint
from stretto.planning.sublayers import Sublayer, sublayers_of


@dataclass(frozen=True)
class ParameterCounts:
    """Counts of the whole model, and of its first tensor-parallel rank, which holds the most."""

    trained: int
    frozen: int
    local_trained: int
    local_frozen: int

    @classmethod
    def of(cls, model: nn.Module) -> "ParameterCounts":
        # These stored numbers are parameters only so that checkpoints hold them.
        constants = {id(module.weight) for module in model.modules() if isinstance(module, OutputScale)}
        parts = [part for part in shards(model) if id(part.parameter) not in constants]
        trained = [part for part in parts if part.parameter.requires_grad]
        frozen = [part for part in parts if not part.parameter.requires_grad]
        # Several shards can be parts of one logical tensor, which counts once.
        return cls(
            trained=sum({part.name: math.prod(part.shape) for part in trained}.values()),
            frozen=sum({part.name: math.prod(part.shape) for part in frozen}.values()),
            local_trained=sum(part.parameter.numel() for part in trained),
            local_frozen=sum(part.parameter.numel() for part in frozen),
        )


class StepShape(NamedTuple):
    """What decides a step's memory. The embedding and the head have no sublayers."""

    sublayers: tuple[Sublayer, ...] = ()
    has_norm: bool = False
    has_post_norm: bool = False

    def total(self, value: Callable[[Sublayer], float]) -> float:
        return sum(map(value, self.sublayers))


@dataclass(frozen=True)
class PartFacts:
    """About the embedding, one step of a block, or the head."""

    layer: int | None  # None for the embedding and the head
    shape: StepShape
    arithmetic: Arithmetic
    local: Arithmetic  # the first tensor-parallel rank's, with LoRA's matmuls
    feeds: bool  # whether it has a feed-forward network
    parameters: frozenset[str]
    # On the first tensor-parallel rank. A parameter counts in the first part that uses it.
    local_trained: int
    local_frozen: int
    # Values for each token.
    factors: int  # that its queued weight gradients hold
    carried: int  # that cross a cut just before it, beside the residual stream
    carried_history: int  # those of them that are keys and values, which later tokens read too

    @classmethod
    def of_all(cls, model: LanguageModel, config: GPTConfig, tp: int) -> tuple["PartFacts", ...]:
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        uncounted, found = set(names), []
        layers = [layer for layer, block in enumerate(model.decoder.blocks) for _ in block.steps()]
        for part, layer in zip(parts_of(model), [None, *layers, None], strict=True):
            parameters, arithmetic = part.parameters(), Arithmetic.of(part.modules)
            own = [parameter for parameter in parameters if parameter in uncounted]
            shape = StepShape()
            if layer is not None:
                mixes = arithmetic.attention > 0 or model.decoder.blocks[layer].attention in part.modules
                shape = _step_shape(config, layer, tp, part, mixes)
            uncounted.difference_update(own)
            found.append(
                cls(
                    layer,
                    shape,
                    arithmetic,
                    Arithmetic.of(part.modules, local=True),
                    part.feeds,
                    frozenset(names[parameter] for parameter in parameters),
                    sum(parameter.numel() for parameter in own if parameter.requires_grad),
                    sum(parameter.numel() for parameter in own if not parameter.requires_grad),
                    _factors(part),
                    sum(value.width(tp) for value in part.carried),
                    sum(value.width(tp) for value in part.carried if value.attended),
                )
            )
        return tuple(found)

    @property
    def attends(self) -> bool:
        return self.arithmetic.attention > 0


def _step_shape(config: GPTConfig, layer: int, tp: int, part: Part, mixes: bool) -> StepShape:
    """A user's class can have more blocks than its config has layers, and steps of its own."""
    spec = config.layer(min(layer, config.layers - 1))
    mixer, feed_forward, *others = sublayers_of(config, spec, tp)
    sublayers = [mixer] * mixes + [feed_forward] * part.feeds
    if others and not sublayers:
        return StepShape(tuple(others), has_post_norm=True)
    return StepShape(tuple(sublayers), spec.norms != "after", spec.norms != "before")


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
        """`[fields, parts]` of `Arithmetic`. A search reads it for each of hundreds of layouts."""
        return np.array([part.local for part in self.parts], dtype=float).T

    @property
    def trains_embedding(self) -> bool:
        """Whole, and not only some rows."""
        return self.parts[0].local_trained > self.parts[0].local_frozen

    @property
    def trains_head(self) -> bool:
        return self.parts[-1].arithmetic.trained >= self.parts[-1].arithmetic.matmuls

    @cached_property
    def is_step(self) -> np.ndarray:
        return np.array([part.layer is not None for part in self.parts])

    @cached_property
    def layers(self) -> np.ndarray:
        """Of each step."""
        return np.array([part.layer for part in self.parts[1:-1]])

    @cached_property
    def local_parameters(self) -> np.ndarray:
        """`[2, parts]`: trained and frozen."""
        return np.array([(part.local_trained, part.local_frozen) for part in self.parts], dtype=float).T

    @cached_property
    def in_steps(self) -> list[Arithmetic]:
        """The sums over the steps that have the same window."""
        steps = [part.arithmetic for part in self.parts[1:-1]]
        windows = sorted({step.window for step in steps})
        return [Arithmetic.total(step for step in steps if step.window == window) for window in windows]

    @cached_property
    def _shapes(self) -> tuple[list[StepShape], np.ndarray]:
        distinct = list(dict.fromkeys(part.shape for part in self.parts))
        return distinct, np.array([distinct.index(part.shape) for part in self.parts])

    def by_part(self, value: Callable[[StepShape], float]) -> np.ndarray:
        """The `value` of each step, and 0 for the embedding and the head. Most steps are alike."""
        distinct, places = self._shapes
        return np.array([value(shape) for shape in distinct], dtype=float)[places] * self.is_step

    @cached_property
    def history(self) -> np.ndarray:
        """By part, the values that a token leaves for the later tokens of its row."""
        return self.by_part(lambda step: step.total(lambda each: each.history))

    @cached_property
    def states(self) -> np.ndarray:
        """By part, the fp32 values that a slice leaves for the next."""
        return self.by_part(lambda step: step.total(lambda each: each.state))

    @classmethod
    def of(cls, blueprint: Blueprint, tp: int) -> "ModelFacts":
        shape = blueprint.architecture
        if shape.layer_specs or blueprint.target or blueprint.lora:
            return cls._of_built(blueprint, tp, blueprint.build_on_meta(tp))
        # To build a hundred equal layers for each `tp` would take seconds.
        model = replace(blueprint, architecture=shape.shrunk(1)).build_on_meta(tp)
        assert isinstance(model, LanguageModel)
        return cls._of_built(blueprint, tp, model)._repeated(ParameterCounts.of(model.decoder.blocks))

    @classmethod
    def _of_built(cls, blueprint: Blueprint, tp: int, model: nn.Module) -> "ModelFacts":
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
            parts=PartFacts.of_all(in_parts, blueprint.architecture, tp),
            unstageable=unstageable,
        )

    def _repeated(self, block: ParameterCounts) -> "ModelFacts":
        """For all layers, from the facts of a build that has only the first."""
        (first, *steps, last), layers = self.parts, self.blueprint.architecture.layers
        repeated = [
            replace(
                step,
                layer=layer,
                parameters=frozenset(name.replace(".0.", f".{layer}.", 1) for name in step.parameters),
            )
            for layer in range(layers)
            for step in steps
        ]
        counts = zip(astuple(self.parameters), astuple(block), strict=True)
        parameters = ParameterCounts(*(count + (layers - 1) * in_block for count, in_block in counts))
        return replace(self, parameters=parameters, parts=(first, *repeated, last))
