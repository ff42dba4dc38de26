"""The resolved job: its layout, its sizes, and each fast path as on, or off with its reason."""

from dataclasses import dataclass
from typing import Any

import torch

from stretto.config import PrecisionConfig, TensorParallelConfig, TrainConfig
from stretto.data import split_into_micro_batches
from stretto.errors import StrettoError
from stretto.ops.attention_cuda import has_fused_kernel
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware


@dataclass(frozen=True)
class FastPath:
    """It is true when it is on."""

    name: str
    off_because: str | None

    def __bool__(self) -> bool:
        return self.off_because is None


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    tp: int
    replicas: int
    zero: int
    offload: bool
    deepspeed: bool  # whether DeepSpeed is the engine; otherwise Stretto's own is
    micro_batch: int  # rows in one pass
    micro_batches: int  # passes in one step, on each replica
    slices: int
    needs_probe: bool  # whether `slices` only stands in for a count that a real run measures
    wire: str
    precision: str
    recompute: str
    sparse_embedding: bool

    compilation: FastPath
    graphs: FastPath
    fused_attention: FastPath
    matmul_accumulation: FastPath  # a matmul adds a weight's gradient straight to its fp32 sum
    deferred_gradients: FastPath  # weight gradients are queued: behind exchanges, or else after their step
    carried_gradients: FastPath  # some of that queue runs in the next micro-batch's forward pass
    exchange_overlap: FastPath
    reduction_overlap: FastPath
    gather_overlap: FastPath

    @property
    def dtype(self) -> torch.dtype:
        return weight_dtype(self.precision)

    @property
    def fast_paths(self) -> list[FastPath]:
        return [value for value in vars(self).values() if isinstance(value, FastPath)]


def make_plan(
    config: TrainConfig, model: ModelFacts, hardware: Hardware, measured_slices: int | None = None
) -> Plan:
    """Resolve the job. The result depends on the arguments alone, so a dry run decides as a real one does.

    `measured_slices` is what the probe found for `parallel.slices=auto`, now or before a resume.
    """
    train, parallel = config.train, config.parallel
    replicas = count_replicas(hardware.ranks, parallel.tp)
    zero = _choose_zero(config, replicas)
    deepspeed = zero >= 2 or parallel.offload
    micro_batch, micro_batches = split_into_micro_batches(train.global_batch, train.micro_batch, replicas)
    precision = choose_precision(train, hardware.device)
    # The probe times built-in blocks, which say nothing about a user's class.
    measurable = parallel.slices == "auto" and parallel.tp > 1 and model.builtin
    if "slices" not in model.options:
        slices = model.default_slices
    elif measurable and measured_slices is not None:
        slices = measured_slices
    else:
        slices = choose_slices(parallel)

    # Each of these is a reason to turn a fast path off, or None. A path reports the first that it meets.
    on_cpu = _reason(hardware.device != "cuda", "no GPU")
    own_class = _reason(not model.builtin, "not the built-in model")
    on_deepspeed = _reason(deepspeed, "DeepSpeed's engine")
    in_fp8 = _reason(precision == "fp8", "fp8 matmuls make their own weight gradients")
    no_exchanges = _reason(parallel.tp == 1, "parallel.tp=1")
    one_slice = _reason(slices == 1, "one slice")
    one_replica = _reason(replicas == 1, "one replica")
    unfused = on_cpu or _why_attention_is_unfused(precision, model, hardware)
    no_queue = own_class or on_deepspeed or in_fp8
    no_graphs = (
        on_cpu
        or _reason(not train.graphs, "train.graphs=false")
        or own_class
        or on_deepspeed
        or _reason(model.blueprint.has_dropout, "dropout")
        or _reason(train.sparse_embedding, "train.sparse_embedding=true")
        or unfused
    )
    no_carrying = (
        no_queue
        or no_exchanges
        or one_slice
        or _reason(micro_batches == 1, "one micro-batch a step")
        or _reason(train.recompute != "none", f"train.recompute={train.recompute}")
    )
    no_reduction_overlap = one_replica or (own_class if deepspeed and zero == 1 else None)
    no_gather_overlap = one_replica or on_deepspeed or _reason(zero == 0, "ZeRO stage 0") or own_class

    return Plan(
        hardware=hardware,
        tp=parallel.tp,
        replicas=replicas,
        zero=zero,
        offload=parallel.offload,
        deepspeed=deepspeed,
        micro_batch=micro_batch,
        micro_batches=micro_batches,
        slices=slices,
        needs_probe=measurable and measured_slices is None,
        wire=parallel.wire,
        precision=precision,
        recompute=train.recompute,
        sparse_embedding=train.sparse_embedding,
        compilation=FastPath("compilation", _why_not_compiled(train.compile, model, hardware)),
        graphs=FastPath("CUDA graphs", no_graphs),
        fused_attention=FastPath("fused attention", unfused),
        matmul_accumulation=FastPath("in-matmul accumulation", no_queue),
        deferred_gradients=FastPath("deferred weight gradients", no_queue),
        carried_gradients=FastPath("weight gradients in the next forward", no_carrying),
        exchange_overlap=FastPath("overlapped exchanges", no_exchanges or one_slice),
        reduction_overlap=FastPath("gradient reduction behind backward", no_reduction_overlap),
        gather_overlap=FastPath("weight all-gather behind forward", no_gather_overlap),
    )


