"""CUDA graphs: a micro-batch's passes, collectives included, as one launch."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.nn import GPTConfig, LanguageModel
from stretto.nn.inputs import Inputs
from stretto.ops.attention_cuda import is_fused

WARM_UP = 2  # plain passes of a shape before it is captured: compilers and NCCL cannot start up in a capture
MOST = 32  # graphs for training, and as many for evaluation; further shapes run plainly

Replay = Callable[[], Tensor]


def can_capture_forward(shape: GPTConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether an evaluation never needs the host."""
    return is_fused(torch.empty(1, 1, shape.head_size or 0, device=device, dtype=dtype))


def can_capture(shape: GPTConfig, recompute: str, device: torch.device, dtype: torch.dtype) -> bool:
    """The same for training. Dropout and recomputation read and set random state on the host."""
    dropout = shape.dropout or shape.attention_dropout or shape.embedding_dropout
    return can_capture_forward(shape, device, dtype) and not dropout and recompute == "none"


class Recorder:
    """Captures graphs that share one pool of memory, so each result is good only until the next replay."""

    def __init__(self) -> None:
        self.pool: Any = None

    def has_room(self) -> bool:
        """The pool keeps a pass's activations for good, and plain passes need as many again."""
        activations = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
        return torch.cuda.mem_get_info()[0] + cached > 2.5 * activations

    def capture(self, work: Replay) -> Replay:
        """Record `work` without running it."""
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as the one that saves checkpoints, may go on using the GPU.
        with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
            result = work()
        self.pool = graph.pool()

        def replay(operands: Replay = work) -> Tensor:  # holding `work` keeps what the graph reads allocated
            graph.replay()
            return result

        return replay


def everywhere(condition: bool, group: dist.ProcessGroup | None, device: torch.device) -> bool:
    """Whether `condition` holds on every rank. NCCL needs all of them to capture, or none."""
    votes = torch.tensor(int(condition), device=device)
    if group is not None:
        dist.all_reduce(votes, dist.ReduceOp.MIN, group)
    return bool(votes)


class _Graph(NamedTuple):
    inputs: Inputs
    replay: Replay


class GraphedPasses:
    """Runs passes, from a graph once their shape has been seen before.

    The model's gradients must be added to memory that stays in place.
    """

    def __init__(self, model: LanguageModel) -> None:
        self.model, self.recorder = model, Recorder()
        self.scale = torch.zeros((), dtype=torch.float32, device=model.device)
        self.seen: Counter[Hashable] = Counter()
        self.graphs: dict[tuple[str, Hashable], _Graph] = {}

    def __call__(self, ids: Tensor, labels: Tensor, offsets: Tensor, scale: float) -> Tensor:
        """Add the gradient of `scale` times the summed loss, and return that loss."""
        self.scale.fill_(scale)
        return self._launch(self._add_gradient, ids, labels, offsets)

    @torch.no_grad()
    def evaluate(self, ids: Tensor, labels: Tensor, offsets: Tensor) -> Tensor:
        """The summed loss of a model that is in evaluation mode."""
        return self._launch(self._summed_loss, ids, labels, offsets)

    def release(self) -> None:
        """Drop the graphs. NCCL cannot shut a group down while a graph of its collectives exists."""
        self.graphs.clear()
        self.seen.clear()
        self.recorder = Recorder()

    def _launch(
        self, work: Callable[[Inputs], Tensor], ids: Tensor, labels: Tensor, offsets: Tensor
    ) -> Tensor:
        inputs = self.model.prepare(ids, labels, offsets, steady=True)
        key = work.__name__, _signature(inputs)
        self.seen[key] += 1
        if self.seen[key] == WARM_UP + 1 and self._may_capture(key[0]):
            self.graphs[key] = _Graph(inputs, self.recorder.capture(lambda: work(inputs)))
        if key not in self.graphs:
            return work(inputs)
        torch._foreach_copy_(list(self.graphs[key].inputs.tensors()), list(inputs.tensors()))
        return self.graphs[key].replay().clone()

    def _may_capture(self, kind: str) -> bool:
        if self.graphs:
            return sum(other == kind for other, _ in self.graphs) < MOST
        return everywhere(self.recorder.has_room(), self.model.group.process_group, self.model.device)

    def _add_gradient(self, inputs: Inputs) -> Tensor:
        return self.model.add_gradient(inputs, self.scale)

    def _summed_loss(self, inputs: Inputs) -> Tensor:
        return self.model(inputs, reduction="sum")


def _signature(inputs: Inputs) -> Hashable:
    """All that the host reads during a pass."""
    slices = tuple((slice.earlier, *slice.bounds.tolist()) for slice in inputs.slices)
    return slices, tuple(t.rows is None for t in inputs.targets), tuple(x.shape for x in inputs.tensors())
