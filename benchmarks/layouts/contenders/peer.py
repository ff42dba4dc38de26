"""What the peers share: the loop, clipping by the global norm, and AdamW with Stretto's default settings."""

from abc import ABC, abstractmethod

import torch
import torch.distributed as dist
from torch import Tensor, nn

from benchmarks.layouts.meter import Meter
from benchmarks.layouts.problem import Problem
from benchmarks.layouts.results import Course
from stretto.config import OptimConfig


def _local(x: Tensor) -> Tensor:
    return x.to_local() if hasattr(x, "to_local") else x


class Peer(ABC):
    note = ""
    # Bytes for each parameter in mixed precision: weight, gradient and moments in fp32, and a bf16 copy.
    real_state = 18

    def __init__(self, problem: Problem, options: dict[str, str]) -> None:
        self.problem, self.case, self.config, self.options = problem, problem.case, problem.config, options
        self.rank, self.world, self.recompute = dist.get_rank(), dist.get_world_size(), "recompute" in options
        self.groups: list[dist.ProcessGroup] = []
        self.model = self.build()

    @abstractmethod
    def build(self) -> nn.Module:
        """This rank's part of the model."""

    @abstractmethod
    def passes(self) -> float:
        """Leave the step's whole gradient on the parameters. Returns this rank's term of the loss."""

    def copies(self, parameter: Tensor) -> int:
        """How many ranks hold these same values."""
        return 1

    def new_group(self, rank_lists: list[list[int]] | None = None) -> dist.ProcessGroup:
        """Make a group of each list, or of all ranks, and return this rank's. The job's end closes it."""
        group, _ = dist.new_subgroups_by_enumeration(rank_lists or [list(range(self.world))])
        if group is not None:
            self.groups.append(group)
        return group

    def train(self, meter: Meter) -> Course:
        optim, parameters, course = OptimConfig(), list(self.model.parameters()), Course(note=self.note)
        # Plain tensors spare the host DTensor's dispatch, which a GPU would hide.
        local = [_local(parameter.detach()) for parameter in parameters]
        groups = [
            {"params": [x for x in local if (x.dim() > 1) == decays], "weight_decay": decay}
            for decays, decay in ((True, optim.weight_decay), (False, 0.0))
        ]
        adam = torch.optim.AdamW(groups, optim.lr, tuple(optim.betas), optim.eps, fused=True)
        weights = torch.tensor([1 / self.copies(parameter) for parameter in parameters], dtype=torch.float64)
        steps, held = meter.count_steps(untimed=1), sum(x.numel() for x in local)
        meter.start(16 * held, self.real_state * held)
        for _ in range(steps):
            loss = self.passes()
            for x, parameter in zip(local, parameters, strict=True):
                x.grad = _local(parameter.grad)
            sums = torch.tensor([loss, (_squares(local) * weights).sum()], dtype=torch.float64)
            dist.all_reduce(sums)
            norm = sums[1].sqrt().float()
            torch.nn.utils.clip_grads_with_norm_(local, optim.clip, norm, foreach=True)
            adam.step()
            course.losses.append(sums[0].item())
            course.norms.append(norm.item())
            meter.tick()
            adam.zero_grad()
            self.model.zero_grad()
        dist.barrier()
        for group in self.groups:
            dist.destroy_process_group(group)
        return course


def _squares(parameters: list[Tensor]) -> Tensor:
    """Each gradient's sum of squares. By rows, since over a long tensor a CPU loses the small ones."""
    return torch.stack([torch.linalg.vector_norm(x.grad, dim=-1).double().square().sum() for x in parameters])
