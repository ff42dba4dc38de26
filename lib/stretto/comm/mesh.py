"""How the ranks of a job are arranged: `tp` neighbours share layers, and `pp` such groups form a pipeline."""

from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup
from torch.distributed.device_mesh import DeviceMesh

from stretto.errors import StrettoError
from stretto.runtime.launch import choose_device

# The pipeline, data and tensor axes, by the names that torch's libraries and Stretto's layers look for. The
# last axis runs over neighbouring ranks, which have the fastest links. A pipeline sends the least.
AXES = ("pp", "dp", "tp")


class World:
    """The ranks of the initialised world, or one process without `torch.distributed`, in no layout.

    Every rank must build it. New groups do not inherit the world's `timeout`, so pass it again. They hold
    sockets and threads until `close`, which the end of a `with` block calls.
    """

    def __init__(self, device: torch.device | str, timeout: timedelta | None = None) -> None:
        self.rank, self.world = _rank_and_size()
        self.device = torch.device(device)
        self._groups: list[ProcessGroup] = []
        self.control = self._group_of_hosts(timeout)

    def close(self) -> None:
        """Destroy the groups. Every rank must call it, once no CUDA graph holds a collective of theirs."""
        if self._groups and self.control is not None:
            dist.barrier(self.control)  # no rank may hang up while another still waits for its data
        while self._groups:
            dist.destroy_process_group(self._groups.pop())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        # After an error, closing would wait for ranks that may never come.
        if error is None:
            self.close()

    def new_group(
        self, rank_lists: list[list[int]], timeout: timedelta | None, backend: str | None = None
    ) -> ProcessGroup:
        """Make a group of each list of ranks, and return the one that this rank is in."""
        group, _ = dist.new_subgroups_by_enumeration(rank_lists, timeout=timeout, backend=backend)
        assert isinstance(group, ProcessGroup)
        self._groups.append(group)
        return group

    def _group_of_hosts(self, timeout: timedelta | None) -> ProcessGroup | None:
        """Hosts agree over Gloo, which never waits for a GPU."""
        return self.new_group([list(range(self.world))], timeout, "gloo") if self.world > 1 else None


class Mesh(World):
    """The groups of a layout. A group of one rank is None, and so is `device_mesh` without a world."""

    def __init__(
        self, tp: int, device: torch.device | str, timeout: timedelta | None = None, pp: int = 1
    ) -> None:
        self.pp, self.replicas, self.tp = pp, count_replicas(_rank_and_size()[1], tp, pp), tp
        super().__init__(device, timeout)
        self.pp_rank, within = divmod(self.rank, self.replicas * tp)
        self.replica, self.tp_rank = divmod(within, tp)
        self.device_mesh = self._build_device_mesh(timeout) if dist.is_initialized() else None
        self.pp_group, self.dp_group, self.tp_group = map(self._group_along, AXES)
        # All ranks must issue a group's collectives in one order, so the thread that writes checkpoints has
        # a group to itself.
        self.background = self._group_of_hosts(timeout)
        # The hosts that have the same stages, for what the other ranks of a pipeline take no part in.
        by_stage = torch.arange(self.world, device="cpu").view(pp, -1).tolist()
        self.stage_control = self.control if pp == 1 else self.new_group(by_stage, timeout, "gloo")

    def _build_device_mesh(self, timeout: timedelta | None) -> DeviceMesh:
        """The groups are made here, because those that `DeviceMesh` makes have torch's default timeout."""
        grid = torch.arange(self.world, device="cpu").view(self.pp, self.replicas, self.tp)
        groups = [
            self.new_group(grid.movedim(axis, -1).reshape(-1, size).tolist(), timeout)
            for axis, size in enumerate(grid.shape)
        ]
        return DeviceMesh.from_group(groups, self.device.type, grid, mesh_dim_names=AXES)

    def _group_along(self, axis: str) -> ProcessGroup | None:
        if self.device_mesh is None:
            return None
        group = self.device_mesh.get_group(axis)
        return group if group.size() > 1 else None


def _rank_and_size() -> tuple[int, int]:
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def count_replicas(ranks: int, tp: int, pp: int) -> int:
    for key, size, within in (("tp", tp, ranks), ("pp", pp, ranks // max(tp, 1))):
        if size < 1 or within % size:
            fits = ", ".join(str(n) for n in range(1, within + 1) if within % n == 0)
            beside = f" times parallel.tp={tp}" if key == "pp" and tp > 1 else ""
            raise StrettoError(
                f"parallel.{key}={size}{beside} does not divide the world size, {ranks}. "
                f"Set parallel.{key} to one of {fits}, or start a multiple of {max(tp * pp, 1)} ranks "
                "with torchrun."
            )
    return ranks // (tp * pp)


def gather[T](value: T, group: ProcessGroup | None) -> list[T]:
    """Every rank's Python value, on every rank."""
    values = [value] * (1 if group is None else group.size())
    if group is not None:
        dist.all_gather_object(values, value, group=group)
    return values


def on_first_rank[T](mesh: World, work: Callable[[], T]) -> T:
    """Do `work` on rank 0 alone, and give every rank its result or its refusal."""
    outcome: T | StrettoError | None = None
    if mesh.rank == 0:
        try:
            outcome = work()
        except StrettoError as error:
            outcome = error
    if mesh.control is not None:
        outcomes = [outcome]
        dist.barrier(mesh.control)  # or rank 0 could go on to change files that another has yet to read
        dist.broadcast_object_list(outcomes, group=mesh.control, group_src=0)
        (outcome,) = outcomes
    if isinstance(outcome, StrettoError):
        raise outcome
    return outcome  # type: ignore[return-value]


def host_sum(mesh: World, *values: float) -> list[float]:
    """Sum numbers over all ranks without involving a GPU."""
    return _on_hosts(mesh, values, dist.ReduceOp.SUM)


def host_max(mesh: World, *values: float) -> list[float]:
    """The largest of each number over all ranks, likewise."""
    return _on_hosts(mesh, values, dist.ReduceOp.MAX)


def _on_hosts(mesh: World, values: tuple[float, ...], op: dist.ReduceOp.RedOpType) -> list[float]:
    results = torch.tensor(values, dtype=torch.float64)
    if mesh.control is not None:
        dist.all_reduce(results, op, mesh.control)
    return results.tolist()


def build_mesh(device_name: str, tp: int, timeout: float, pp: int = 1) -> Mesh:
    return Mesh(tp, choose_device(device_name), timedelta(seconds=timeout), pp)
