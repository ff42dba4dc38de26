"""Every check, in the order in which they run. To add a path, write its comparison and declare it here."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from operator import attrgetter
from typing import NamedTuple

from stretto.checking import attention, kernels, recurrence, steps, transfers
from stretto.checking.bench import Bench, Finding
from stretto.checking.job import Job
from stretto.models.layer_spec import AttentionSpec
from stretto.overlap.pipeline import units_of
from stretto.planning.plan import FastPath, Plan


class Switch(NamedTuple):
    """Like a plan's `FastPath`, for a path that the plan does not list."""

    override: str = ""
    off_because: str | None = None


type SwitchOf = Callable[[Plan], FastPath | Switch]  # finds a check's path in a plan


@dataclass(frozen=True)
class Check:
    name: str
    run: Callable[[Bench], Iterable[Finding]]  # in a worker, on every rank
    switch: SwitchOf = lambda plan: Switch()
    used: Callable[[Job], object] = lambda job: True  # if not, the proof leaves it out
    needs: tuple[str, ...] = ()  # it is skipped once one of these has failed
    patience: float = 1.0  # its time limit, as a multiple of the usual one

    def override(self, job: Job) -> str:
        """What turns this path off, if it is on and anything does. A user's class may ignore a key."""
        switch = self.switch(job.plan)
        stays_on = self.used(job) and not self.switch(job.having([switch.override]).plan).off_because
        return "" if switch.off_because or stays_on else switch.override


def _unless(applies: object, reason: str, override: str = "") -> Switch:
    return Switch(override, None if applies else reason)


def _triton(plan: Plan) -> FastPath | Switch:
    """On a CPU the same ops have kernels too, which no key turns off."""
    return plan.triton if plan.hardware.device == "cuda" else Switch()


def _accumulation(plan: Plan) -> FastPath | Switch:
    return plan.matmul_accumulation if plan.hardware.device == "cuda" else Switch()


def _delta_rule(plan: Plan) -> FastPath | Switch:
    """On a CPU it runs in chunks, which no key turns off."""
    return _with_delta_net(plan, plan.fused_delta_rule if plan.hardware.device == "cuda" else Switch())


def _with_delta_net(plan: Plan, switch: FastPath | Switch) -> FastPath | Switch:
    return switch if plan.fused_delta_rule.applies else Switch(off_because="no DeltaNet layers")


def _several_ranks(plan: Plan) -> Switch:
    return _unless(plan.hardware.ranks > 1, "one rank")


def _side_stream(plan: Plan) -> FastPath | Switch:
    """Without tensor parallelism, the replicas try it."""
    if plan.tp > 1:
        return plan.exchange_overlap
    reason = "parallel.tp=1 and one replica" if plan.pp > 1 else "one rank"
    return _unless(plan.replicas > 1, reason, "parallel.slices=1")


def _sums_over_ranks(job: Job) -> bool:
    whole_norms = any(spec.qk_norm == "whole" for spec in job.mixers(AttentionSpec))
    return whole_norms or any(layer.embedding_size for layer in job.shape.all_layers())


def _pipeline(plan: Plan) -> Switch:
    return _unless(plan.pp > 1, "parallel.pp=1", "parallel.pp=1")


def _slice_recomputation(plan: Plan) -> Switch:
    return _unless(plan.recompute == "slice", "only with train.recompute=slice", "train.recompute=full")


def _stage_borders(plan: Plan) -> Switch:
    """Slices are recomputed in stages too."""
    switches = [switch for switch in (_pipeline(plan), _slice_recomputation(plan)) if not switch.off_because]
    reason = "parallel.tp=1" if switches else "parallel.pp=1"
    return _unless(switches and plan.tp > 1, reason, " ".join(switch.override for switch in switches))


def _slices_in_stages(plan: Plan) -> Switch:
    """Those that travel apart. Under tensor parallelism two go together."""
    together = len(units_of(plan.slices, plan.tp)[0])
    reason = f"parallel.slices={plan.slices}" if plan.pipeline else "parallel.pp=1"
    return _unless(plan.pipeline and plan.slices > together, reason, f"parallel.slices={together}")


def _fp8(plan: Plan) -> Switch:
    return _unless(plan.precision == "fp8", "only with train.precision=fp8", "train.precision=bf16")


def _int8(plan: Plan) -> Switch:
    return _unless(plan.wire == "int8", "only with parallel.wire=int8", "parallel.wire=exact")


def _int8_wire(plan: Plan) -> Switch:
    return _int8(plan) if plan.tp > 1 else Switch("parallel.wire=exact", "parallel.tp=1")


def _recomputation(plan: Plan) -> Switch:
    return _unless(plan.recompute != "none", "train.recompute=none", "train.recompute=none")


def _sparse_embedding(plan: Plan) -> Switch:
    return _unless(plan.sparse_embedding, "train.sparse_embedding=false", "train.sparse_embedding=false")


def _stage_1(plan: Plan) -> Switch:
    reason = "one replica" if plan.replicas == 1 else "parallel.zero=0"
    return _unless(plan.replicas > 1 and plan.zero, reason, _to_stage(0, plan))


