"""Sums gradients over replicas while backward is still running."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor, nn

from stretto.comm.mesh import Mesh
from stretto.errors import StrettoError
from stretto.nn import Shard
from stretto.training.engines.state import Segment

BUCKET = 1 << 23  # elements; a bucket closes once it has this many


@dataclass
class Bucket:
    grad: Tensor  # a stretch of a flat gradient buffer, reduced in place
    parameters: list[nn.Parameter]


def buckets(grad: Tensor, segments: list[Segment]) -> list[Bucket]:
    """Cut a flat buffer between parameters, last parameter first, as backward meets them."""
    found: list[Bucket] = []
    members: list[Segment] = []
    for segment in reversed(segments):
        members.append(segment)
        start, stop = segment.place.start, members[0].place.stop
        if stop - start >= BUCKET or segment is segments[0]:
            found.append(Bucket(grad[start:stop], [member.shard.parameter for member in members]))
            members = []
    return found


class Reducer:
    """Starts buckets strictly in order, so that replicas agree even if they use different parameters."""

    def __init__(self, buckets: list[Bucket], group: dist.ProcessGroup) -> None:
        self.buckets, self.group = buckets, group
        self.started: list[dist.Work] = []
        self.complete: set[nn.Parameter] | None = None  # None outside a step's last backward pass

    def arm(self) -> None:
        """The next gradient of each parameter is its last of the step."""
        self.complete = set()

    def arrived(self, parameter: nn.Parameter) -> None:
        if self.complete is None:
            return
        if parameter in self.complete:
            raise StrettoError(
                "A parameter got a second gradient in one backward pass, too late for the sum over replicas. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        self.complete.add(parameter)
        for bucket in self.buckets[len(self.started) :]:
            if not self.complete.issuperset(bucket.parameters):
                break
            self._start(bucket)

    def finish(self) -> None:
        """Start what backward did not, and wait. On a GPU the stream waits, not the host."""
        for bucket in self.buckets[len(self.started) :]:
            self._start(bucket)
        for work in self.started:
            work.wait()
        self.started, self.complete = [], None

    def _start(self, bucket: Bucket) -> None:
        self.started.append(dist.all_reduce(bucket.grad, group=self.group, async_op=True))


class RowReducer:
    """Sums only those rows of an embedding's gradient that some replica looked up.

    The hosts work the rows out from the ids, so the size of the message never has to come from the GPU.
    """

    def __init__(self, shard: Shard, grad: Tensor, mesh: Mesh) -> None:
        self.shard, self.grad, self.mesh = shard, grad, mesh
        self.touched = torch.zeros(shard.shape[0], dtype=torch.uint8)  # over the whole vocabulary

    def touch(self, ids: Tensor) -> None:
        self.touched[ids.cpu().flatten()] = 1

    def finish(self) -> None:
        dist.all_reduce(self.touched, dist.ReduceOp.MAX, group=self.mesh.control)
        local = torch.cat([self.touched[:0], *(self.touched[s.start : s.stop] for s in self.shard.spans)])
        rows = local.nonzero().flatten()
        if self.grad.is_cuda:
            rows = rows.pin_memory().to(self.grad.device, non_blocking=True)
        if len(rows):
            values = self.grad.index_select(0, rows)
            dist.all_reduce(values, group=self.mesh.dp_group)
            self.grad.index_copy_(0, rows, values)
        self.touched.zero_()
