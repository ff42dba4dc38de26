"""What travels between replicas: gradients behind backward, and updated weights behind the next forward."""

from collections import deque
from collections.abc import Iterable

import torch
import torch.distributed as dist
from torch import Tensor

from stretto.comm.buckets import Wait, announce_all_gather, announce_all_reduce, announce_reduce_scatter
from stretto.comm.mesh import Mesh
from stretto.errors import StrettoError
from stretto.nn import Shard
from stretto.overlap.slices import upload
from stretto.training.engines.buckets import Bucket


class Reducer:
    """Sums one step's gradients, of `buckets` that are in forward order. With `scatter`, each replica's part.

    It starts them strictly in reverse, so that replicas agree even if they use different parameters.
    """

    def __init__(self, buckets: list[Bucket], group: dist.ProcessGroup, scatter: bool) -> None:
        announce = announce_reduce_scatter if scatter else announce_all_reduce
        self.waiting = [(bucket.shards, announce(bucket.grads, group)) for bucket in buckets]
        self.started: list[Wait] = []
        self.complete: set[Tensor] = set()

    def arrived(self, parameter: Tensor) -> None:
        """The parameter's sum has its last gradient of the step."""
        if parameter in self.complete:
            raise StrettoError(
                "A parameter got a second gradient in one backward pass, too late for the sum over replicas. "
                "Pass use_reentrant=False to torch.utils.checkpoint."
            )
        self.complete.add(parameter)
        while self.waiting and all(shard.parameter in self.complete for shard in self.waiting[-1][0]):
            self._start_next()

    def finish(self) -> None:
        """Start what backward did not, and wait."""
        while self.waiting:
            self._start_next()
        for wait in self.started:
            wait()

    def _start_next(self) -> None:
        _, start = self.waiting.pop()
        self.started.append(start())


class Gatherer:
    """Brings every replica's part of the updated weights to the others, in forward order."""

    def __init__(self, buckets: list[Bucket], group: dist.ProcessGroup) -> None:
        self.buckets, self.group = buckets, group
        self.place: dict[Tensor, int] = {
            shard.parameter: i for i, bucket in enumerate(buckets) for shard in bucket.shards
        }
        self.flying: deque[Wait] = deque()

    def start(self) -> None:
        starts = [announce_all_gather(bucket.weights, self.group) for bucket in self.buckets]
        self.flying.extend(start() for start in starts)

    def needed_for(self, parameters: Iterable[Tensor]) -> int:
        """How many buckets must have arrived before these can be read."""
        return max((self.place[p] + 1 for p in parameters if p in self.place), default=0)

    def wait_for(self, count: int) -> None:
        while len(self.flying) > len(self.buckets) - count:
            self.flying.popleft()()

    def finish(self) -> None:
        self.wait_for(len(self.buckets))


class RowReducer:
    """Sums only those rows of an embedding's gradient that some replica looked up.

    The hosts work the rows out from the ids, so the size of the message never has to come from the GPU.
    """

    def __init__(self, shard: Shard, grad: Tensor, mesh: Mesh) -> None:
        self.shard, self.grad, self.mesh = shard, grad, mesh

    def reduce(self, ids: Iterable[Tensor]) -> None:
        """`ids` are all that this replica has looked up in the step."""
        touched = torch.zeros(self.shard.shape[0], dtype=torch.uint8)  # over the whole vocabulary
        touched[torch.cat([batch.cpu().flatten() for batch in ids])] = 1
        dist.all_reduce(touched, dist.ReduceOp.MAX, group=self.mesh.stage_control)
        local = torch.cat([touched[span.start : span.stop] for span in self.shard.spans])
        rows = upload(local.nonzero().flatten(), self.grad.device)
        if len(rows):
            values = self.grad.index_select(0, rows)
            dist.all_reduce(values, group=self.mesh.dp_group)
            self.grad.index_copy_(0, rows, values)
