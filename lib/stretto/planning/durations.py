"""How long each part of a model takes on one rank, predicted from its arithmetic and the hardware's rates."""

import math
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.nn.costs import ATTENTION_BACKWARD, RECURRENCE_BACKWARD, horizon
from stretto.ops.attention_cuda import kernel_for
from stretto.planning.facts import ModelFacts, StepShape
from stretto.planning.rates import Rates
from stretto.planning.traffic import half_exchange
from stretto.planning.unit_sizes import UnitSizes

if TYPE_CHECKING:
    from stretto.planning.plan import Plan

# The host's time for each step on each slice, in multiples of `Rates.host`.
HOST_BACKWARD = 2.0
HOST_RECOMPUTE = {"cheap": 6.0, "full": 2.5}  # the first runs each operator through a mode in Python
HOST_EXCHANGE = 1.0
HOST_MESSAGE = 0.2  # over Gloo, for each other rank of an exchange
HOST_DEEPSPEED = 1.0  # its hooks
HOST_ACTION = 0.5  # once for each action of a pipeline, however many steps that has
DEEPSPEED_BYTES = 12  # that it moves for each value of a gradient, to widen it and put it in a bucket
FP8_SPEEDUP = 1.18  # of the blocks' matmuls with their casts, over the bf16 that is measured
FLEX_SLOWDOWN = 2.5  # of FlexAttention beside flash attention; its backward runs its forward again
STREAM_BACKWARD = 2.0  # elementwise kernels move so many times the bytes of their forward


class Durations(NamedTuple):
    """Seconds of work, as `[units, parts]`. Waiting for other ranks is not among it."""

    forward: np.ndarray
    recompute: np.ndarray  # a second forward pass, where that is an action of its own
    backward: np.ndarray
    weights: np.ndarray  # their gradients, where those are queued

    @classmethod
    def of(cls, model: ModelFacts, plan: "Plan", units: UnitSizes, rates: Rates, defers: bool) -> "Durations":
        matmuls, trained, attention, recurrence, windows = model.local_arithmetic.copy()
        steps = model.is_step
        attention *= model.by_part(partial(_attention_slowdown, plan))
        values = _streamed_values(model, plan)
        for of_head in (matmuls, trained, values):
            of_head[-1] *= rates.targets
        if plan.precision == "fp8":
            matmuls[steps], trained[steps] = matmuls[steps] / FP8_SPEEDUP, trained[steps] / FP8_SPEEDUP
        per_multiply = units.tokens / [rates.matmul_on(tokens, plan.tp) for tokens in units.slice_tokens]
        in_matmuls, weights = np.outer(per_multiply, matmuls), np.outer(per_multiply, trained)
        in_attention = sum(
            np.outer(
                units.pairs(rates.narrower(each.window)) / rates.attention,
                attention * (windows == each.window),
            )
            for each in model.in_steps
        )
        in_recurrence = np.outer(units.tokens / rates.in_recurrence, recurrence)
        in_kernels = in_matmuls + in_attention + in_recurrence
        streaming = np.outer(units.tokens * plan.dtype.itemsize / rates.stream, values)
        host = 0.0 if plan.graphs else rates.host * units.slices[:, None]
        exchanging = _exchange_overhead(model, plan, units, rates) + host * _launches_of_exchange(plan)

        def seconds(kernels: np.ndarray, streams: np.ndarray, launches: np.ndarray) -> np.ndarray:
            if plan.hardware.device == "cuda":
                return np.maximum(kernels + streams, launches)
            return (
                np.maximum(kernels, streams + launches) if rates.runs_ahead else kernels + streams + launches
            )

        forward = seconds(in_kernels, streaming, host + exchanging)
        again = {"cheap": in_recurrence, "full": in_kernels}.get(plan.recompute)
        kernels = in_matmuls + ATTENTION_BACKWARD * in_attention + RECURRENCE_BACKWARD * in_recurrence
        streams = STREAM_BACKWARD * streaming
        launches = host * (HOST_BACKWARD + HOST_DEEPSPEED * plan.deepspeed) + exchanging
        if again is not None:
            kernels, streams = kernels + steps * again, streams + steps * streaming
            launches = launches + steps * host * HOST_RECOMPUTE[plan.recompute]
        if not plan.deferred_gradients:  # each slice's gradient is a tensor, which is then added to the sum
            moved = 2 * plan.dtype.itemsize + 8 + DEEPSPEED_BYTES * plan.deepspeed
            streams = streams + np.outer(units.slices, trained) * moved / rates.stream
        if not defers:
            kernels, weights = kernels + weights, np.zeros_like(weights)
        # On one rank, a unit that is a whole chain runs backward at once.
        recomputes = plan.recompute == "slice" and (plan.pp > 1 or len(units.chains) < len(units.tokens))
        return cls(forward, forward * steps * recomputes, seconds(kernels, streams, launches), weights)

    @property
    def total(self) -> np.ndarray:
        return np.sum(self, 0)


