"""DeepSpeed's Ulysses attention, with the state sharded over all ranks by FSDP2.

`keep` sends what ZeRO stages 1 and 2 do, and without it what stage 3 does. DeepSpeed's own engine overlaps
that traffic only on GPUs.
"""

import functools
import math

from deepspeed.sequence.layer import DistributedAttention
from torch import nn

from benchmarks.layouts.contenders.fsdp import FSDP
from benchmarks.layouts.contenders.llama import Llama, causal_attention
from benchmarks.overlap.contenders import CannotRun
from benchmarks.overlap.contenders.deepspeed_setup import start_deepspeed


class Ulysses(FSDP):
    def build(self) -> nn.Module:
        # By default as few ranks share a row as leave none idle, since that sends least.
        self.degree = int(self.options.get("degree", self.world // math.gcd(self.world, self.case.rows)))
        if self.degree == 1:
            raise CannotRun("with a row for each rank it is FSDP2.")
        if any(size % self.degree for size in (self.world, self.config.kv_heads, self.case.seq_len)):
            raise CannotRun(f"{self.degree} does not divide the ranks, the KV heads and the row's length.")
        self.note = f"{self.degree} ranks a row"
        return super().build()

    def unsharded(self) -> Llama:
        start_deepspeed()
        model, starts = super().unsharded(), range(0, self.world, self.degree)
        group = self.new_group([list(range(start, start + self.degree)) for start in starts])
        attention = DistributedAttention(causal_attention, group, scatter_idx=2, gather_idx=1)
        for block in model.blocks:
            block[0].attend = functools.partial(attention, batch_dim_idx=0)
        return model
