"""The bytes that a pipeline's stages hold: whatever the schedule, and from one action to another."""

from collections.abc import Sequence
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from stretto.comm.pipe import OUTBOX
from stretto.overlap.pipeline import Stage
from stretto.overlap.pipeline.scheduler import INBOX
from stretto.planning import footprint
from stretto.planning.facts import ModelFacts
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan


class StageMemory:
    """For the `units` of `plan`. Its arrays have one entry for each part of the model."""

    def __init__(self, model: ModelFacts, plan: "Plan", units: UnitSizes) -> None:
        self.model, self.plan, self.units = model, plan, units
        self.shape, self.size = model.blueprint.architecture, plan.dtype.itemsize
        state = cache(partial(footprint.state, plan))  # most parts are alike
        self.state = [state(part.local_trained, part.local_frozen) for part in model.parts]
        # Bytes for each token.
        self.stream = self.size * self.shape.hidden_size / plan.tp
        self.activations = self.size * footprint.kept_values(model, plan, plan.recompute)
        self.factors = self.size * np.array([part.factors for part in model.parts])
        self.history = self.size * model.history
        self.history_gradients = 4 * model.history  # in fp32
        self.states = 4 * model.states  # bytes for each slice

    def least_by_part(self) -> np.ndarray:
        """What each part takes along to whichever rank gets it."""
        units = self.units
        live = units.tokens.max() if self.plan.recompute == "slice" else units.longest_chain
        history = units.stored.max() * (self.history + self.history_gradients)
        history += max(units.states[chain].sum() for chain in units.chains) * self.states
        return np.array([sum(needs.values()) for needs in self.state]) + live * self.activations + history

    def held(self, stages: Sequence[Stage], recomputes: np.ndarray) -> tuple[np.ndarray, ...]:
        """The `kept`, `factors` and `recomputed` of `Work`, as `[units, stages]` like `recomputes`."""
        tokens = self.units.tokens[:, None]
        inputs = tokens * self.inputs(stages) * (np.arange(len(stages)) > 0)
        # The stream that came in is among the activations.
        graph = tokens * (sum_by_stage(self.activations, stages) + self.inputs(stages) - self.stream)
        kept = np.where(recomputes, inputs, graph)
        recomputed = np.maximum(graph - kept, 0)
        history = sum_by_stage(self.history, stages) + self.size * self._carried_history(stages)
        kept += np.outer(self.units.stored, history)
        kept += np.outer(self.units.states, sum_by_stage(self.states, stages))
        kept[:, -1] += self.units.tokens * self.stream  # what waits for the head, and then its gradient
        factors = tokens * sum_by_stage(self.factors, stages) * footprint.defers_in_stages(self.plan)
        return kept, factors, recomputed

    def inputs(self, stages: Sequence[Stage]) -> np.ndarray:
        """Each stage's, in bytes for each token: the stream, and the values that earlier steps hand on."""
        return self.stream + self.size * np.array([self.model.parts[s.parts.start].carried for s in stages])

    def fixed(self, stages: Sequence[Stage], rank: int) -> dict[str, float]:
        """What a rank needs whatever the schedule, by what it holds."""
        own = [stage for stage in stages if stage.rank == rank]
        parts = [part for stage in own for part in stage.parts]
        needs = {name: sum(self.state[part][name] for part in parts) for name in self.state[0]}
        # A stage runs backward through one chain at a time.
        for_token = self.history_gradients[parts].sum() + 4 * self._carried_history(own).sum()
        gradients = self.units.stored.max() * for_token
        workspace = self.size * max(self._workspace(parts))
        return needs | {"activations": float(gradients + workspace + self._messages(stages, rank))}

    def _carried_history(self, stages: Sequence[Stage]) -> np.ndarray:
        return np.array([self.model.parts[stage.parts.start].carried_history for stage in stages])

    @cached_property
    def _in_backward(self) -> np.ndarray:
        return footprint.backward_values(self.model, self.plan)

    def _workspace(self, parts: Sequence[int]) -> list[float]:
        """The values that some of these parts need for the length of an action. Actions take turns."""
        model, plan, units, shape = self.model, self.plan, self.units, self.shape
        in_steps = units.slice_tokens * self._in_backward[parts].max()
        # The gradient that came in, or that is being exchanged.
        in_steps += units.tokens * (shape.hidden_size + max(model.parts[part].carried for part in parts))
        own, keys = (model.parts[part] for part in parts), units.earlier + units.tokens
        in_backward = footprint.with_attention(in_steps, own, plan, units.slice_tokens, keys)
        found = [in_backward + footprint.weight_gradient_values(model, plan)]
        if 0 in parts and model.trains_embedding and not (model.builtin or plan.sparse_embedding):
            found.append(footprint.head_size(shape, plan))  # the embedding's dense gradient
        if len(model.parts) - 1 in parts:
            tokens = int(units.tokens.max())
            logits = sum(footprint.head_values(model, plan, tokens, int(units.slices.max())))
            found.append(logits + 3 * tokens * shape.hidden_size)  # its input, normed, and their gradients
        return found

    def _messages(self, stages: Sequence[Stage], rank: int) -> float:
        """Those that have arrived and are not yet used, and those that are not known to have left."""
        if len(stages) == 1:
            return 0.0
        sides = sum((i > 0) + (i < len(stages) - 1) for i, stage in enumerate(stages) if stage.rank == rank)
        largest_first = np.sort(self.units.tokens)[::-1].repeat(min(self.plan.micro_batches, OUTBOX + INBOX))
        # A stage's two inboxes are not full at once: what it has yet to run forward is not on its way back.
        inboxes = sum(stage.rank == rank for stage in stages) * largest_first[:INBOX].sum()
        near = [i + shift for i, stage in enumerate(stages) if stage.rank == rank for shift in (0, 1)]
        widest = self.inputs([stages[i] for i in near if i < len(stages)]).max()
        return float(widest * (inboxes + largest_first.repeat(sides)[:OUTBOX].sum()))


def sum_by_stage(by_part: np.ndarray, stages: Sequence[Stage]) -> np.ndarray:
    """Along the last axis. The head is left out, because it is an action of its own."""
    headless = by_part * (np.arange(by_part.shape[-1]) < by_part.shape[-1] - 1)
    return np.add.reduceat(headless, [stage.parts.start for stage in stages], -1)