def exchange_seconds(model: ModelFacts, plan: "Plan", units: UnitSizes, rates: Rates) -> np.ndarray:
    """For each unit, how long one slice's exchange is under way."""
    route = half_exchange(plan, rates)
    size = 2 * units.slice_tokens * model.blueprint.architecture.hidden_size * plan.dtype.itemsize
    seconds = route.seconds(size, 2)
    # If nothing runs beside it, the processor's share is in the durations already.
    return np.where(
        (plan.slices == 1) & (not rates.runs_ahead), np.maximum(seconds - size * route.busy, 0), seconds
    )


def horizon_of(model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> float:
    """For `split`. Slices of equal time make a row's first the largest, so others are of equal length."""
    if not plan.layout.is_staged:
        return horizon(model.in_steps)  # the decoder's own
    if plan.pp == 1:  # one rank waits for no other
        return math.inf
    steps, peak = (
        [each._replace(window=rates.narrower(each.window)) for each in model.in_steps],
        max(rates.matmul),
    )
    return horizon(steps, seq_len / 2, rates.attention / peak, rates.in_recurrence / peak)


def _attention_slowdown(plan: "Plan", step: StepShape) -> float:
    """A GPU is timed with flash attention, which does not serve all heads."""
    hardware = plan.hardware
    kernels = [
        kernel_for(plan.dtype, sizes.head_size, hardware.capability, False, sizes.has_soft_cap)
        for each in step.sublayers
        if (sizes := each.attending) and hardware.capability and plan.fused_attention
    ]
    return FLEX_SLOWDOWN if "flex" in kernels else 1.0


def _streamed_values(model: ModelFacts, plan: "Plan") -> np.ndarray:
    """By part, what elementwise kernels read and write for each token in a forward pass."""
    shape, fused = model.blueprint.architecture, bool(plan.compilation)
    residual = (4 if fused else 7) * shape.hidden_size / plan.tp  # the sum and the norm
    if plan.tp > 1:  # each collective reads or writes the whole stream
        residual += 2 * shape.hidden_size

    def within(step: StepShape) -> float:
        second_norm = (
            (step.has_norm and step.has_post_norm) * (1 if fused else 4) * shape.hidden_size / plan.tp
        )
        return second_norm + step.total(lambda each: each.streamed_compiled if fused else each.streamed)

    values = residual + model.by_part(within)
    values[-1] += (1 if plan.triton else 3) * shape.vocab_size / plan.tp
    return values


def _launches_of_exchange(plan: "Plan") -> float:
    if plan.tp == 1:
        return 0.0
    return HOST_EXCHANGE + HOST_MESSAGE * (plan.tp - 1) * (plan.hardware.device == "cpu")


def _exchange_overhead(model: ModelFacts, plan: "Plan", units: UnitSizes, rates: Rates) -> np.ndarray:
    """What the processor spends on sending a unit's exchanges after one step."""
    size = 2 * units.tokens[:, None] * model.blueprint.architecture.hidden_size * plan.dtype.itemsize
    return size * half_exchange(plan, rates).busy
