"""Stretto's engine on one rank of a pipeline."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from stretto.comm.mesh import Mesh
from stretto.data import Batch
from stretto.models.inputs import Inputs
from stretto.models.pipeline import Pipeline
from stretto.models.pipeline.warm_up import warm_up
from stretto.nn import Fill
from stretto.overlap.pipeline import Kind
from stretto.planning.pipeline import PipelinePlan
from stretto.training.engines.flat import FlatEngine

PASSES_IN_A_STEP = 3  # forward and backward take about as long as so many forward passes


class PipelineEngine(FlatEngine):
    """A step's micro-batches run as one schedule, or as several if they are very many."""

    def __init__(
        self, plan: PipelinePlan, model: nn.Module, fill: Fill, mesh: Mesh, *arguments: Any, **options: Any
    ) -> None:
        self.pipeline, self.actions = Pipeline(model, plan.stages, mesh.pp_group), plan.timeline.actions
        self.in_schedule, decoder = plan.micro_batches, self.pipeline.model.decoder
        decoder.slices, decoder.horizon = plan.slices, plan.horizon  # to cut rows as the schedule assumes
        super().__init__(model, fill, mesh, *arguments, **options, held=self.pipeline.held)
        self.needs_warm_up = bool(mesh.pp > 1 and decoder.backend and self.builtin)
        # A stop signal is noticed between two calls, so none should take longer than a step does.
        units = sum(action.kind is Kind.LOSS for action in self.actions)
        self.evaluated_at_once = self.pipeline.batches_to_fill(most_units=PASSES_IN_A_STEP * units)

    def accumulate(
        self, batches: Sequence[Batch], scale: float, seeds: Sequence[int] | None = None
    ) -> Tensor:
        self.gradients.scale.fill_(scale)
        if self.needs_warm_up:
            warm_up(self.pipeline, self._prepared(batches[:1])[0], self.actions, self.gradients)
            self.needs_warm_up = False
        self._start_gathering()
        reducer = self._new_reducer()

        def on_complete(parameter: Tensor) -> None:
            if reducer and self.overlap_reduction:
                reducer.arrived(parameter)

        size, losses = self.in_schedule or len(batches), []
        for start in range(0, len(batches), size):
            own, is_last = slice(start, start + size), start + size >= len(batches)
            losses.append(
                self.pipeline.add_gradients(
                    self._prepared(batches[own]),
                    self.actions,
                    self.gradients,
                    seeds and seeds[own],
                    self._wait_for,
                    on_complete if is_last else lambda parameter: None,
                )
            )
        if reducer:
            reducer.finish()
        self.stale = False
        if self.rows:
            self.rows.reduce(batch.ids for batch in batches)
        return torch.stack(losses).sum()

    def evaluate(self, batch: Batch) -> Tensor:
        return self.evaluate_all([batch])

    def evaluate_all(self, batches: Sequence[Batch]) -> Tensor:
        with self.whole():
            return self.pipeline.loss(self._prepared(batches))

    @property
    def generator(self) -> Any:
        if self.pipeline.can_generate:
            return self.pipeline
        return self.model if self.mesh.pp == 1 else None

    def _prepared(self, batches: Sequence[Batch]) -> list[Inputs]:
        return [self.pipeline.model.prepare(batch.ids, batch.labels, batch.offsets) for batch in batches]

    def _wait_for(self, parameters: Sequence[Tensor]) -> None:
        """A user's code may read any of the rank's weights."""
        if self.gatherer and self.builtin:
            self.gatherer.wait_for(self.gatherer.needed_for(parameters))
        elif self.gatherer:
            self.gatherer.finish()

    def _hook_into_forward(self) -> list[RemovableHandle]:
        return []  # each stage waits for its weights before its first action
