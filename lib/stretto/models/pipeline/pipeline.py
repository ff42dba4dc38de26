"""One rank's share of a model that is cut into stages."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.errors import StrettoError
from stretto.models.inputs import Inputs
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline.generation import StagedDecoder
from stretto.models.pipeline.parts import parts_of, require_apart, why_unstageable
from stretto.models.pipeline.stage import StageRunner
from stretto.models.pipeline.training_walk import TrainingWalk, Watcher
from stretto.models.pipeline.units import units_in
from stretto.models.pipeline.walk import ForwardWalk, Route
from stretto.nn.builtin import is_builtin
from stretto.nn.state import move_to_meta
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.pipeline import Action, Stage, forward_only, units_of

UNITS_TO_FILL = 16  # for each further rank: with so many, filling and draining take a seventeenth of the time


class Pipeline:
    """Runs this rank's `stages` of `model`. Other ranks' parameters stay on the meta device, or go there.

    Every rank of `group` makes the same calls with the same batches. Each returns its own terms of the loss:
    the head's and its sublayers' auxiliary ones. Their sum over the group is the model's summed loss.
    """

    def __init__(self, model: nn.Module, stages: Sequence[Stage], group: ProcessGroup | None) -> None:
        if reason := why_unstageable(model):
            raise StrettoError(f"{type(model).__name__} cannot be cut into stages: {reason}.")
        assert isinstance(model, LanguageModel)
        self.model, self.stages, self.group = model, stages, group
        self.rank, self.builtin = group.rank() if group else 0, is_builtin(model)
        parts = parts_of(model)
        names: dict[Tensor, str] = {parameter: name for name, parameter in model.named_parameters()}
        require_apart([[names[p] for p in part.parameters()] for part in parts], stages)
        own = {
            i: [parts[p] for p in stage.parts] for i, stage in enumerate(stages) if stage.rank == self.rank
        }
        self.modules = [module for parts in own.values() for part in parts for module in part.modules]
        # By the number of each of this rank's stages.
        self.parameters = {i: [p for part in parts for p in part.parameters()] for i, parts in own.items()}
        self.held = {parameter for parameters in self.parameters.values() for parameter in parameters}
        for parameter in names.keys() - self.held:
            move_to_meta(parameter)

    def add_gradients(
        self,
        batches: Sequence[Inputs],
        actions: Sequence[Action],
        gradients: WeightGradients,
        seeds: Sequence[int] | None = None,
        before_forward: Callable[[Sequence[Tensor]], None] = lambda parameters: None,
        on_complete: Callable[[Tensor], None] = lambda parameter: None,
    ) -> Tensor:
        """Add the gradient of `gradients.scale` times the summed loss to the sums, and return that product.

        `actions` are a schedule for these batches, or for more. `before_forward` is told which parameters are
        about to be read, and `on_complete` each one whose sum has its last gradient.
        """
        decoder = self.model.decoder
        if not self.builtin:
            decoder.guards.compare_ranks(self.modules, decoder.group, self.model.device)
        seeds = seeds or torch.randint(2**62, (len(batches),), device="cpu").tolist()
        runner = StageRunner(self.model, gradients if self.builtin else None)
        units, watcher = units_in(batches, seeds, decoder.group.size), Watcher(before_forward, on_complete)
        return TrainingWalk(self.route(), runner, units, gradients, watcher).run(actions)

    @torch.no_grad()
    def loss(self, batches: Sequence[Inputs]) -> Tensor:
        """The more batches it is given at once, the less of its time the pipeline fills and drains."""
        units = units_in(batches, range(len(batches)), self.model.decoder.group.size)
        walk = ForwardWalk(self.route(), StageRunner(self.model, None), units)
        return walk.run(forward_only(len(units), len(self.stages)))

    def batches_to_fill(self, most_units: float = math.inf) -> int:
        """How many batches to give `loss` at once."""
        decoder, ranks = self.model.decoder, self.group.size() if self.group else 1
        units = min(UNITS_TO_FILL * (ranks - 1), most_units)
        return max(math.ceil(units / len(units_of(decoder.slices, decoder.group.size))), 1)

    @property
    def can_generate(self) -> bool:
        """A `generate` method of a user's would expect all layers on its rank."""
        return getattr(self.model.generate, "__func__", None) is LanguageModel.generate

    def generate(
        self, prompts: Sequence[Sequence[int]], *, slices: int = 1, **options: Any
    ) -> Iterator[list[int | None]]:
        """As the model's `generate`. The prompts go through the stages in so many `slices`."""
        if not self.can_generate:
            raise StrettoError(
                f"{type(self.model).__name__} has a generate method of its own, which a pipeline would not "
                "call. Remove it, or set parallel.pp=1."
            )
        return self.model.generate(prompts, decoder=partial(StagedDecoder, self.route(), slices), **options)

    def route(self) -> Route:
        """An engine may have cast or moved the parameters since the last call."""
        like = next(p for parameters in self.parameters.values() for p in parameters)
        return Route(self.stages, self.group, self.rank, self.parameters, like.dtype, like.device)
