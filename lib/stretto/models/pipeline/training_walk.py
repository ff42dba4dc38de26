"""A walk that also runs backward. Each unit has an autograd graph of its own in each stage."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from stretto.models.pipeline.stage import StageResult, StageRunner
from stretto.models.pipeline.units import Unit
from stretto.models.pipeline.walk import ForwardWalk, Route
from stretto.overlap.gradients import Task, WeightGradients
from stretto.overlap.pipeline import Action, Kind


class Watcher(NamedTuple):
    before_forward: Callable[[Sequence[Tensor]], None]  # told which parameters are about to be read
    on_complete: Callable[[Tensor], None]  # told each parameter whose sum has its last gradient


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
        self.planned: set[tuple[Kind, int, int]] = set()  # the actions, without their times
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
        grad = stream.grad
        assert grad is not None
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
