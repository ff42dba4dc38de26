"""The peers' model: a plain Llama on the kernels that Stretto uses, as a list of sublayers.

Activations are [rows, tokens, hidden]. Sizes come from the weights, so a shard runs as it is.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from benchmarks.layouts.problem import Problem
from benchmarks.overlap.layout import Weights
from stretto.nn import GPTConfig
from stretto.ops.attention import attention
from stretto.ops.cross_entropy import linear_cross_entropy
from stretto.ops.linear import linear
from stretto.ops.norm import norm


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[rows, tokens, heads, head size] throughout."""
    rows, tokens = q.shape[:2]
    offsets = (torch.arange(rows + 1, dtype=torch.int32) * tokens).repeat(2, 1)
    packed = (x.flatten(0, 1) for x in (q, k, v))
    return attention(*packed, offsets, torch.tensor([tokens, tokens, 1])).unflatten(0, (rows, tokens))


def rotation(config: GPTConfig, positions: range) -> tuple[Tensor, Tensor]:
    """Cosines and signed sines, [tokens, 1, head size]."""
    frequencies = config.rope_base ** -(torch.arange(0, config.head_size, 2) / config.head_size)
    angles = torch.tensor(positions)[:, None, None] * frequencies
    return angles.cos().repeat(1, 1, 2), torch.cat([-angles.sin(), angles.sin()], -1)


class Embedding(nn.Module):
    def __init__(self, weight: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(weight.clone())

    def forward(self, ids: Tensor) -> Tensor:
        return F.embedding(ids, self.weight)


class Sublayer(nn.Module):
    """x + second(mix(first(norm(x)))). Tensor parallelism replaces the two projections."""

    column: Callable[[Tensor, Tensor], Tensor] = staticmethod(linear)
    row: Callable[[Tensor, Tensor], Tensor] = staticmethod(linear)

    def __init__(self, config: GPTConfig, weights: list[Tensor], recompute: bool) -> None:
        super().__init__()
        self.config, self.recompute = config, recompute
        self.scale, self.first, self.second = (nn.Parameter(weight.clone()) for weight in weights)

    def forward(self, x: Tensor) -> Tensor:
        # The recomputation stops once it has all that backward reads, before the second projection.
        return x + (checkpoint(self.branch, x, use_reentrant=False) if self.recompute else self.branch(x))

    def branch(self, x: Tensor) -> Tensor:
        x = norm(x, self.scale, None, self.config.norm_eps, False)
        return self.row(self.mix(self.column(x, self.first)), self.second)

    def mix(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class Attention(Sublayer):
    attend: Callable[[Tensor, Tensor, Tensor], Tensor] = staticmethod(causal_attention)
    rotation: tuple[Tensor, Tensor]

    def mix(self, x: Tensor) -> Tensor:
        c, (cos, sin) = self.config, self.rotation
        heads = x.unflatten(-1, (-1, c.head_size))
        kv_heads = heads.size(2) * c.kv_heads // (c.heads + 2 * c.kv_heads)
        q, k, v = heads.split([heads.size(2) - 2 * kv_heads, kv_heads, kv_heads], 2)
        q, k = (torch.addcmul(t * cos, t.roll(c.head_size // 2, -1), sin) for t in (q, k))
        return self.attend(q, k, v.contiguous()).flatten(2)  # a view would keep the unturned q and k


class FeedForward(Sublayer):
    def mix(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return F.silu(gate) * up


class Head(nn.Module):
    """The final norm, and this rank's share of the step's mean loss."""

    def __init__(self, problem: Problem, scale: Tensor, weight: Tensor) -> None:
        super().__init__()
        self.scale, self.weight = nn.Parameter(scale.clone()), nn.Parameter(weight.clone())
        self.eps, self.count, self.fused = problem.config.norm_eps, problem.count, True

    def forward(self, x: Tensor, targets: Tensor) -> Tensor:
        x = norm(x, self.scale, None, self.eps, False)
        return self.summed_loss(x, targets.flatten()) / self.count

    def summed_loss(self, x: Tensor, targets: Tensor) -> Tensor:
        if self.fused:
            return linear_cross_entropy(x.flatten(0, 1), self.weight, None, targets, 0, None)
        return F.cross_entropy(linear(x.flatten(0, 1), self.weight), targets, reduction="sum")


class Llama(nn.Module):
    """`blocks` are pairs of sublayers. `positions` are those of the tokens that the projections yield."""

    def __init__(
        self,
        problem: Problem,
        recompute: bool,
        weights: Weights | None = None,
        positions: range | None = None,
    ) -> None:
        super().__init__()
        c, weights = problem.config, weights or problem.weights
        table = rotation(c, positions or range(problem.case.seq_len))

        def of(layer: int, *names: str) -> list[Tensor]:
            return [weights[f"decoder.blocks.{layer}.{name}.weight"] for name in names]

        self.embedding, self.blocks = Embedding(weights["embedding.weight"]), nn.Sequential()
        for i in range(c.layers):
            first = Attention(c, of(i, "attention_norm", "attention.qkv", "attention.out"), recompute)
            second = FeedForward(
                c, of(i, "feed_forward_norm", "feed_forward.up", "feed_forward.down"), recompute
            )
            first.rotation = table
            self.blocks.append(nn.Sequential(first, second))
        self.head = Head(problem, weights["decoder.norm.weight"], weights["head.weight"])
        if c.tied:
            self.head.weight = self.embedding.weight

    def sublayers(self) -> list[Sublayer]:
        return [sublayer for block in self.blocks for sublayer in block]

    def forward(self, ids: Tensor, targets: Tensor) -> Tensor:
        return self.head(self.blocks(self.embedding(ids)), targets)
