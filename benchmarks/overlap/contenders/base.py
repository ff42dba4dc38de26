"""What the benchmark asks of each library."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from benchmarks.overlap.layout import Weights
from benchmarks.overlap.workload import Problem


class CannotRun(Exception):
    """A library has no way to run a workload. The message goes in the table."""


@functools.cache
def _graph_memory() -> "torch.cuda.MemPool":
    """Graphs take turns and nobody reads their results, so they can all use the same memory."""
    return torch.cuda.MemPool()


class Contender(ABC):
    # True for libraries whose activations are [length, batch, hidden]. The transposition is not timed.
    length_first = False

    def __init__(self, problem: Problem, group: ProcessGroup, options: list[str]) -> None:
        self.problem, self.config, self.group, self.options = problem, problem.config, group, options
        self.x = self._turn(problem.x).clone().requires_grad_()
        self.grad = self._turn(problem.grad)
        self.model = self.build()

    @abstractmethod
    def build(self) -> nn.Module:
        """This rank's part of the stack, holding the problem's weights."""

    @abstractmethod
    def share(self, whole: Weights) -> Weights:
        """This rank's part of whole weights or gradients, under the model's own names."""

    def forward(self) -> Tensor:
        return self.model(self.x)

    def gradients(self) -> Weights:
        return {name: parameter.grad for name, parameter in self.model.named_parameters()}

    def passes(self) -> Tensor:
        """Forward and backward on each micro-batch, adding up the gradients. Returns the last output."""
        for _ in range(self.problem.workload.micro_batches):
            y = self.forward()
            y.backward(self.grad)
        return y

    def step(self) -> None:
        self.passes()
        self.clear()

    def prepare(self) -> Callable[[], None]:
        """The step to time on the link as it now is: a graph keeps the modelled link's speed."""
        if "graph" not in self.options:
            return self.step
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=_graph_memory().id, capture_error_mode="thread_local"):
            self.step()
        return graph.replay

    def error(self, out: Tensor, x_grad: Tensor, gradients: Weights) -> Tensor:
        """The largest relative distance from the reference, over the output and every gradient."""
        ours, count = self.passes(), self.problem.workload.micro_batches
        pairs = [(self._turn(ours.detach()), out), (self._turn(self.x.grad) / count, x_grad)]
        found = self.gradients()
        pairs += [(found[name] / count, expected) for name, expected in self.share(gradients).items()]
        self.clear()
        return torch.stack([(a - b).norm() / b.norm() for a, b in pairs]).max()

    def _turn(self, x: Tensor) -> Tensor:
        return x.transpose(0, 1).contiguous() if self.length_first else x

    def clear(self) -> None:
        self.x.grad = None
        self.model.zero_grad()
