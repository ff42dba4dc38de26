"""One rank's walk through a step's actions. `overlap/pipeline/actions.py` says why it cannot deadlock."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.comm.pipe import Pipe
from stretto.errors import StrettoError
from stretto.models.pipeline.stage import StageResult, StageRunner
from stretto.models.pipeline.units import Unit
from stretto.overlap.history import StoredHistory
from stretto.overlap.pipeline import Action, Kind, Stage, chains_of
from stretto.runtime.private import labelled


class Route(NamedTuple):
    """The stages that the units go through, and this rank's place among them."""

    stages: Sequence[Stage]
    group: ProcessGroup | None
    rank: int
    parameters: Mapping[int, Sequence[Tensor]]  # of this rank's stages, by their number
    dtype: torch.dtype  # of the residual stream between stages
    device: torch.device


class ForwardWalk:
    """Forward actions and losses, without gradients."""

    def __init__(self, route: Route, runner: StageRunner, units: Sequence[Unit]) -> None:
        self.route, self.runner, self.units, self.pipe = route, runner, units, Pipe(route.group)
        if len(runner.parts) != route.stages[-1].parts.stop:
            raise StrettoError(
                "The model's number of blocks or steps has changed since it was cut into stages. "
                "Keep both fixed, and let a step that is to be skipped return zeros."
            )
        chains = chains_of([unit.slices[0].reads_past for unit in units])
        self.chains = {unit: chain for chain in chains for unit in chain}
        self.histories: dict[tuple[range, int], StoredHistory] = {}  # by chain and stage
        self.inbox: dict[tuple[Kind, int, int], Callable[[], Tensor]] = {}  # by the action that will read it
        self.total = torch.zeros(
            (), dtype=torch.promote_types(route.dtype, torch.float32), device=route.device
        )

    def run(self, actions: Sequence[Action]) -> Tensor:
        """Without its later chains, a schedule is one for the earlier."""
        stages, rank = self.route.stages, self.route.rank
        actions = [action for action in actions if action.unit < len(self.units)]
        assert sum(action.kind is Kind.LOSS for action in actions) == len(self.units)
        for action in actions:
            source, destination = stages[action.stage].rank, action.destination(len(stages))
            if source == rank:
                with labelled(f"{action.kind.name.lower()}: unit {action.unit}, stage {action.stage}"):
                    self._act(action)
            elif destination is not None and stages[destination].rank == rank:
                inbox = self.pipe.receive(
                    self._new_message(action.unit, max(action.stage, destination)), source
                )
                self.inbox[action.kind, action.unit, destination] = inbox
        self.pipe.finish()
        return self.total

    def _act(self, action: Action) -> None:
        if action.kind is Kind.LOSS:
            self.total += self.runner.loss(self.units[action.unit], self._take(action))
            return
        result = self._run_stage(action, self._take(action) if action.stage else None)
        self._count(result.losses)
        self._pass_on(action, result.stream)
        if action.unit == self.chains[action.unit][-1]:
            del self.histories[self.chains[action.unit], action.stage]

    def _run_stage(self, action: Action, stream: Tensor | None) -> StageResult:
        parts, unit = self.route.stages[action.stage].parts, self.units[action.unit]
        chain = [self.units[each] for each in self.chains[action.unit]]
        result = self.runner.forward(parts, unit, stream, self._history(action), chain)
        if not torch.is_grad_enabled():
            unit.forget_tables()
        return result

    def _history(self, action: Action) -> StoredHistory:
        key = chain, _ = self.chains[action.unit], action.stage
        if key not in self.histories:
            self.histories[key] = StoredHistory([s for unit in chain for s in self.units[unit].slices])
        return self.histories[key]

    def _count(self, losses: Sequence[Tensor]) -> None:
        for loss in losses:
            self.total += loss.detach()

    def _take(self, action: Action) -> Tensor:
        with labelled("pipeline: wait"):
            return self.inbox.pop((action.kind, action.unit, action.stage))()

    def _pass_on(self, action: Action, x: Tensor) -> None:
        x, destination = x.detach().to(self.route.dtype), action.destination(len(self.route.stages))
        if destination is None:  # the head follows the last stage
            self.inbox[Kind.LOSS, action.unit, action.stage] = lambda: x
        elif (rank := self.route.stages[destination].rank) == self.route.rank:
            self.inbox[action.kind, action.unit, destination] = lambda: x
        else:
            self.pipe.send(x, rank)

    def _new_message(self, unit: int, stage: int) -> Tensor:
        """For what enters the `stage`, or for the gradient of that."""
        message = self.runner.message(self.route.stages[stage].parts.start, self.units[unit])
        return torch.empty(message.shape, dtype=self.route.dtype, device=self.route.device)
