"""CUDA graphs: a micro-batch's passes, collectives included, as one launch."""

from collections import Counter
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from stretto.models.config import GPTConfig
from stretto.models.inputs import Inputs
from stretto.models.language_model import LanguageModel
from stretto.ops.attention_cuda import is_fused
from stretto.runtime.capture import Recorder, Replay, everywhere

WARM_UP = 2  # plain passes of a shape before it is captured: compilers and NCCL cannot start up in a capture
MOST = 32  # graphs for training, and as many for evaluation; further shapes run plainly


def can_capture_forward(shape: GPTConfig, device: torch.device, dtype: torch.dtype) -> bool:
    """Whether an evaluation never needs the host."""
    return is_fused(torch.empty(1, 1, shape.head_size or 0, device=device, dtype=dtype))


def can_capture(shape: GPTConfig, recompute: str, device: torch.device, dtype: torch.dtype) -> bool:
    """The same for training. Dropout and recomputation read and set random state on the host."""
    dropout = shape.dropout or shape.attention_dropout or shape.embedding_dropout
    return can_capture_forward(shape, device, dtype) and not dropout and recompute == "none"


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
