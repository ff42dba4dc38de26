"""Stretto, through its public API. Options: a number of slices, `int8`, `custom`, `compiled`."""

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


class CustomFeedForward(nn.Module):
    """A sublayer as a user would write it: it knows nothing of slices or exchanges."""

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
            compiled="compiled" in self.options,
        )
        load_full_state_dict(decoder, self.problem.weights)
        return decoder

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
