"""torch's DistributedDataParallel, a row at a time."""

import contextlib

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from benchmarks.layouts.contenders.llama import Llama
from benchmarks.layouts.contenders.peer import Peer
from benchmarks.overlap.contenders import CannotRun


class DDP(Peer):
    def build(self) -> nn.Module:
        if self.case.rows % self.world:
            raise CannotRun(f"{self.world} replicas cannot share {self.case.rows} row(s).")
        model = Llama(self.problem, self.recompute)
        # Its default of 25 MiB would hold most of these small models, and nothing would overlap.
        bucket = sum(parameter.nbytes for parameter in model.blocks[0].parameters()) / 3 / 2**20
        return DistributedDataParallel(
            model, bucket_cap_mb=bucket, gradient_as_bucket_view=True, init_sync=False
        )

    def passes(self) -> float:
        rows, total = range(self.rank, self.case.rows, self.world), 0.0
        for row in rows:
            with contextlib.nullcontext() if row == rows[-1] else self.model.no_sync():
                loss = self.model(self.problem.ids[row, None], self.problem.targets[row, None])
                (loss * self.world).backward()  # DDP takes the mean over replicas
            total += loss.item()
        return total

    def copies(self, parameter: Tensor) -> int:
        return self.world
