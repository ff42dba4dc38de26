"""A trainable update to a few rows of a frozen embedding or head: those of tokens that it has not learned."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.errors import StrettoError
from stretto.nn.sharding import ShardedModule
from stretto.ops.cross_entropy import ExtraLogits
from stretto.ops.embedding import embedding

ROWS = "lora_rows"  # the parameter [tokens, hidden], in the order of the ids
# A row has much further to move than a matrix that LoRA adapts. Under Adam, this multiplies its rate.
SCALE = 8.0


@dataclass(frozen=True)
class TokenRows:
    """Each rank holds the updates of the rows that it holds.

    The ids are kept as runs of Python numbers, so that no index tensor has to follow the model's device.
    """

    tokens: tuple[int, ...]  # over all ranks, ascending
    first: int  # the id of this rank's first row
    runs: tuple[tuple[int, int], ...]  # this rank's tokens: where each run starts and stops among its rows

    @classmethod
    def placed_in(cls, module: ShardedModule, tokens: Sequence[int]) -> "TokenRows":
        """Give `module`, whose `weight` has a row for each token, the parameter `lora_rows`."""
        weight, ids = module.placements["weight"], sorted(set(tokens))
        (size, hidden), (span,) = weight.shape, weight.spans
        if not 0 <= ids[0] <= ids[-1] < size:
            raise StrettoError(
                f"The tokens to train must be ids from 0 to {size - 1}, not {ids[0]} to {ids[-1]}."
            )
        own = range(sum(token < span.start for token in ids), sum(token < span.stop for token in ids))
        like = module.get_parameter("weight")
        placement = replace(weight, name=ROWS, shape=(len(ids), hidden), spans=(own,), std=0.0)
        module.place(ROWS, placement, device=like.device, dtype=like.dtype)
        rows = {ids[index] - span.start for index in own}
        starts = sorted(row for row in rows if row - 1 not in rows)
        stops = sorted(row + 1 for row in rows if row + 1 not in rows)
        return cls(tuple(ids), span.start, tuple(zip(starts, stops, strict=True)))

    def look_up(self, ids: Tensor, rows: Tensor) -> Tensor:
        """This rank's term of the update to the embeddings of `ids [...]`, from `rows [local, hidden]`."""
        # Every other id reads a row of zeros. So a rank without rows still has a backward pass.
        local, index, before = ids - self.first, torch.zeros_like(ids), 1
        for start, stop in self.runs:
            index = torch.where((local >= start) & (local < stop), local - start + before, index)
            before += stop - start
        return embedding(index, F.pad(rows * SCALE, (0, 0, 1, 0)))

    def logits(self, x: Tensor, rows: Tensor) -> ExtraLogits:
        """What `rows [local, hidden]` add to this rank's logits of `x [..., hidden]`."""
        return ExtraLogits(F.linear(x, rows * SCALE), [bound for run in self.runs for bound in run])
