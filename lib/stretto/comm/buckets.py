"""Collectives between replicas, in place on a flat buffer whose i-th equal part belongs to rank i.

Each is announced by a function here, which returns a function that starts it. That in turn returns a
function that waits for it. On a GPU the stream waits, and not the host.
"""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from stretto.comm import gloo
from stretto.comm.links import all_gather, reduce_scatter

type Wait = Callable[[], object]
type Start = Callable[[], Wait]
# The last bucket of backward and the first of forward have nothing to hide behind, so there should be many.
# But each costs a collective's latency.
BUCKETS, SMALLEST, LARGEST = 32, 1 << 18, 1 << 25


def bucket_size(total: float) -> float:
    """The most values in one buffer, on a rank that has `total`."""
    return min(max(total / BUCKETS, SMALLEST), LARGEST)


def announce_all_reduce(flat: Tensor, group: ProcessGroup) -> Start:
    return lambda: dist.all_reduce(flat, group=group, async_op=True).wait


def announce_reduce_scatter(flat: Tensor, group: ProcessGroup) -> Start:
    """It leaves the sum in this rank's part alone."""
    own, others = _parts(flat, group)
    if not gloo.is_gloo(flat, group):
        return lambda: reduce_scatter(own, flat, group=group, async_op=True).wait  # type: ignore[union-attr]
    terms = [torch.empty_like(part) for part in others]
    messages = gloo.Messages(group, terms)

    def wait() -> None:
        messages.wait()
        for term in terms:
            own.add_(term)

    return lambda: _sending(messages, others, wait)


def announce_all_gather(flat: Tensor, group: ProcessGroup) -> Start:
    """From now on the other ranks' parts must not be read."""
    own, others = _parts(flat, group)
    if not gloo.is_gloo(flat, group):
        return lambda: all_gather(flat, own, group=group, async_op=True).wait  # type: ignore[union-attr]
    messages = gloo.Messages(group, others)
    return lambda: _sending(messages, [own] * len(others), messages.wait)


def _parts(flat: Tensor, group: ProcessGroup) -> tuple[Tensor, list[Tensor]]:
    parts = flat.view(group.size(), -1)
    return parts[group.rank()], [parts[peer] for peer in gloo.peers(group)]


def _sending(messages: gloo.Messages, parts: list[Tensor], wait: Wait) -> Wait:
    messages.send(parts)
    return wait
