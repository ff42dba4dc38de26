"""The blocks in plain PyTorch, for DTensor and AutoTP to shard, and unsharded as the reference.

They are written to suit those libraries: projections that share an input or an output are one
Linear, so no collective runs twice, and head counts come from shapes, so a shard runs as it is.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.overlap.layout import Weights, arrange, interleave
from benchmarks.overlap.workload import Problem
from stretto.nn import GPTConfig

type Rotation = tuple[Tensor, Tensor] | None  # cosines and sines, [length, 1, head size]
COLUMN_PARALLEL = ("attention.qkv", "feed_forward.up", "columns")
ROW_PARALLEL = ("attention.out", "feed_forward.down", "rows")


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """[batch, heads, length, head size] throughout."""
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=q.size(1) != k.size(1))


def _rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, dim=-1)
    return x * cos + torch.cat([-second, first], dim=-1) * sin


def _attend(qkv: Tensor, config: GPTConfig, rotation: Rotation) -> Tensor:
    queries = config.heads // config.kv_heads
    groups = qkv.unflatten(-1, (-1, queries + 2, config.head_size))
    q, k, v = (part.flatten(2, 3) for part in groups.split([queries, 1, 1], dim=3))
    if rotation:
        q, k = _rotate(q, *rotation), _rotate(k, *rotation)
    return (
        causal_attention(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2).flatten(2)
    )


def activate(up: Tensor, config: GPTConfig) -> Tensor:
    if not config.gated:
        return F.gelu(up)
    gate, up = up.chunk(2, dim=-1)
    return F.silu(gate) * up


def _norm(config: GPTConfig) -> nn.Module:
    return (nn.RMSNorm if config.norm == "rms" else nn.LayerNorm)(config.hidden_size, config.norm_eps)


class Block(nn.Module):
    def __init__(self, c: GPTConfig) -> None:
        super().__init__()
        self.config, self.attention_norm, self.feed_forward_norm = c, _norm(c), _norm(c)
        self.attention, self.feed_forward = nn.Module(), nn.Module()
        self.attention.qkv = nn.Linear(c.hidden_size, (c.heads + 2 * c.kv_heads) * c.head_size, c.qkv_bias)
        self.attention.out = nn.Linear(c.hidden_size, c.hidden_size, c.out_bias)
        self.feed_forward.up = nn.Linear(c.hidden_size, c.ffn_size * (1 + c.gated), c.ffn_bias)
        self.feed_forward.down = nn.Linear(c.ffn_size, c.hidden_size, c.ffn_bias)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        x = x + self.attention.out(_attend(self.attention.qkv(self.attention_norm(x)), self.config, rotation))
        return x + self.feed_forward.down(
            activate(self.feed_forward.up(self.feed_forward_norm(x)), self.config)
        )


class BlockJ(nn.Module):
    """Attention and feed-forward side by side in one pair of Linears: one all-reduce in each pass."""

    def __init__(self, c: GPTConfig) -> None:
        super().__init__()
        self.config, self.attention_norm = c, _norm(c)
        self.columns = nn.Linear(c.hidden_size, 3 * c.hidden_size + c.ffn_size)
        self.rows = nn.Linear(c.hidden_size + c.ffn_size, c.hidden_size)

    def forward(self, x: Tensor, rotation: Rotation) -> Tensor:
        both = self.columns(self.attention_norm(x))
        ffn_size = (
            both.size(-1) * self.config.ffn_size // (3 * self.config.hidden_size + self.config.ffn_size)
        )
        qkv, up = both.split([both.size(-1) - ffn_size, ffn_size], dim=-1)
        return x + self.rows(
            torch.cat([_attend(qkv, self.config, rotation), activate(up, self.config)], dim=-1)
        )


def plain_weights(weights: Weights, config: GPTConfig, tp: int) -> Weights:
    """Whole weights, arranged and named for a `Stack` that `tp` ranks will share."""
    weights = arrange(weights, config, tp)
    if config.block == "sequential":
        return weights
    for block in (f"blocks.{layer}." for layer in range(config.layers)):
        for fused, parts, dim in (
            ("columns.weight", ("attention.qkv.weight", "feed_forward.up.weight"), 0),
            ("columns.bias", ("attention.qkv.bias", "feed_forward.up.bias"), 0),
            ("rows.weight", ("attention.out.weight", "feed_forward.down.weight"), 1),
            ("rows.bias", ("feed_forward.down.bias",), 0),
        ):
            weights[block + fused] = interleave(tuple(weights.pop(block + part) for part in parts), tp, dim)
    return weights


def _rotation(problem: Problem) -> Rotation:
    c = problem.config
    if c.positions != "rope":
        return None
    angles = torch.outer(
        torch.arange(c.max_positions), c.rope_base ** -(torch.arange(0, c.head_size, 2) / c.head_size)
    )
    angles = angles.repeat(1, 2)[:, None]
    return angles.cos().to(problem.x), angles.sin().to(problem.x)


class Stack(nn.Module):
    def __init__(self, problem: Problem, tp: int) -> None:
        super().__init__()
        c, self.rotation = problem.config, _rotation(problem)
        with torch.device("meta"):
            self.blocks = nn.ModuleList(
                (Block if c.block == "sequential" else BlockJ)(c) for _ in range(c.layers)
            )
        weights = plain_weights(problem.weights, c, tp)
        self.load_state_dict({name: weight.clone() for name, weight in weights.items()}, assign=True)

    def forward(self, x: Tensor) -> Tensor:
        for block in self.blocks:
            x = block(x, self.rotation)
        return x


def reference(problem: Problem) -> tuple[Tensor, Tensor, Weights]:
    """The output, the input's gradient and the weights' gradients of the unsharded stack, in fp32."""
    whole = {name: weight.float().clone().requires_grad_() for name, weight in problem.weights.items()}
    x = problem.x.float().clone().requires_grad_()
    out = torch.func.functional_call(Stack(problem, 1), plain_weights(whole, problem.config, 1), x)
    out.backward(problem.grad.float())
    return out.detach(), x.grad, {name: weight.grad for name, weight in whole.items()}