def model_options(config: TrainConfig, model: ModelFacts, plan: Plan) -> dict[str, Any]:
    """The keywords with which to build the model.

    An option that the model's class lacks keeps the user's value, so that only a request is refused.
    """
    options = {
        "wire": plan.wire,
        "recompute": plan.recompute,
        "compiled": bool(plan.compilation if "compiled" in model.options else config.train.compile),
        "fp8": plan.precision == "fp8",
        "sparse_embedding": plan.sparse_embedding,
    }
    if "slices" in model.options:
        options["slices"] = plan.slices
    elif config.parallel.slices not in ("auto", plan.slices):
        options["slices"] = config.parallel.slices
    return options


def count_replicas(ranks: int, tp: int) -> int:
    if ranks % tp:
        raise StrettoError(f"parallel.tp={tp} does not divide {ranks} ranks. Change either.")
    return ranks // tp


def choose_precision(config: PrecisionConfig, device: str) -> str:
    if config.precision == "auto":
        return "bf16" if device == "cuda" else "fp32"
    return config.precision


def weight_dtype(precision: str) -> torch.dtype:
    """In fp8 only the blocks' matmuls are narrower than bf16."""
    return torch.float32 if precision == "fp32" else torch.bfloat16


def choose_slices(parallel: TensorParallelConfig) -> int:
    """The count without a measurement, which only a training run repays."""
    if isinstance(parallel.slices, int):
        return parallel.slices
    return 2 if parallel.tp > 1 else 1


def _choose_zero(config: TrainConfig, replicas: int) -> int:
    parallel, sparse = config.parallel, config.train.sparse_embedding
    if isinstance(parallel.zero, int):
        zero = parallel.zero
    else:
        # Offload needs a stage, and sparse gradients need every replica to hold the whole optimizer.
        zero = 1 if parallel.offload or (replicas > 1 and not sparse) else 0
    if zero and sparse:
        raise StrettoError("train.sparse_embedding=true needs parallel.zero=0 and no parallel.offload.")
    if parallel.offload and not zero:
        raise StrettoError("parallel.offload=true needs a ZeRO stage. Set parallel.zero to 1, 2 or 3.")
    return zero


def _why_not_compiled(asked: bool | None, model: ModelFacts, hardware: Hardware) -> str | None:
    if asked is not None:
        return _reason(not asked, "train.compile=false")
    if "compiled" in model.blueprint.args:
        return _reason(not model.blueprint.args["compiled"], "model.args.compiled=false")
    if "compiled" not in model.options:
        return "the model's class takes no `compiled` argument"
    return _reason(hardware.device != "cuda", "on a CPU only with train.compile=true")


def _why_attention_is_unfused(precision: str, model: ModelFacts, hardware: Hardware) -> str | None:
    head_size, capability = model.blueprint.architecture.head_size, hardware.capability
    assert head_size and capability
    return _reason(
        not has_fused_kernel(weight_dtype(precision), head_size, capability),
        f"no fused attention for {precision} heads of size {head_size} "
        f"at compute capability {capability[0]}.{capability[1]}",
    )


def _reason(applies: bool, text: str) -> str | None:
    return text if applies else None
