"""What all engines share: the starting values, the global norm and the update."""

import contextlib
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from stretto.data import Batch
from stretto.errors import StrettoError
from stretto.nn import Fill, LanguageModel, Shard, shards
from stretto.ops.adamw import adamw_step_
from stretto.training.engines.state import Family, Part, Partition
from stretto.training.mesh import Mesh, gather
from stretto.training.optim import OptimConfig


class Engine(ABC):
    """Trains `model(ids, labels, offsets=, reduction="sum")`. Every rank makes the same calls.

    A parameter that a step does not use has a zero gradient, so it still decays.
    """

    partitions: list[Partition]

    def __init__(self, model: nn.Module, mesh: Mesh, optim: OptimConfig, dtype: torch.dtype) -> None:
        self.model, self.mesh, self.optim, self.dtype = model, mesh, optim, dtype
        self.updates = 0  # for Adam's bias correction
        self.shards = shards(model)
        self.frozen = [shard for shard in self.shards if not shard.parameter.requires_grad]
        # An owner cannot tell by itself that others hold copies.
        owners = gather([shard.owner for shard in self.shards], mesh.control)
        self.replicated = {
            s.parameter for s, *owns in zip(self.shards, *owners, strict=True) if not all(owns)
        }
        self.families = self._families()
        _move_buffers(model, mesh.device)

    @abstractmethod
    def accumulate(self, batch: Batch, scale: float, last: bool) -> Tensor:
        """Add the gradient of `scale` times the summed loss, and return that loss.

        Gradients are summed over replicas. `last` marks the final micro-batch of a step.
        """

    @abstractmethod
    def step(self, lr: float) -> Tensor:
        """Clip, update and clear. Returns the global norm before clipping; if not finite, nothing changed."""

    @abstractmethod
    def publish(self) -> None:
        """Make the model's weights follow the masters, after these were overwritten."""

    def evaluate(self, batch: Batch) -> Tensor:
        """The summed loss, without dropout or gradients."""
        with self._evaluating():
            return self._loss(batch)

    @contextlib.contextmanager
    def whole(self) -> Iterator[None]:
        """Inside, this rank holds all of its tensor-parallel share, so the model can generate."""
        with self._evaluating():
            yield

    def parts(self) -> list[Part]:
        """Views of all the weights and optimizer state on this rank. They stay valid from step to step."""
        return [part for partition in self.partitions for part in partition.parts()] + self._frozen_parts()

    def _frozen_parts(self) -> list[Part]:
        return [
            Part("weights", shard, 0, shard.parameter.data.view(-1), writes and shard.owner)
            for shard, writes in zip(self.frozen, self._deal(self.frozen), strict=True)
        ]

    def _deal(self, whole: list[Shard]) -> Iterator[bool]:
        """Share out the saving of what every replica holds: whether each shard is this replica's to write."""
        sizes = [math.prod(shard.local_shape) for shard in whole]
        before, total = 0, sum(sizes) + 1
        for size in sizes:
            yield (before + size // 2) * self.mesh.replicas // total == self.mesh.replica
            before += size

    def _families(self) -> list[Family]:
        members: dict[tuple[bool, bool], list[Shard]] = {}
        for shard in self.shards:
            if shard.parameter.requires_grad:
                key = (shard.parameter in self.replicated, len(shard.shape) < 2)
                members.setdefault(key, []).append(shard)
        if not members:
            raise StrettoError("The model has nothing to train. Leave requires_grad on for some parameter.")
        # Sorted as their gradients arrive: sharded matrices throughout backward, replicated ones at its end.
        return [Family(group, not vector, copied) for (copied, vector), group in sorted(members.items())]

    def _initial(self, shard: Shard, fill: Fill) -> Tensor:
        """The shard's starting values in fp32, so that masters lose nothing to the model's dtype."""
        mesh = self.mesh
        values = torch.empty(shard.local_shape, dtype=torch.float32, device=mesh.device)
        if shard.parameter.is_meta:
            fill(shard, values)
        else:  # each rank drew its own
            values.copy_(shard.parameter.detach())
            _broadcast(values, mesh.dp_group)
            _broadcast(values, mesh.tp_group if shard.parameter in self.replicated else None)
        return values

    def _loss(self, batch: Batch) -> Tensor:
        ids, labels = batch.ids, batch.labels
        if not isinstance(self.model, LanguageModel):  # which plans on the host, and then copies
            ids, labels = (x.to(self.mesh.device, non_blocking=True) for x in (ids, labels))
        return self.model(ids, labels, offsets=batch.offsets, reduction="sum")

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

    def _norm(self, grads: list[list[Tensor]], partitioned: bool) -> Tensor:
        """The global norm, from each family's summed gradient on this rank, in flat stretches."""
        mesh = self.mesh
        squares = torch.zeros((), dtype=torch.float64, device=mesh.device)
        for family, stretches in zip(self.families, grads, strict=True):
            for grad in stretches:
                if family.replicated and mesh.replicas > 2:
                    # Three or more replicas are summed in an order that depends on the place in a bucket and
                    # on the ring. Those differ between tensor-parallel ranks, whose copies would drift apart.
                    shared = grad.to(mesh.device)
                    _broadcast(shared, mesh.tp_group)
                    grad.copy_(shared)
                if mesh.tp_rank == 0 or not family.replicated:
                    squares += _square_sum(grad).to(mesh.device)
        for group in (mesh.tp_group, mesh.dp_group if partitioned else None):
            if group is not None:
                dist.all_reduce(squares, group=group)
        return squares.sqrt().float()

    def _clipping(self, norm: Tensor) -> Tensor:
        """The factor that clips the gradient; NaN, which stops the update, if the norm is not finite."""
        factor = ((self.optim.clip or math.inf) / (norm + 1e-6)).clamp(max=1)
        return factor.where(norm.isfinite(), math.nan)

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
            weight_decay=self.optim.weight_decay if partition.family.decays else 0.0,
            step=self.updates,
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


def _move_buffers(model: nn.Module, device: torch.device) -> None:
    """Buffers keep their dtype: a table of angles would be ruined by bf16."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(recurse=False):
            if buffer.is_meta:
                raise StrettoError(
                    f"The buffer {f'{path}.{name}'.lstrip('.')} is on the meta device and has no values. "
                    "Create it on the CPU."
                )
            setattr(module, name, buffer.to(device))


def _broadcast(values: Tensor, group: ProcessGroup | None) -> None:
    if group is not None:
        dist.broadcast(values, group=group, group_src=0)


def _square_sum(flat: Tensor, block: int = 4096) -> Tensor:
    """In fp64 over blocks: one fp32 sum of a billion squares is off in the third digit on a CPU."""
    body, tail = flat.split([len(flat) - len(flat) % block, len(flat) % block])
    norms = torch.cat([body.view(-1, block).norm(dim=1), tail.norm().view(1)])
    return norms.double().square().sum()
