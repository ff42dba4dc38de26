"""What all engines share: the starting values, the global norm and the update."""

import contextlib
import dataclasses
import math
from abc import ABC, abstractmethod
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.comm.holders import Holders, sum_over
from stretto.comm.mesh import Mesh
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.errors import StrettoError
from stretto.models.language_model import LanguageModel
from stretto.nn import Fill, Shard, shards
from stretto.nn.state import move_buffers
from stretto.ops.adamw import adamw_step_
from stretto.runtime.private import copy_each_, norm_of_each
from stretto.training.engines.state import ParameterGroup, Partition, StateView


class Engine(ABC):
    """Trains `model(ids, labels, offsets=, reduction="sum")`. Every rank makes the same calls.

    A parameter that a step does not use has a zero gradient, so it still decays. In a pipeline the engine
    has only the parameters that this rank holds, and each loss is this rank's term of a sum over the stages.
    """

    partitions: list[Partition]
    evaluated_at_once = 1  # micro-batches that `evaluate_all` should be given

    def __init__(
        self,
        model: nn.Module,
        mesh: Mesh,
        optim: OptimConfig,
        dtype: torch.dtype,
        held: Container[Tensor] | None = None,
    ) -> None:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise StrettoError("The model has nothing to train. Leave requires_grad on for some parameter.")
        self.model, self.mesh, self.optim, self.dtype = model, mesh, optim, dtype
        self.module = model  # what to call: the model, or a wrapper of it
        self.updates = 0  # for Adam's bias correction
        self.shards = [
            _on_mesh(shard, mesh) for shard in shards(model) if held is None or shard.parameter in held
        ]
        self.frozen = [shard for shard in self.shards if not shard.parameter.requires_grad]
        self.groups = self._groups()
        move_buffers(model, mesh.device)

    @abstractmethod
    def accumulate(
        self, batches: Sequence[Batch], scale: float, seeds: Sequence[int] | None = None
    ) -> Tensor:
        """Work out one step's gradient, of `scale` times the loss summed over this replica's micro-batches.

        Returns that loss. Gradients are summed over replicas. `seeds` start each micro-batch's dropout.
        """

    @abstractmethod
    def step(self, lr: float) -> Tensor:
        """Clip, update and clear. Returns the global norm before clipping; if not finite, nothing changed."""

    @abstractmethod
    def publish(self) -> None:
        """Make the model's weights follow the masters, after these were overwritten."""

    @abstractmethod
    def release(self) -> None:
        """Give up what would keep the engine or its process groups alive. It can still save and generate."""

    def evaluate(self, batch: Batch) -> Tensor:
        """The summed loss, without dropout or gradients."""
        with self._evaluating():
            return self._loss(batch)

    def evaluate_all(self, batches: Sequence[Batch]) -> Tensor:
        """The same for several micro-batches."""
        return torch.stack([self.evaluate(batch) for batch in batches]).sum()

    @property
    def generator(self) -> Any:
        """What has a `generate` method to call inside `whole`, or None."""
        return self.model if hasattr(self.model, "generate") else None

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, this rank holds all of its tensor-parallel share, so the model can generate."""
        with self._evaluating():
            yield

    def views(self) -> list[StateView]:
        """Views of all the weights and optimizer state on this rank. They stay valid from step to step."""
        return [view for partition in self.partitions for view in partition.views()] + self._frozen_views()

    def _frozen_views(self) -> list[StateView]:
        return [
            StateView("weights", shard, 0, shard.parameter.data.view(-1), writes and shard.owner)
            for shard, writes in zip(self.frozen, self._deal(self.frozen), strict=True)
        ]

    def _deal(self, whole: list[Shard]) -> Iterator[bool]:
        """Share out the saving of what every replica holds: whether each shard is this replica's to write."""
        sizes = [math.prod(shard.local_shape) for shard in whole]
        before, total = 0, sum(sizes) + 1
        for size in sizes:
            yield (before + size // 2) * self.mesh.replicas // total == self.mesh.replica
            before += size

    def _groups(self) -> list[ParameterGroup]:
        members: dict[tuple[int, bool], list[Shard]] = {}
        for shard in self.shards:
            if shard.parameter.requires_grad:
                key = (shard.holders.sets if shard.holders else 0, len(shard.shape) < 2)
                members.setdefault(key, []).append(shard)
        # Sorted as their gradients arrive: sharded matrices throughout backward, replicated ones at its end.
        kinds = [shards for _, shards in sorted(members.items())]
        return [ParameterGroup(s, len(s[0].shape) > 1, s[0].holders, s[0].owner) for s in kinds]

    def _source(self, fill: Fill) -> Fill:
        """`fill`, except that a parameter which is already real keeps its first holder's values."""
        kept = {}
        for shard in (shard for shard in self.shards if not shard.parameter.is_meta):
            values = shard.parameter.detach().to(self.mesh.device, torch.float32).contiguous()
            _broadcast(values, self.mesh.dp_group)
            _broadcast(values, self.mesh.tp_group if shard.is_replicated else None)
            kept[shard.parameter] = values.cpu()

        def source(shard: Shard, values: Tensor) -> None:
            if shard.parameter in kept:
                values.copy_(kept[shard.parameter])
            else:
                fill(shard, values)

        return source

    def _filled(self, shard: Shard, fill: Fill) -> Tensor:
        """The shard's starting values in fp32, so that masters lose nothing to the model's dtype."""
        values = torch.empty(shard.local_shape, dtype=torch.float32, device=self.mesh.device)
        fill(shard, values)
        return values

    def _loss(self, batch: Batch) -> Tensor:
        ids, labels = batch.ids, batch.labels
        if not isinstance(self.model, LanguageModel):  # which plans on the host, and then copies
            ids, labels = (x.to(self.mesh.device, non_blocking=True) for x in (ids, labels))
        return self.module(ids, labels, offsets=batch.offsets, reduction="sum")

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self.model.modules()]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module, training in modes:
                module.training = training

    def _norm(self, grads: list[list[Tensor]], partitioned: bool, partial: bool = False) -> Tensor:
        """The global norm, from each group's summed gradient on this rank, in flat stretches.

        If the gradients of what several tensor-parallel ranks hold are `partial`, it first completes them.
        """
        mesh = self.mesh
        counted = []
        for group, stretches in zip(self.groups, grads, strict=True):
            if group.holders and partial:
                self._sum_over_holders(group, stretches)
            elif group.holders and mesh.replicas > 2:
                self._take_owners(group, stretches)
            if group.owner:
                counted += stretches
        squares = _square_sum(counted, mesh.device)
        for ranks in (mesh.tp_group, mesh.dp_group if partitioned else None, mesh.pp_group):
            if ranks is not None:
                dist.all_reduce(squares, group=ranks)
        return squares.float().sqrt()

    def _take_owners(self, group: ParameterGroup, stretches: list[Tensor]) -> None:
        """Give all holders of the same parameters their owner's gradient.

        Three or more replicas are summed in an order that depends on the place in a bucket and on the ring.
        Those differ between tensor-parallel ranks, whose copies would drift apart.
        """
        if not group.owner:
            for stretch in stretches:
                stretch.zero_()
        self._sum_over_holders(group, stretches)

    def _sum_over_holders(self, group: ParameterGroup, stretches: list[Tensor]) -> None:
        assert group.holders and self.mesh.tp_group
        total = sum_over(group.holders, torch.cat(stretches).to(self.mesh.device), self.mesh.tp_group)
        copy_each_(stretches, total.to(stretches[0].device).split([len(x) for x in stretches]))

    def _begin_update(self, norm: Tensor) -> Tensor:
        """Count the update and return the clipping factor; NaN, which stops it, unless the norm is finite."""
        finite = norm.isfinite()
        # To ask a GPU would stall the host, so there a refused update still advances the bias correction.
        self.updates += finite.is_cuda or bool(finite)
        return ((self.optim.clip or math.inf) / (norm + 1e-6)).clamp(max=1).where(finite, math.nan)

    def _update(
        self, partition: Partition, grad: Tensor, weight: Tensor | None, lr: float, scale: Tensor
    ) -> None:
        beta1, beta2 = self.optim.betas
        adamw_step_(
            partition.master,
            grad,
            partition.exp_avg,
            partition.exp_avg_sq,
            weight,
            lr=lr,
            betas=(beta1, beta2),
            eps=self.optim.eps,
            weight_decay=self.optim.weight_decay if partition.group.decays else 0.0,
            step=max(self.updates, 1),
            grad_scale=scale,
        )


