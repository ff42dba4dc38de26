"""What a check is given: the job, this rank's place in it, and random values."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from stretto.checking.hazards import poisoned_memory
from stretto.checking.job import SHORTEST, Job
from stretto.checking.tolerance import Difference
from stretto.comm.mesh import Mesh, on_first_rank
from stretto.planning.kernels import kernels_of
from stretto.planning.pipeline import PipelinePlan

type Finding = Difference | str  # a text is a line for the report


@dataclass
class Bench:
    job: Job
    mesh: Mesh
    seed: int  # the same on all ranks
    kept: dict[Any, Any] = field(default_factory=dict)  # from one check for the next

    @property
    def device(self) -> torch.device:
        return self.mesh.device

    @property
    def dtype(self) -> torch.dtype:
        return self.job.plan.dtype

    @property
    def pipeline(self) -> PipelinePlan | None:
        """The sample's, as the first rank plans it for all. Every rank must ask."""
        return on_first_rank(self.mesh, lambda: self.job.pipeline)

    @property
    def length(self) -> int:
        """The tokens in a row of a kernel's input."""
        assert self.job.config.data.seq_len
        return min(max(self.job.config.data.seq_len, SHORTEST), self.job.budget.tokens)

    def random(self, *shape: int, std: float = 1.0, dtype: torch.dtype | None = None) -> Tensor:
        """Normal values, whose rows differ in size and are not centred."""
        x = torch.randn(shape, device=self.device).add_(0.1)
        sizes = torch.empty(*shape[:-1], 1, device=self.device).uniform_(0.5 * std, 1.5 * std)
        return x.mul_(sizes).to(dtype or self.dtype)

    def run(self, check: Callable[["Bench"], Iterable[Finding]]) -> list[Finding]:
        """Run a check with the job's kernels. It overwrites the process's random state."""
        torch.manual_seed(self.seed + self.mesh.rank)
        with kernels_of(self.job.plan), poisoned_memory(self.device):
            return list(check(self))
