"""FSDP2, with the overlap and the bytes that it has on GPUs.

On a CPU it has no streams, so each of its collectives would block, and Gloo's reduce-scatter sends twice
the bytes. Its hooks for custom collectives take the ones that Stretto's own replicas use over Gloo.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

from benchmarks.layouts.contenders.llama import Llama
from benchmarks.layouts.contenders.peer import Peer
from benchmarks.links.modelled import Transfer
from benchmarks.overlap.contenders import CannotRun
from stretto.comm.buckets import announce_all_gather, announce_reduce_scatter

AHEAD = 2  # modules whose weights are prefetched, and reduce-scatters in flight


class _Collective:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(*size, dtype=dtype, device=device)


class AllGather(_Collective):
    def __call__(self, output_tensor: Tensor, **_: Any) -> dist.Work:
        """The input already lies in the output. FSDP2 waits for the result just before it reads it."""
        return Transfer(announce_all_gather(output_tensor, self.group)(), lambda: output_tensor)


class ReduceScatter(_Collective):
    """FSDP2 only takes views of the result, so that can arrive as late as `finish`."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        super().__init__(group)
        self.in_flight: deque[tuple[Callable[[], object], Tensor, Tensor]] = deque()

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self.finish(but=AHEAD - 1)
        own = input_tensor.view(self.group.size(), -1)[self.group.rank()]
        self.in_flight.append((announce_reduce_scatter(input_tensor, self.group)(), own, output_tensor))

    def finish(self, but: int = 0) -> None:
        while len(self.in_flight) > but:
            wait, own, output = self.in_flight.popleft()
            wait()
            output.copy_(own)


class FSDP(Peer):
    """It takes a row at a time, and reduces gradients with the last."""

    degree = 1  # ranks that share a row
    real_state = 16  # its bf16 weights are the gathered ones, which the peak includes

    @property
    def tokens(self) -> range:
        """This rank's positions in each of its rows."""
        size = self.case.seq_len // self.degree
        return range(self.rank % self.degree * size, (self.rank % self.degree + 1) * size)

    def unsharded(self) -> Llama:
        return Llama(self.problem, self.recompute, positions=self.tokens)

    def build(self) -> nn.Module:
        if self.case.rows % (replicas := self.world // self.degree):
            raise CannotRun(f"{replicas} replicas cannot share {self.case.rows} row(s).")
        model, mesh = self.unsharded(), DeviceMesh.from_group(dist.group.WORLD, "cpu")
        gather, self.scatter = AllGather(self.new_group()), ReduceScatter(self.new_group())
        # A tied weight stays with the root, which holds it from the start of a pass to its end.
        units = [*model.blocks] if self.config.tied else [model.embedding, *model.blocks, model.head]
        for unit in units:
            # The last is needed again at once.
            fully_shard(
                unit, mesh=mesh, reshard_after_forward="keep" not in self.options and unit is not units[-1]
            )
        fully_shard(model, mesh=mesh)
        for unit in [model, *units]:
            unit.set_custom_all_gather(gather)
            unit.set_custom_reduce_scatter(self.scatter)
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        if not self.config.tied:
            model.embedding.set_unshard_in_backward(False)  # its backward reads no weight
        for index, unit in enumerate(units):
            unit.set_modules_to_forward_prefetch(units[index + 1 : index + 1 + AHEAD])
            unit.set_modules_to_backward_prefetch(units[max(index - AHEAD, 0) : index][::-1])
        return model

    def passes(self) -> float:
        rows, total = range(self.rank // self.degree, self.case.rows, self.world // self.degree), 0.0
        tokens = slice(self.tokens.start, self.tokens.stop)
        for row in rows:
            self.model.set_requires_gradient_sync(row == rows[-1])
            self.model.set_reshard_after_backward(row == rows[-1] or "keep" not in self.options)
            loss = self.model(self.problem.ids[row, None, tokens], self.problem.targets[row, None, tokens])
            loss.backward()
            total += loss.item()
        self.scatter.finish()
        return total
