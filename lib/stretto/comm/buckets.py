"""Collectives between replicas, in place on a flat buffer whose i-th equal part belongs to rank i.

Each returns a function that waits for it. On a GPU the stream waits, and not the host.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.comm.links import all_gather, is_gloo, reduce_scatter

Wait = Callable[[], object]


def own_part(flat: Tensor, group: ProcessGroup) -> Tensor:
    return flat.view(group.size(), -1)[group.rank()]


def start_all_reduce(flat: Tensor, group: ProcessGroup) -> Wait:
    return dist.all_reduce(flat, group=group, async_op=True).wait


def start_reduce_scatter(flat: Tensor, group: ProcessGroup) -> Wait:
    """Leaves the sum in this rank's part alone."""
    own = own_part(flat, group)
    if not is_gloo(flat, group):
        return reduce_scatter(own, flat, group=group, async_op=True).wait
    # Gloo's reduce-scatter is an all-reduce, of twice the bytes.
    terms = torch.empty_like(flat)

    def add(arrival: torch.futures.Future[list[Tensor]]) -> None:
        arrival.wait()  # which raises what went wrong
        torch.sum(terms.view(group.size(), -1), 0, out=own)

    return dist.all_to_all_single(terms, flat, group=group, async_op=True).get_future().then(add).wait


def start_all_gather(flat: Tensor, group: ProcessGroup) -> Wait:
    return all_gather(flat, own_part(flat, group), group=group, async_op=True).wait
