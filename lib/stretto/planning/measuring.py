"""Measures the rates for which a pipeline is planned, on the job's own shapes, devices and links."""

import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch

from stretto.comm.mesh import Mesh, gather
from stretto.comm.pipe import Pipe
from stretto.models.config import GPTConfig
from stretto.nn.costs import ATTENTION_BACKWARD
from stretto.ops.attention import attention
from stretto.ops.matmul import add_weight_gradient_, matmul
from stretto.overlap import Packing
from stretto.planning.footprint import local_widths
from stretto.planning.plan import Plan
from stretto.planning.rates import Rates

ROUNDS = 3  # of which the best counts, so the first may warm up


def measure_rates(shape: GPTConfig, plan: Plan, most_tokens: int, seq_len: int, mesh: Mesh) -> Rates:
    """Every rank calls it, and all get the same rates. A micro-batch may have up to `most_tokens`."""
    assumed, bench = Rates.assumed(mesh.device.type), _Bench(shape, plan, mesh)
    tokens = tuple(n for n in assumed.tokens if n <= max(most_tokens, assumed.tokens[0]))
    arithmetic = [
        *map(bench.matmul_rate, tokens),
        bench.attention_rate(min(seq_len, assumed.tokens[-1] // 2)),
    ]
    # The median, because a rank that was disturbed says nothing about the job.
    *matmuls, attention_rate = np.median(gather(arithmetic, mesh.control), 0).tolist()
    rates = replace(assumed, tokens=tokens, matmul=tuple(matmuls), attention=attention_rate)
    if mesh.pp > 1:
        size = tokens[-1] * shape.hidden_size // mesh.tp
        short, long = np.max(gather([bench.transfer_seconds(n) for n in (1, size)], mesh.control), 0).tolist()
        rates = replace(rates, link=size * plan.dtype.itemsize / long, latency=short)
    if mesh.device.type == "cuda":  # the run's peak is reported
        torch.cuda.reset_peak_memory_stats()
    return rates


class _Bench:
    def __init__(self, shape: GPTConfig, plan: Plan, mesh: Mesh) -> None:
        self.shape, self.mesh = shape, mesh
        self.factory: dict[str, Any] = {"device": mesh.device, "dtype": plan.dtype}
        self.generator = torch.Generator(mesh.device)

    @torch.no_grad()  # as in backward, which has other kernels
    def matmul_rate(self, tokens: int) -> float:
        """Of the feed-forward network's first layer: forward, and both of its gradients."""
        assert self.shape.ffn_size
        inner = max(self.shape.ffn_size // self.mesh.tp, 1)
        x, weight = self._random(tokens, self.shape.hidden_size), self._random(inner, self.shape.hidden_size)
        total = torch.zeros_like(weight, dtype=torch.float32)

        def run() -> None:
            y = matmul(x, weight)
            matmul(y, weight.T)
            add_weight_gradient_(total, y, x)

        return 3 * tokens * weight.numel() / self._seconds(run)

    def attention_rate(self, tokens: int) -> float:
        assert self.shape.head_size
        queries, keys = local_widths(self.shape, self.mesh.tp)
        q, k, v = (
            self._random(tokens, width // self.shape.head_size, self.shape.head_size).requires_grad_()
            for width in (queries, keys, keys)
        )
        (row,) = Packing.of(1, tokens).cut([0, tokens], self.mesh.device)

        def run() -> None:
            torch.autograd.grad(attention(q, k, v, row.offsets, row.bounds), (q, k, v), q)

        return (1 + ATTENTION_BACKWARD) * queries * tokens**2 / self._seconds(run)

    def transfer_seconds(self, values: int) -> float:
        """To the slower neighbour. The even pairs of ranks go first, and then the odd ones."""
        mesh, pipe, message = self.mesh, Pipe(self.mesh.pp_group), self._random(values)

        def there_and_back(other: int) -> None:
            if other > mesh.pp_rank:
                pipe.send(message, other)
            echo = pipe.receive(torch.empty_like(message), other)()
            if other < mesh.pp_rank:
                pipe.send(echo, other)
            pipe.finish()

        sides = (1, -1) if mesh.pp_rank % 2 == 0 else (-1, 1)
        neighbours = [mesh.pp_rank + side for side in sides if 0 <= mesh.pp_rank + side < mesh.pp]
        return max(self._seconds(partial(there_and_back, other)) for other in neighbours) / 2

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, generator=self.generator, **self.factory)

    def _seconds(self, run: Callable[[], None]) -> float:
        device, times = torch.get_device_module(self.mesh.device), []
        # A GPU's kernels are too short to time one by one.
        repeats = 8 if self.mesh.device.type == "cuda" else 1
        for _ in range(ROUNDS):
            device.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                run()
            device.synchronize()
            times.append((time.perf_counter() - start) / repeats)
        return min(times)
