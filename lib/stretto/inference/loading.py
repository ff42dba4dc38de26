"""Builds and fills one rank's share of a finished model."""

from collections.abc import Callable, Container
from typing import Any

from torch import Tensor, nn

from stretto.comm.mesh import Mesh, gather, on_first_rank
from stretto.config import ModelParallelConfig, PrecisionConfig
from stretto.inference.trained import Trained
from stretto.models.language_model import LanguageModel
from stretto.models.pipeline import Pipeline, parts_of
from stretto.nn.state import materialize, move_buffers, parameters_on_meta
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.inference import ForwardPlan, ForwardPlanner
from stretto.planning.layout import choose_slices
from stretto.planning.plan import require_compiler
from stretto.planning.precision import precision_on, weight_dtype
from stretto.training.checkpoint import Saved


class ModelLoader:
    """Every rank must make one. What it loads is ready for inference."""

    def __init__(
        self,
        trained: Trained,
        mesh: Mesh,
        train: PrecisionConfig,
        parallel: ModelParallelConfig,
        compiled: bool = False,
    ) -> None:
        self.trained, self.mesh, self.parallel = trained, mesh, parallel
        self.hardware = Hardware.weakest(gather(Hardware.of(mesh.device, mesh.world), mesh.control))
        precision = precision_on(self.hardware, train)
        if compiled:
            require_compiler(self.hardware)
        self.dtype = weight_dtype(precision)
        self.options = {"compiled": compiled, "wire": parallel.wire, "fp8": precision == "fp8"}

    def plan[T](self, make: Callable[[ForwardPlanner], T]) -> T:
        """The first rank plans for all, because different CPUs could break a tie differently."""
        facts = ModelFacts.of(self.trained.blueprint, self.mesh.tp)
        planner = ForwardPlanner(facts, self.hardware, self.dtype, self.parallel)
        return on_first_rank(self.mesh, lambda: make(planner))

    def load(self) -> nn.Module:
        """All layers."""
        model = self._build(slices=choose_slices(self.parallel))
        self._fill(model)
        return model

    def load_stages(self, plan: ForwardPlan) -> Pipeline:
        with parameters_on_meta():  # or a user's class would make all of its layers on every rank
            model = self._build()
        assert isinstance(model, LanguageModel)
        model.decoder.slices, parts = plan.slices, parts_of(model)
        own = [parts[place] for rank, places in plan.stages if rank == self.mesh.pp_rank for place in places]
        self._fill(model, {parameter for part in own for parameter in part.parameters()})
        return Pipeline(model, plan.stages, self.mesh.pp_group)

    def _build(self, **options: Any) -> nn.Module:
        model = self.trained.blueprint.build(self.mesh.tp_group, **self.options, **options)
        for parameter in model.parameters():  # buffers keep their dtype, as they do in training
            parameter.data = parameter.data.to(self.dtype)
        return model.eval()

    def _fill(self, model: nn.Module, only: Container[Tensor] | None = None) -> None:
        weights = self.trained.weights
        materialize(model, weights.fill, self.mesh.device, only)
        if isinstance(weights, Saved):
            weights.load_buffers(model)
        move_buffers(model, self.mesh.device)
