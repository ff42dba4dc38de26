"""Plain PyTorch data parallelism: every replica holds all state, in flat buffers."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.models.language_model import LanguageModel
from stretto.nn import Fill, Shard
from stretto.nn.linear import ParallelLinear
from stretto.nn.sharding import is_foreign
from stretto.training.engines.base import Engine, adopt
from stretto.training.engines.reducer import Reducer, RowReducer, buckets
from stretto.training.engines.state import ParameterGroup, Partition, Segment
from stretto.training.graphs import GraphedPasses

ALIGNMENT = 128  # elements; matrix kernels are slow on weights that do not start on a round address


class PlainEngine(Engine):
    """The host never waits for the device inside a step.

    Each gradient is added to `sums[parameter]`, an fp32 view whose address never changes: by the product
    that makes it, or else as it arrives. So a pass can be captured in a CUDA graph, and `step` reduces
    whatever is still unreduced.
    A captured pass must not be announced as `last`, or the reductions would be captured with it.
    """

    def __init__(
        self, model: nn.Module, fill: Fill, mesh: Mesh, optim: OptimConfig, dtype: torch.dtype, graphs: bool
    ) -> None:
        super().__init__(model, mesh, optim, dtype)
        self.partitions = []
        self.weights: list[Tensor] = []  # for each group, in the model's dtype: the master itself in fp32
        self.grads: list[Tensor] = []
        self.sums: dict[Tensor, Tensor] = {}
        fill = self._source(fill)
        for group in self.groups:
            self._flatten(group, fill)
        for shard in self.frozen:
            adopt(shard.parameter, self._filled(shard, fill).to(dtype))
        self.publish()
        # A user's module may watch or take gradients, so its model's all go through autograd.
        self.built_in = isinstance(model, LanguageModel) and not any(map(is_foreign, model.modules()))
        for layer in _summing_layers(model) if self.built_in else ():
            if layer.weight in self.sums:
                layer.add_gradients_to(self.sums[layer.weight])
        self.graphs = GraphedPasses(model) if graphs and isinstance(model, LanguageModel) else None
        self.reducer: Reducer | None = None
        self.rows: RowReducer | None = None
        if mesh.dp_group is not None:
            self._plan_reduction(mesh.dp_group)

    def _accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        if last and self.reducer:
            self.reducer.arm()
        elif self.graphs:
            return self.graphs(batch.ids, batch.labels, batch.offsets, scale)
        if self.built_in:
            model: Any = self.model
            inputs = model.prepare(batch.ids, batch.labels, batch.offsets)
            loss = model.add_gradient(inputs, torch.full((), scale, device=self.mesh.device))
        else:
            loss = self._loss(batch) * scale
            loss.backward()
        if self.rows:
            self.rows.touch(batch.ids)
        return loss.detach()

    @torch.no_grad()
    def step(self, lr: float) -> Tensor:
        if self.reducer:
            self.reducer.finish()
        if self.rows:
            self.rows.finish()
        norm = self._norm([[grad] for grad in self.grads], partitioned=False)
        scale = self._begin_update(norm)
        for partition, grad, weight in zip(self.partitions, self.grads, self.weights, strict=True):
            self._update(partition, grad, None if weight is partition.master else weight, lr, scale)
            grad.zero_()
        return norm

    def evaluate(self, batch: Batch) -> Tensor:
        if not self.graphs:
            return super().evaluate(batch)
        with self._evaluating():
            return self.graphs.evaluate(batch.ids, batch.labels, batch.offsets)

    def publish(self) -> None:
        for partition, weight in zip(self.partitions, self.weights, strict=True):
            weight.copy_(partition.master)

    def release(self) -> None:
        if self.graphs:
            self.graphs.release()

    def _flatten(self, group: ParameterGroup, fill: Fill) -> None:
        segments, end = [], 0
        for shard, writes in zip(group.shards, self._deal(group.shards), strict=True):
            size = math.prod(shard.local_shape)
            segments.append(Segment(shard, 0, slice(end, end + size), writes))
            end += size + -size % ALIGNMENT
        master = torch.zeros(end, dtype=torch.float32, device=self.mesh.device)
        weight, grad = master.to(self.dtype), torch.zeros_like(master)
        for segment in segments:
            parameter, shape = segment.shard.parameter, segment.shard.local_shape
            master[segment.place] = self._filled(segment.shard, fill).flatten()
            adopt(parameter, weight[segment.place].view(shape))
            self.sums[parameter] = grad[segment.place].view(shape)
            parameter.register_post_accumulate_grad_hook(self._collect)
        self.partitions.append(Partition(group, master, segments))
        self.weights.append(weight)
        self.grads.append(grad)

    def _collect(self, parameter: nn.Parameter) -> None:
        grad, parameter.grad = parameter.grad, None
        if grad is not None:  # or its products have added it already
            _add(self.sums[parameter], grad)
        if self.reducer:
            self.reducer.arrived(parameter)

    def _plan_reduction(self, group: torch.distributed.ProcessGroup) -> None:
        sparse = self._sparse_embedding()
        if sparse is not None:
            self.rows = RowReducer(sparse, self.sums[sparse.parameter], self.mesh)
        found = []
        for partition, grad in zip(self.partitions, self.grads, strict=True):
            segments = partition.segments
            cut = next((i for i, segment in enumerate(segments) if segment.shard is sparse), len(segments))
            found += buckets(grad, segments[cut + 1 :]) + buckets(grad, segments[:cut])
        self.reducer = Reducer(found, group)

    def _sparse_embedding(self) -> Shard | None:
        """The shard whose gradient is zero outside the rows that a batch's ids name, if there is one."""
        model = self.model
        if not (isinstance(model, LanguageModel) and model.embedding.sparse and not model.config.tied):
            return None
        return next(
            (s for s in self.shards if s.parameter is model.embedding.weight and s.parameter in self.sums),
            None,
        )


def _summing_layers(model: Any) -> list[ParallelLinear]:
    """The layers whose products can add to a sum.

    Where compiled code recomputes attention or dropout, torch saves a random state in the place that
    it would exempt from version checks, and then takes the adding for a mistake.
    """
    decoder = model.decoder
    drops = any(isinstance(module, nn.Dropout) and module.p for module in decoder.blocks.modules())
    if decoder.backend and (decoder.recompute == "full" or (decoder.recompute == "cheap" and drops)):
        return [model.head]
    return [module for module in model.modules() if isinstance(module, ParallelLinear)]


def _add(total: Tensor, grad: Tensor) -> None:
    if not grad.is_sparse:
        total.add_(grad)
    elif grad.is_cuda:  # adding would coalesce it, and make the host wait for the number of rows
        total.index_put_(tuple(grad._indices()), grad._values().float(), accumulate=True)
    else:  # on a CPU it is `index_put_` that has a flaw: its threads add in no fixed order
        total.add_(grad.float())