def adopt(parameter: nn.Parameter, values: Tensor) -> None:
    """Make `values` the parameter's memory. It stays the same object, so ties and shards still hold."""
    if parameter.is_meta:
        real = nn.Parameter(values.new_empty(0), parameter.requires_grad)
        real.__dict__.update(parameter.__dict__)
        torch.utils.swap_tensors(parameter, real)
    parameter.grad = None
    parameter.data = values


def _on_mesh(shard: Shard, mesh: Mesh) -> Shard:
    """One rank has no copies; and a model of ordinary modules does not know that it runs on several."""
    if mesh.tp == 1:
        return dataclasses.replace(shard, holders=None)
    if shard.is_replicated:
        return dataclasses.replace(shard, owner=mesh.tp_rank == 0, holders=Holders(range(mesh.tp)))
    return shard


def _broadcast(values: Tensor, group: ProcessGroup | None) -> None:
    if group is not None:
        dist.broadcast(values, group=group, group_src=0)


def _square_sum(grads: list[Tensor], device: torch.device) -> Tensor:
    # A CPU adds squares one by one in fp32, and over a long tensor the small ones get lost.
    blocks = [block for g in grads if len(g) for block in (g.split(1 << 16) if g.is_cpu else [g])]
    norms = torch.stack(norm_of_each(blocks)) if blocks else torch.zeros(0, device=device)
    return norms.double().square().sum().to(device)
