"""One rank's walk through a step's actions. `overlap/pipeline/actions.py` says why it cannot deadlock."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge
from torch.distributed import ProcessGroup

from stretto.comm.pipe import Pipe
from stretto.errors import StrettoError
from stretto.models.pipeline.stage import StageResult, StageRunner
from stretto.models.pipeline.units import Unit
from stretto.overlap.gradients import Task, WeightGradients
from stretto.overlap.history import StoredHistory
from stretto.overlap.pipeline import Action, Kind, Stage, chains_of
from stretto.overlap.schedule import shard_length
from stretto.runtime.private import labelled


class Route(NamedTuple):
    stages: Sequence[Stage]
    group: ProcessGroup | None
    rank: int
    parameters: Mapping[int, Sequence[Tensor]]  # of this rank's stages, by their number
    stream: Tensor  # [0, hidden], of the type and on the device of what travels


class Watcher(NamedTuple):
    before_forward: Callable[[Sequence[Tensor]], None]
    on_complete: Callable[[Tensor], None]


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
        self.total = route.stream.new_zeros((), dtype=torch.promote_types(route.stream.dtype, torch.float32))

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
                inbox = self.pipe.receive(self._new_stream(action.unit), source)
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
        x, destination = x.detach().to(self.route.stream.dtype), action.destination(len(self.route.stages))
        if destination is None:  # the head follows the last stage
            self.inbox[Kind.LOSS, action.unit, action.stage] = lambda: x
        elif (rank := self.route.stages[destination].rank) == self.route.rank:
            self.inbox[action.kind, action.unit, destination] = lambda: x
        else:
            self.pipe.send(x, rank)

    def _new_stream(self, unit: int) -> Tensor:
        like, tp = self.route.stream, self.runner.decoder.group.size
        return like.new_empty(
            sum(shard_length(slice, tp) for slice in self.units[unit].slices), like.shape[1]
        )


class _Graph(NamedTuple):
    """The autograd graph of one unit in one stage. It holds the memory of neither stream at its ends."""

    output: GradientEdge | None  # None if nothing before it trains
    losses: list[Tensor]
    history_roots: list[Tensor]
    input_gradient: list[Tensor]  # that backward leaves, except in the first stage


class _Input(torch.autograd.Function):
    """Starts a graph from `stream`. As a leaf it would live as long as the graph, needed or not."""

    @staticmethod
    def forward(ctx: Any, stream: Tensor, leaf: Tensor, gradient: list[Tensor]) -> Tensor:
        ctx.gradient = gradient
        return stream.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None, None]:
        ctx.gradient.append(grad)
        return None, None, None


class TrainingWalk(ForwardWalk):
    def __init__(
        self,
        route: Route,
        runner: StageRunner,
        units: Sequence[Unit],
        gradients: WeightGradients,
        watcher: Watcher,
    ) -> None:
        super().__init__(route, runner, units)
        self.gradients, self.watcher = gradients, watcher
        # By unit and stage.
        self.streams: dict[tuple[int, int], Tensor | None] = {}  # that came in, until they start a graph
        self.graphs: dict[tuple[int, int], _Graph] = {}
        self.tasks: dict[tuple[int, int], list[Task]] = {}
        self.backwards_left = dict.fromkeys(route.parameters, len(units))
        # How many of this rank's stages may still add to each parameter's sum.
        self.users = Counter(p for parameters in route.parameters.values() for p in set(parameters))

    def run(self, actions: Sequence[Action]) -> Tensor:
        self.planned = {(action.kind, action.unit, action.stage) for action in actions}
        return super().run(actions) * self.gradients.scale

    def _act(self, action: Action) -> None:
        match action.kind:
            case Kind.FORWARD:
                self._forward(action)
            case Kind.LOSS:
                self._loss(action)
            case Kind.RECOMPUTE:
                self._build_graph(action)
            case Kind.BACKWARD:
                self._backward(action)
            case Kind.WEIGHTS:
                self._weights(action)

    def _is_planned(self, kind: Kind, action: Action) -> bool:
        return (kind, action.unit, action.stage) in self.planned

    def _forward(self, action: Action) -> None:
        if action.unit == 0:
            self.watcher.before_forward(self.route.parameters[action.stage])
        stream = self._take(action) if action.stage else None
        self.streams[action.unit, action.stage] = stream
        if self._is_planned(Kind.RECOMPUTE, action):
            with torch.no_grad():
                result = self._run_stage(action, stream)
        else:
            result = self._build_graph(action)
        self._pass_on(action, result.stream)

    def _build_graph(self, action: Action) -> StageResult:
        key, gradient = (action.unit, action.stage), list[Tensor]()
        if (stream := self.streams.pop(key)) is not None:
            stream = _Input.apply(stream, stream.new_empty(0).requires_grad_(), gradient)
        result = self._run_stage(action, stream)
        output = get_gradient_edge(result.stream) if result.stream.requires_grad else None
        self.graphs[key] = _Graph(output, result.losses, self._history(action).take_roots(), gradient)
        self._count(result.losses)
        return result

    def _loss(self, action: Action) -> None:
        stream = self._take(action).requires_grad_()
        loss = self.runner.loss(self.units[action.unit], stream)
        loss.backward(self.gradients.scale.to(loss.dtype))
        self._count([loss])
        grad = _gradient_of(stream)
        self.inbox[Kind.BACKWARD, action.unit, action.stage] = lambda: grad

    def _backward(self, action: Action) -> None:
        key, chain = (action.unit, action.stage), self.chains[action.unit]
        # A schedule for other cuts would leave out the gradients of some keys and values.
        done_in_chain = len(self.units) - self.backwards_left[action.stage] - chain[0]
        assert action.unit == chain[-1] - done_in_chain
        graph = self.graphs.pop(key)
        self._run_graph(graph, self._take(action))
        if action.stage:
            self._pass_on(action, graph.input_gradient.pop())
        if action.unit == chain[0]:
            del self.histories[chain, action.stage]
        if action.stage == min(self.route.parameters):
            self.units[action.unit].forget_tables()
        self.tasks[key] = self.gradients.take()
        self.backwards_left[action.stage] -= 1
        if not any(self.backwards_left.values()):
            self._finish_by_parameter()
        elif not self._is_planned(Kind.WEIGHTS, action):
            self._weights(action)

    def _run_graph(self, graph: _Graph, grad: Tensor) -> None:
        roots: list[tuple[Any, Tensor]] = [(graph.output, grad)] if graph.output else []
        roots += [(loss, self.gradients.scale.to(loss.dtype)) for loss in graph.losses if loss.requires_grad]
        roots += [(root, torch.empty_like(root)) for root in graph.history_roots]
        if roots:
            torch.autograd.backward([root for root, _ in roots], [grad for _, grad in roots])

    def _weights(self, action: Action) -> None:
        if (key := (action.unit, action.stage)) not in self.tasks:
            return  # it was among the last, which have run by parameter
        tasks = self.tasks.pop(key)
        while tasks:
            tasks.pop().run()
        if not self.backwards_left[action.stage] and all(stage != action.stage for _, stage in self.tasks):
            for parameter in dict.fromkeys(reversed(self.route.parameters[action.stage])):
                self.users[parameter] -= 1
                if not self.users[parameter]:
                    self.watcher.on_complete(parameter)

    def _finish_by_parameter(self) -> None:
        """Only weight gradients are left. Run each weight's together, so that its sum can leave early."""
        parameters = [p for parameters in self.route.parameters.values() for p in parameters if self.users[p]]
        places = {parameter: place for place, parameter in enumerate(dict.fromkeys(parameters))}
        by_parameter = defaultdict(list)
        while self.tasks:
            for task in self.tasks.pop(next(iter(self.tasks))):
                by_parameter[max(task.parameters, key=places.__getitem__)].append(task)
        for parameter in reversed(places):
            for task in by_parameter.pop(parameter, ()):
                task.run()
            self.watcher.on_complete(parameter)


def _gradient_of(stream: Tensor) -> Tensor:
    assert stream.grad is not None  # the residual connection brings one
    return stream.grad
