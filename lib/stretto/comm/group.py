"""The ranks that share a layer."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from stretto.errors import StrettoError
from stretto.ops.moves import Move, move

type GroupLike = Group | dist.ProcessGroup | DeviceMesh | None


class Group:
    """A tensor-parallel group, from a process group, a device mesh, or None for one process."""

    def __init__(self, source: GroupLike = None) -> None:
        if isinstance(source, DeviceMesh):
            if source.ndim > 1 and "tp" not in (source.mesh_dim_names or ()):
                raise StrettoError(
                    "The device mesh has several dimensions and none named 'tp': pass mesh[name]."
                )
            source = source.get_group("tp" if source.ndim > 1 else None)
        elif isinstance(source, Group):
            source = source.process_group
        elif source == dist.GroupMember.NON_GROUP_MEMBER:
            raise StrettoError(
                "This rank is not a member of the group: pass each rank the group that it is in."
            )
        self.process_group: dist.ProcessGroup | None = source
        self.rank: int = 0 if source is None else source.rank()
        self.size: int = 1 if source is None else source.size()
        self.streams: dict[torch.device, Any] = {}  # the side stream that carries its exchanges

    def __deepcopy__(self, memo: dict[int, Any]) -> "Group":
        return self  # a copy of a model talks to the same ranks

    def move(self, x: Tensor, how: Move) -> Tensor:
        return x if self.size == 1 else move(x, how, self.process_group)

    def agree[T](self, value: T) -> T:
        """The first rank's `value`, on every rank."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.process_group, group_src=0)
        return values[0]


def partition(size: int, parts: int, unit: int = 1) -> list[range]:
    """Cut `range(size)` at multiples of `unit` into near-equal parts, the longer ones first."""
    each, extra = divmod(math.ceil(size / unit), parts)
    cuts = [min(size, (i * each + min(i, extra)) * unit) for i in range(parts + 1)]
    return [range(cuts[i], cuts[i + 1]) for i in range(parts)]
