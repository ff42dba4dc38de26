"""Stretto, as its trainer runs on a GPU: compiled, with weight gradients queued and summed in fp32.

Options: a number of slices; `int8`; `eager`, which compiles nothing; `autograd`, a user's own loop; and
`custom`, such a loop with a user's own sublayer.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed import ProcessGroup

from benchmarks.overlap import plain
from benchmarks.overlap.contenders.base import Contender
from benchmarks.overlap.layout import Weights
from stretto.nn import (
    ColumnParallelLinear,
    DecoderBlockBase,
    GPTConfig,
    ParallelContextDecoder,
    RowParallelLinear,
    build_block,
    load_full_state_dict,
    shards,
)
from stretto.ops.moves import SUM
from stretto.overlap.gradients import WeightGradients


class CustomFeedForward(nn.Module):
    """A sublayer as a user would write it: it knows nothing of slices or exchanges."""

    stretto_audit = False  # or its audited passes, and the compilation after them, would fall among the timed

    def __init__(self, c: GPTConfig, group: ProcessGroup, **factory: Any) -> None:
        super().__init__()
        self.config, parts = c, 1 + c.gated
        self.up = ColumnParallelLinear(
            c.hidden_size, parts * c.ffn_size, c.ffn_bias, group=group, parts=parts, **factory
        )
        self.down = RowParallelLinear(c.ffn_size, c.hidden_size, c.ffn_bias, group=group, **factory)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(plain.activate(self.up(x), self.config))


class Stretto(Contender):
    def build(self) -> nn.Module:
        decoder = ParallelContextDecoder(
            [self._block() for _ in range(self.config.layers)],
            group=self.group,
            slices=next((int(option) for option in self.options if option.isdigit()), None),
            wire="int8" if "int8" in self.options else "exact",
            compiled="eager" not in self.options,
        )
        load_full_state_dict(decoder, self.problem.weights)
        self.queue = None
        if not {"autograd", "custom"} & set(self.options):
            sums = {p: torch.zeros_like(p, dtype=torch.float32) for p in decoder.parameters()}
            self.queue = WeightGradients(sums, torch.ones(()))
            self.replicated = [sums[shard.parameter] for shard in shards(decoder) if shard.is_replicated]
        return decoder

    def forward(self) -> Tensor:
        return self.model(self.x, gradients=self.queue)

    def passes(self) -> Tensor:
        if self.queue is None:
            return super().passes()
        for following in reversed(range(self.problem.workload.micro_batches)):
            self.queue.carry = following > 0
            y = self.forward()
            y.backward(self.grad)
        self.queue.flush()
        # As the trainer does once a step.
        total = self.model.group.move(torch.cat(self.replicated), SUM)
        torch._foreach_copy_(self.replicated, total.split([len(x) for x in self.replicated]))
        return y

    def gradients(self) -> Weights:
        if self.queue is None:
            return super().gradients()
        return {name: self.queue.sums[parameter] for name, parameter in self.model.named_parameters()}

    def clear(self) -> None:
        super().clear()
        if self.queue:
            torch._foreach_zero_(list(self.queue.sums.values()))

    def _block(self) -> DecoderBlockBase:
        factory = {"device": self.problem.device, "dtype": self.problem.dtype}
        block = build_block(self.config, self.group, **factory)
        if "custom" not in self.options:
            return block
        custom = CustomFeedForward(self.config, self.group, **factory)
        return type(block)(block.attention, custom, block.attention_norm, block.feed_forward_norm)

    def share(self, whole: Weights) -> Weights:
        names = {parameter: name for name, parameter in self.model.named_parameters()}
        return {
            names[shard.parameter]: torch.cat(
                [whole[shard.name].narrow(shard.dim, span.start, len(span)) for span in shard.spans],
                shard.dim,
            )
            for shard in shards(self.model)
        }
