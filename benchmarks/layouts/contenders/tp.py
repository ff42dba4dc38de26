"""Tensor and sequence parallelism over all ranks, in Megatron's manner.

Collectives block, except that an input's gradient travels while its weight's is computed. They are those of
Stretto's replicas, which send a ring's bytes over Gloo. Gathered inputs are kept, and not sent again.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.layouts.contenders.llama import Llama
from benchmarks.layouts.contenders.peer import Peer
from benchmarks.overlap.contenders import CannotRun
from benchmarks.overlap.layout import Weights
from stretto.comm.buckets import announce_all_gather, announce_reduce_scatter
from stretto.ops.cpu.linear import weight_gradient
from stretto.ops.cross_entropy import linear_cross_entropy
from stretto.ops.linear import linear


def _gather(shard: Tensor) -> Tensor:
    """[1, tokens / ranks, hidden] -> [1, tokens, hidden]"""
    whole = shard.new_empty(dist.get_world_size(), *shard.shape[1:])
    whole[dist.get_rank()] = shard[0]
    announce_all_gather(whole.view(-1), dist.group.WORLD)()()
    return whole.flatten(0, 1)[None]


def _start_scatter(term: Tensor) -> Callable[[], Tensor]:
    """The reverse, which sums, and overwrites `term`. Returns a function that waits for the result."""
    wait = announce_reduce_scatter(term.view(-1), dist.group.WORLD)()

    def result() -> Tensor:
        wait()
        return term.chunk(dist.get_world_size(), 1)[dist.get_rank()].clone()

    return result


class Gather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor) -> Tensor:
        return _gather(shard)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _start_scatter(grad.clone())()


class Scatter(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, term: Tensor) -> Tensor:
        return _start_scatter(term.detach())()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return _gather(grad)


class ColumnParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, shard: Tensor, weight: Tensor) -> Tensor:
        x = _gather(shard)
        ctx.save_for_backward(x, weight)
        return linear(x[0], weight)[None]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        result = _start_scatter(linear(grad, weight.T))
        for_weight = weight_gradient(grad[0], x[0])
        return result(), for_weight


def row_parallel(x: Tensor, weight: Tensor) -> Tensor:
    return Scatter.apply(linear(x, weight))


class TensorParallel(Peer):
    """It takes a row at a time."""

    def build(self) -> nn.Module:
        c = self.config
        if any(size % self.world for size in (c.kv_heads, c.ffn_size, c.vocab_size, self.case.seq_len)):
            raise CannotRun(f"{self.world} ranks do not divide the model's sizes and the row's length.")
        model = Llama(self.problem, self.recompute, self._share())
        for sublayer in model.sublayers():
            sublayer.column, sublayer.row = ColumnParallel.apply, row_parallel
        model.embedding.forward, model.head.summed_loss = self._embed, self._summed_loss
        self.first_id = self.rank * c.vocab_size // self.world
        return model

    def _share(self) -> Weights:
        c, local = self.config, dict(self.problem.weights)
        parts = {
            "qkv": [heads * c.head_size for heads in (c.heads, c.kv_heads, c.kv_heads)],
            "up": [c.ffn_size, c.ffn_size],
            "embedding": [c.vocab_size],
            "head": [c.vocab_size],
        }
        for name, weight in self.problem.weights.items():
            module = name.split(".")[-2]
            if module in parts:
                local[name] = torch.cat([x.chunk(self.world)[self.rank] for x in weight.split(parts[module])])
            elif module in ("out", "down"):
                local[name] = weight.chunk(self.world, 1)[self.rank].contiguous()
        return local

    def _embed(self, ids: Tensor) -> Tensor:
        weight, rows = self.model.embedding.weight, ids - self.first_id
        is_mine = (rows >= 0) & (rows < len(weight))
        return Scatter.apply(F.embedding(rows * is_mine, weight) * is_mine[..., None])

    def _summed_loss(self, shard: Tensor, targets: Tensor) -> Tensor:
        x, weight = Gather.apply(shard)[0], self.model.head.weight
        return linear_cross_entropy(x, weight, None, targets, self.first_id, dist.group.WORLD)

    def passes(self) -> float:
        total = 0.0
        for ids, targets in zip(self.problem.ids, self.problem.targets, strict=True):
            loss = self.model(ids[None], targets[None])
            loss.backward()
            total += loss.item()
        norms = [parameter.grad for parameter in self.model.parameters() if parameter.dim() == 1]
        sums = torch.stack(norms)
        dist.all_reduce(sums)
        for grad, summed in zip(norms, sums, strict=True):
            grad.copy_(summed)
        return total / self.world

    def copies(self, parameter: Tensor) -> int:
        return self.world if parameter.dim() == 1 else 1
