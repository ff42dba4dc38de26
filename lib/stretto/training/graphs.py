"""CUDA graphs: the passes of some micro-batches, collectives included, as one launch."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.comm.mesh import Mesh
from stretto.data import Batch
from stretto.models.inputs import Inputs, StaticShapes
from stretto.models.language_model import LanguageModel
from stretto.runtime.capture import Recorder, Replay, everywhere
from stretto.runtime.private import copy_each_, is_profiling
from stretto.runtime.progress import announce

WARM_UP = 2  # plain runs of a shape before it is captured: compilers and NCCL cannot start up in a capture
MOST = 48  # graphs for training, and as many for evaluation; further shapes run plainly

type Work = Callable[[list[Inputs]], Tensor]


class Graphs:
    """Runs the passes of the built-in model, from a graph once their shapes have been seen before.

    NCCL needs all ranks of a collective to capture it together, and to replay that same capture. Training
    has collectives between replicas, so these pad their batches to shapes that they have agreed on.
    """

    def __init__(self, model: LanguageModel, mesh: Mesh) -> None:
        self.model, self.mesh = model, mesh
        self.release()

    def release(self) -> None:
        """Drop the graphs. NCCL cannot shut a group down while a graph of its collectives exists."""
        recorder, mesh = Recorder(), self.mesh
        self.training = _Shelf(recorder, mesh.device, [mesh.tp_group, mesh.dp_group])
        self.evaluation = _Shelf(recorder, mesh.device, [mesh.tp_group])

    def agree_on_shapes(self, batches: Sequence[Batch]) -> StaticShapes:
        """For one step's micro-batches, on all replicas."""
        largest = torch.tensor([self.model.static_shapes(b.labels, b.offsets) for b in batches]).amax(0)
        if self.mesh.replicas > 1:
            dist.all_reduce(largest, dist.ReduceOp.MAX, self.mesh.control)
        return self.training.shapes_for(StaticShapes(*largest.tolist()))

    def train(self, work: Work, inputs: list[Inputs], role: Hashable) -> Tensor:
        """`work(inputs)`, which must write to memory that stays in place. `role` tells its kinds apart."""
        return self.training.launch(work, inputs, role)

    @torch.no_grad()
    def evaluate(self, batch: Batch) -> Tensor:
        """The summed loss of a model that is in evaluation mode."""
        model = self.model
        static = self.evaluation.shapes_for(model.static_shapes(batch.labels, batch.offsets))
        inputs = model.prepare(batch.ids, batch.labels, batch.offsets, static)
        return self.evaluation.launch(lambda one: model(one[0], reduction="sum"), [inputs], None)


class _Graph(NamedTuple):
    inputs: list[Tensor]
    replay: Replay


class _Shelf:
    """Graphs whose collectives are within `groups`."""

    def __init__(
        self, recorder: Recorder, device: torch.device, groups: list[dist.ProcessGroup | None]
    ) -> None:
        self.recorder, self.device, self.groups = recorder, device, groups
        self.seen: Counter[Hashable] = Counter()
        self.graphs: dict[Hashable, _Graph] = {}
        self.shapes: list[StaticShapes] = []
        self.has_room: bool | None = None

    def shapes_for(self, needed: StaticShapes) -> StaticShapes:
        """The tightest of the shapes in use that suit, so that few graphs serve a whole run."""
        if not any(shapes.suit(needed) for shapes in self.shapes):
            self.shapes.append(needed.with_headroom())
        return min((shapes for shapes in self.shapes if shapes.suit(needed)), key=lambda shapes: shapes.grid)

    def launch(self, work: Work, inputs: list[Inputs], role: Hashable) -> Tensor:
        if is_profiling():  # a replay has no named ranges; all ranks trace the same steps
            return work(inputs)
        key = role, *map(_signature, inputs)
        tensors = [x for one in inputs for x in one.tensors()]
        self.seen[key] += 1
        if self.seen[key] == WARM_UP + 1 and len(self.graphs) < MOST and self._has_room():
            self.graphs[key] = _Graph(tensors, self.recorder.capture(lambda: work(inputs)))
        if key not in self.graphs:
            return work(inputs)
        copy_each_(self.graphs[key].inputs, tensors)
        return self.graphs[key].replay().clone()

    def _has_room(self) -> bool:
        if self.has_room is None:
            room = self.recorder.pool is not None or self.recorder.has_room()
            for group in self.groups:
                room = everywhere(room, group, self.device)
            if not room:
                announce("CUDA graphs are off: the GPU has no room to keep a pass's activations twice.")
            self.has_room = room
        return self.has_room


def _signature(inputs: Inputs) -> Hashable:
    """All that the host reads during a pass."""
    slices = tuple((slice.earlier, *slice.bounds.tolist()) for slice in inputs.slices)
    return slices, tuple(t.rows is None for t in inputs.targets), tuple(x.shape for x in inputs.tensors())