def _deepspeed(plan: Plan) -> Switch:
    override = _to_stage(min(plan.zero, 1), plan)
    return _unless(plan.deepspeed, "only with parallel.zero=2 or 3, or offload", override)


def _to_stage(zero: int, plan: Plan) -> str:
    """Of Stretto's own engine."""
    return f"parallel.zero={zero}" + (" parallel.offload=false" if plan.offload else "")


_fused = attrgetter("fused_attention")
_FLEX = 3  # patience, since FlexAttention may have to be compiled
_LINKED = ("collectives",)

KERNELS = (
    Check("attention: whole rows", attention.whole_rows, _fused, patience=_FLEX),
    Check("attention: packed", attention.packed, _fused, patience=_FLEX),
    Check(
        "attention: continuing slice",
        attention.continuing,
        _fused,
        lambda job: job.plan.tp > 1 or job.plan.slices > 1,
        patience=_FLEX,
    ),
    Check(
        "attention: window",
        attention.windowed,
        _fused,
        lambda job: any(spec.window for spec in job.mixers(AttentionSpec)),
        patience=_FLEX,
    ),
    Check("attention: dropout", attention.dropped, _fused, lambda job: job.shape.attention_dropout),
    Check("delta rule", recurrence.rule, _delta_rule, patience=5),  # its library tunes each kernel
    Check("convolution", recurrence.convolution, lambda plan: _with_delta_net(plan, _triton(plan))),
    # On a GPU it is torch's own, and so its own reference.
    Check("matmul", kernels.matmul, used=lambda job: job.hardware.device != "cuda"),
    Check("matmul: fp32 sum", kernels.accumulation, _accumulation),
    Check("matmul: fp8", kernels.fp8_matmul, _fp8),
    Check("norm", kernels.normalisation, attrgetter("fused_norm")),
    Check("AdamW", kernels.adamw, _triton),
    Check("softmax: statistics", kernels.softmax_statistics, _triton),
    Check("softmax: gradient", kernels.softmax_gradient, _triton),
    Check("fused head", kernels.head, attrgetter("fused_head")),
    Check("int8: codec", kernels.int8_codec, _int8, lambda job: job.plan.tp > 1),
)

TRANSFERS = (
    Check("collectives", transfers.collectives, _several_ranks, patience=2),
    Check("bus rates", transfers.rates, used=lambda job: False, needs=_LINKED),
    Check("side stream", transfers.side_stream, _side_stream, lambda job: job.plan.tp > 1, _LINKED),
    Check(
        "sum within a sublayer",
        transfers.inner_sums,
        attrgetter("exchange_overlap"),
        _sums_over_ranks,
        _LINKED,
    ),
    Check("int8: wire", transfers.int8_wire, _int8_wire, needs=_LINKED),
    Check("pipeline: messages", transfers.messages, _pipeline, needs=_LINKED, patience=2),
    Check("pipeline: half exchanges", transfers.stage_borders, _stage_borders, needs=_LINKED),
)


def _rung(name: str, switch: SwitchOf, patience: float = 1.0) -> Check:
    return Check(name, steps.step, switch, needs=(*_LINKED, "engine: stage 0"), patience=patience)


# Each of these takes whole steps, with the paths below it in the list turned off. So each adds one path to
# the one before, and the last that runs has all of the job's.
LADDER = (
    _rung("engine: stage 0", lambda plan: Switch()),
    _rung("pipeline: stages", _pipeline),
    _rung("deferred weight gradients", attrgetter("deferred_gradients")),
    _rung("overlapped exchanges", attrgetter("exchange_overlap")),
    _rung("pipeline: slices", _slices_in_stages),
    _rung("slice recomputation", _slice_recomputation),
    _rung("weight gradients in the next forward", attrgetter("carried_gradients")),
    _rung("engine: stage 1", _stage_1),
    _rung("gradient reduction behind backward", attrgetter("reduction_overlap")),
    _rung("weight all-gather behind forward", attrgetter("gather_overlap")),
    _rung("engine: DeepSpeed", _deepspeed, patience=2),
    _rung("compilation", attrgetter("compilation"), patience=5),
    _rung("CUDA graphs", attrgetter("graphs"), patience=5),
)

# The first rung has all of these. A kernel may pass alone, and fail on the strides and sizes of a model.
_WITHIN_STAGE_0: dict[str, SwitchOf] = {
    "fused attention": _fused,
    "fused norm": attrgetter("fused_norm"),
    "fused head": attrgetter("fused_head"),
    "fused delta rule": lambda plan: _with_delta_net(plan, plan.fused_delta_rule),
    "Triton kernels": attrgetter("triton"),
    "in-matmul accumulation": attrgetter("matmul_accumulation"),
    "recomputation": _recomputation,
    "sparse embedding": _sparse_embedding,
    "fp8": _fp8,
    "int8": _int8_wire,
}
INGREDIENTS = tuple(_rung(f"{name} in a step", switch) for name, switch in _WITHIN_STAGE_0.items())
