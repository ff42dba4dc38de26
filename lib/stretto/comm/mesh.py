"""How the ranks of a job are arranged: `tp` neighbours share a model, and the rest replicate it."""

from collections.abc import Callable
from datetime import timedelta
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from stretto.errors import StrettoError
from stretto.runtime.launch import choose_device

T = TypeVar("T")


class Mesh:
    """The process groups of the initialised world, or of one process without `torch.distributed`.

    Every rank must build it. A group of one rank is None. New groups do not inherit the world's
    `timeout`, so pass it again.
    """

    def __init__(self, tp: int, device: torch.device | str, timeout: timedelta | None = None) -> None:
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        if tp < 1 or self.world % tp:
            fits = ", ".join(str(n) for n in range(1, self.world + 1) if self.world % n == 0)
            raise StrettoError(
                f"parallel.tp={tp} does not divide the world size, {self.world}. "
                f"Set parallel.tp to one of {fits}, or start a multiple of {max(tp, 1)} ranks with torchrun."
            )
        self.device = torch.device(device)
        self.tp, self.replicas = tp, self.world // tp
        self.replica, self.tp_rank = divmod(self.rank, tp)
        grid = torch.arange(self.world).view(self.replicas, tp)
        self.tp_group = _own_group(grid, timeout)
        self.dp_group = _own_group(grid.T, timeout)
        # Hosts agree over Gloo, which never waits for a GPU. All ranks must issue a group's collectives
        # in one order, so the thread that writes checkpoints has a group to itself.
        self.control = _own_group(grid.view(1, -1), timeout, "gloo")
        self.background = _own_group(grid.view(1, -1), timeout, "gloo")


def _own_group(
    rows: torch.Tensor, timeout: timedelta | None, backend: str | None = None
) -> ProcessGroup | None:
    """Make a group of each row of ranks, and return the one that this rank is in."""
    if rows.shape[1] == 1:
        return None
    return dist.new_subgroups_by_enumeration(rows.tolist(), timeout=timeout, backend=backend)[0]


def gather(value: T, group: ProcessGroup | None) -> list[T]:
    """Every rank's Python value, on every rank."""
    values = [value] * (1 if group is None else group.size())
    if group is not None:
        dist.all_gather_object(values, value, group=group)
    return values


def on_first_rank(mesh: Mesh, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone, and give every rank its result or its refusal."""
    outcome: T | StrettoError | None = None
    if mesh.rank == 0:
        try:
            outcome = work()
        except StrettoError as error:
            outcome = error
    outcome = gather(outcome, mesh.control)[0]
    if isinstance(outcome, StrettoError):
        raise outcome
    return outcome  # type: ignore[return-value]


def host_sum(mesh: Mesh, *values: float) -> list[float]:
    """Sum numbers over all ranks without involving a GPU."""
    sums = torch.tensor(values, dtype=torch.float64)
    if mesh.control is not None:
        dist.all_reduce(sums, group=mesh.control)
    return sums.tolist()


def build_mesh(device_name: str, tp: int, timeout: float) -> Mesh:
    return Mesh(tp, choose_device(device_name), timedelta(seconds=timeout))
