"""Each kernel but attention, at this rank's widths, against its formula."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stretto.checking.bench import Bench
from stretto.checking.tolerance import (
    FLOORS,
    Difference,
    Results,
    compare,
    compare_all,
    compare_functions,
    differentiate,
    telling_cap,
    wider,
)
from stretto.ops import fp8, int8, norm, softmax
from stretto.ops.adamw import adamw_step_
from stretto.ops.cross_entropy import GradientSum, chunk_rows, linear_cross_entropy
from stretto.ops.linear import linear
from stretto.ops.matmul import add_weight_gradient_
from stretto.runtime.private import default_kernel

ODD = 37  # added to sizes that need not be round, so that every kernel has a ragged end
FP8_FLOOR = 0.03  # in its fast mode, an fp8 matmul keeps about 14 bits of its running sum
_ADAMW: dict[str, Any] = {"lr": 0.03, "betas": (0.9, 0.95), "eps": 1e-3, "weight_decay": 0.1, "step": 3}


def matmul(bench: Bench) -> Iterator[Difference]:
    inputs, grad = _linear_layer(bench)
    yield from compare_functions(linear, F.linear, inputs, grad)


def fp8_matmul(bench: Bench) -> Iterator[Difference]:
    """The values are ones that fp8 holds exactly, so that its coarse rounding does not hide a fault."""

    def held_by(dtype: torch.dtype, x: Tensor) -> Tensor:
        return x.to(dtype).to(x.dtype)

    inputs, grad = _linear_layer(bench, std=1.0)
    inputs = {name: held_by(torch.float8_e4m3fn, x) for name, x in inputs.items()}
    grad = held_by(torch.float8_e5m2, grad) / 1024
    yield from compare_functions(fp8.linear, F.linear, inputs, grad, FP8_FLOOR)


def accumulation(bench: Bench) -> Iterator[Difference]:
    """A weight's gradient overwrites its fp32 sum, and another is added."""
    inputs, grad = _linear_layer(bench)
    x, total = inputs["x"], torch.full_like(inputs["weight"], math.nan, dtype=torch.float32)
    halves = list(zip(grad.chunk(2), x.chunk(2), strict=True))
    for index, factors in enumerate(halves):
        add_weight_gradient_(total, *factors, overwrite=index == 0)
    wide = wider(x.dtype)
    plain, exact = (grad.T @ x, grad.T.to(wide) @ x.to(wide))
    yield from compare("sum of gradients", total, plain, exact, FLOORS[x.dtype])


def _linear_layer(bench: Bench, std: float | None = None) -> tuple[Results, Tensor]:
    """The inputs of the feed-forward's first layer, and its output's gradient."""
    shape, tokens = bench.job.sample.blueprint.architecture, 2 * bench.length + ODD
    assert shape.ffn_size
    hidden, inner = shape.hidden_size, math.ceil(shape.ffn_size / bench.mesh.tp)
    weight = bench.random(inner, hidden, std=std or hidden**-0.5)
    inputs = {"x": bench.random(tokens, hidden), "weight": weight, "bias": bench.random(inner)}
    return inputs, bench.random(tokens, inner)


def normalisation(bench: Bench) -> Iterator[Difference]:
    shape, tokens = bench.job.shape, bench.length + ODD
    centered, width = shape.norm == "layer", shape.hidden_size
    inputs = {"x": bench.random(tokens, width), "weight": bench.random(width, std=0.2)}
    inputs["weight"] += not shape.zero_centered
    if centered:
        inputs["bias"] = bench.random(width)

    def fast(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return norm.norm(x, weight, bias, shape.norm_eps, centered, shape.zero_centered)

    def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        return norm.reference(x, norm.gain(weight, shape.zero_centered), bias, shape.norm_eps, centered)

    yield from compare_functions(fast, reference, inputs, bench.random(tokens, width))


def adamw(bench: Bench) -> Iterator[Difference]:
    """A step on gradients of many sizes, and one that must change nothing because its scale is NaN."""
    size = bench.job.budget.tokens**2 + ODD
    master, exp_avg, deviation, grad = bench.random(4, size, dtype=torch.float32)
    spread = torch.logspace(-4, 0, size, device=bench.device)
    before = [master, grad * spread, exp_avg * spread, (deviation * spread).square()]
    after, scale = [x.clone() for x in before], master.new_tensor(0.7)
    weight = torch.full_like(master, math.nan, dtype=torch.bfloat16) if bench.dtype != master.dtype else None
    for each in (scale, scale * math.nan):
        adamw_step_(after[0], after[1], after[2], after[3], weight, grad_scale=each, **_ADAMW)
    found = {"update": after[0] - master, "exp_avg": after[2], "exp_avg_sq": after[3]}
    plain, exact = (
        _adamw_step(*(x.to(dtype) for x in (*before, scale)), **_ADAMW)
        for dtype in (torch.float32, torch.float64)
    )
    yield from compare_all(found, plain, exact, FLOORS[torch.float32])
    if weight is not None:
        yield from compare("bf16 weights", weight, after[0].bfloat16(), after[0], FLOORS[torch.bfloat16])


def _adamw_step(
    *tensors: Tensor, lr: float, betas: tuple[float, float], eps: float, weight_decay: float, step: int
) -> Results:
    (master, grad, exp_avg, exp_avg_sq, scale), (beta1, beta2) = tensors, betas
    exp_avg = beta1 * exp_avg + (1 - beta1) * grad * scale
    exp_avg_sq = beta2 * exp_avg_sq + (1 - beta2) * (grad * scale) ** 2
    direction = exp_avg / (1 - beta1**step) / ((exp_avg_sq / (1 - beta2**step)).sqrt() + eps)
    after = master - lr * (direction + weight_decay * master)
    return {"update": after - master, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}


def softmax_statistics(bench: Bench) -> Iterator[Difference]:
    logits, columns, cap = _logits(bench)
    log_sums, picked = softmax.statistics(logits, columns, cap)
    plain, exact = (_capped(logits.to(dtype), cap) for dtype in (torch.float32, torch.float64))
    floor, here = FLOORS[torch.float32], columns >= 0
    yield from compare("log-sum-exp", log_sums, plain.logsumexp(1), exact.logsumexp(1), floor)
    expected = plain.gather(1, columns.clamp(min=0)[:, None])[:, 0].where(here, -99)
    yield from compare("target's logit", picked.nan_to_num(math.nan, neginf=-99), expected, expected, floor)


def softmax_gradient(bench: Bench) -> Iterator[Difference]:
    logits, columns, cap = _logits(bench)
    found = logits.clone()
    softmax.gradient_(found, columns, _capped(logits.float(), cap).logsumexp(1), cap)
    is_target = torch.arange(logits.shape[1], device=bench.device) == columns[:, None]

    def gradient(x: Tensor) -> Tensor:
        slope = (x / cap).cosh() ** -2 if cap else 1
        return (_capped(x, cap).softmax(1) - is_target.to(x)) * slope

    plain, exact = (gradient(logits.to(dtype)) for dtype in (bench.dtype, wider(bench.dtype)))
    yield from compare("gradient of the logits", found, plain, exact, FLOORS[bench.dtype])


def _capped(logits: Tensor, cap: float | None) -> Tensor:
    return logits.where(logits.isneginf(), softmax.capped(logits, cap))


def _logits(bench: Bench) -> tuple[Tensor, Tensor, float | None]:
    """Peaked logits that end in padding, each row's target, of which half lie on other ranks, and a cap."""
    rows, vocabulary = bench.job.budget.tokens // 16 + ODD, _local_vocabulary(bench)
    logits = F.pad(bench.random(rows, vocabulary, std=3.0), (0, -vocabulary % 64), value=-math.inf)
    columns = torch.randint(-vocabulary, vocabulary, (rows,), device=bench.device).clamp(min=-1)
    return logits, columns, telling_cap(bench.job.shape.logit_cap)


def _local_vocabulary(bench: Bench) -> int:
    return math.ceil(bench.job.shape.vocab_size / bench.mesh.tp)


def head(bench: Bench) -> Iterator[Difference]:
    """More than one chunk of rows, with the weight's gradient by autograd and straight into an fp32 sum."""
    hidden, budget, vocabulary = bench.job.shape.hidden_size, bench.job.budget, _local_vocabulary(bench)
    tokens = chunk_rows(bench.device.type == "cuda", vocabulary) + ODD
    most = int(min(budget.memory / (48 * hidden + 32 * tokens), budget.work / (tokens * hidden)))
    if vocabulary > most:
        vocabulary = max(most // 64, 1) * 64 + vocabulary % 64
    inputs = {"x": bench.random(tokens, hidden), "weight": bench.random(vocabulary, hidden, std=hidden**-0.5)}
    if bench.job.shape.head_bias:
        inputs["bias"] = bench.random(vocabulary)
    targets = torch.randint(-vocabulary // 4, vocabulary, (tokens,), device=bench.device)
    targets = targets.where(targets >= 0, -100)
    scale, cap = torch.tensor(1 / tokens, device=bench.device), telling_cap(bench.job.shape.logit_cap)

    def fast(
        x: Tensor, weight: Tensor, bias: Tensor | None = None, into: GradientSum | None = None
    ) -> Tensor:
        return linear_cross_entropy(x, weight, bias, targets, 0, None, into, cap=cap)

    def reference(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        logits = F.linear(x, weight, bias).to(softmax.wide(x.dtype))
        return F.cross_entropy(softmax.capped(logits, cap), targets, reduction="sum")

    total = torch.zeros_like(inputs["weight"], dtype=torch.float32)
    by_autograd = differentiate(fast, inputs, scale, bench.dtype)
    summing = differentiate(partial(fast, into=GradientSum(total, scale)), inputs, scale, bench.dtype)
    plain, exact = (differentiate(reference, inputs, scale, x) for x in (bench.dtype, wider(bench.dtype)))
    for found in (by_autograd, summing | {"gradient of weight": total}):
        yield from compare_all(found, plain, exact, FLOORS[bench.dtype])


def int8_codec(bench: Bench) -> Iterator[Difference]:
    """Encoding may lose about what plain rounding to 8 bits does. Decoding is exact up to rounding."""
    size, floor = bench.length * bench.job.shape.hidden_size + ODD, FLOORS[torch.float32]
    values = bench.random(max(bench.mesh.tp, 2), size)
    packets = int8.encode(values)
    found, total = int8.decode(packets, size, bench.dtype), int8.decode_sum(packets, size)
    exact = default_kernel(int8.decode)(packets, size, torch.float32)
    blocks = F.pad(values.float(), (0, -size % int8.BLOCK)).unflatten(1, (-1, int8.BLOCK))
    steps = blocks.abs().amax(-1, keepdim=True) / int8.LEVELS
    rounded = ((blocks / steps).round() * steps).flatten(1)[:, :size]
    yield from compare("encoded values", exact, rounded, values.float(), floor)
    yield from compare("decoded values", found, exact.to(bench.dtype), exact, FLOORS[bench.dtype])
    yield from compare("decoded sum", total, exact.sum(0), exact.double().sum(0), floor)
