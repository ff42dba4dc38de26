"""The resolved job: its layout, its sizes, and each fast path as on, or off with its reason."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from stretto.config import TrainConfig
from stretto.data import split_into_micro_batches
from stretto.errors import StrettoError
from stretto.models.layer_spec import DeltaNetSpec
from stretto.ops.attention_cuda import kernel_for
from stretto.ops.delta_rule_cuda import why_not_fused
from stretto.ops.dispatch import why_no_triton
from stretto.ops.matmul import accumulates_in_matmul
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.layout import Layout
from stretto.planning.pipeline import PipelinePlan, Staging, require_stageable
from stretto.planning.precision import precision_on, weight_dtype
from stretto.planning.rates import Rates
from stretto.planning.workload import Costs


@dataclass(frozen=True)
class FastPath:
    """It is true when it is on."""

    name: str
    override: str  # that turns it off, as a user types it
    off_because: str | None
    applies: bool = True  # False if the model has no layer that could use it

    def __bool__(self) -> bool:
        return self.off_because is None


@dataclass(frozen=True)
class Plan:
    hardware: Hardware
    pp: int
    tp: int
    replicas: int
    zero: int
    offload: bool
    deepspeed: bool  # whether DeepSpeed is the engine; otherwise Stretto's own is
    micro_batch: int  # rows in one pass
    micro_batches: int  # passes in one step, on each replica
    slices: int
    stages: int  # on each rank of a pipeline
    wire: str
    precision: str
    recompute: str
    sparse_embedding: bool

    compilation: FastPath
    graphs: FastPath
    fused_attention: FastPath
    fused_norm: FastPath
    fused_head: FastPath
    fused_delta_rule: FastPath
    triton: FastPath
    matmul_accumulation: FastPath  # a matmul adds a weight's gradient straight to its fp32 sum
    deferred_gradients: FastPath  # weight gradients are queued: behind exchanges, or else after their step
    carried_gradients: FastPath  # some of that queue runs in the next micro-batch's forward pass
    exchange_overlap: FastPath  # on a GPU, by the side stream
    reduction_overlap: FastPath
    gather_overlap: FastPath

    pipeline: PipelinePlan | None = None  # also on one rank, if slices are recomputed

    @property
    def layout(self) -> Layout:
        return Layout(*(getattr(self, name) for name in Layout._fields))

    @property
    def dtype(self) -> torch.dtype:
        return weight_dtype(self.precision)

    @property
    def fast_paths(self) -> list[FastPath]:
        return [value for value in vars(self).values() if isinstance(value, FastPath) and value.applies]


def make_plan(config: TrainConfig, model: ModelFacts, hardware: Hardware, rates: Rates | None = None) -> Plan:
    """The plan of the job's simplest layout, which for a config without `auto` is its only one.

    A pipeline is scheduled for `rates`, or else for typical ones.
    """
    plan = outline(config, model, hardware, Layout.simplest(config, model, hardware.ranks))
    if not plan.layout.is_staged:
        return plan
    assert config.data.seq_len
    require_stageable(model, plan)
    costs = Costs(model, plan, config.data.seq_len, rates or Rates.assumed(hardware.device))
    return Staging(costs).finish()[0]


def outline(config: TrainConfig, model: ModelFacts, hardware: Hardware, layout: Layout) -> Plan:
    """The plan without its pipeline, which alone takes long to make. It depends on the arguments alone."""
    train, parallel = config.train, config.parallel
    deepspeed = needs_deepspeed(layout.zero, parallel.offload)
    _, micro_batches = split_into_micro_batches(train.global_batch, layout.micro_batch, layout.replicas)
    precision = precision_on(hardware, train)

    def path(name: str, key: str, *reasons: str | None) -> FastPath:
        """One that `key` turns off. It reports the first reason that it meets."""
        section, field = key.split(".")
        refused = _reason(not getattr(getattr(config, section), field), f"{key}=false")
        return FastPath(name, f"{key}=false", refused or next(filter(None, reasons), None))

    # Each of these is a reason to turn a fast path off, or None.
    on_cpu = _reason(hardware.device != "cuda", "no GPU")
    own_class = _reason(not model.builtin, "not the built-in model")
    on_deepspeed = _reason(deepspeed, "DeepSpeed's engine")
    no_exchanges = _reason(layout.tp == 1, "parallel.tp=1")
    one_slice = _reason(layout.slices == 1, "one slice")
    one_replica = _reason(layout.replicas == 1, "one replica")
    in_stages = _reason(layout.is_staged, "a pipeline" if layout.pp > 1 else "train.recompute=slice")
    dtype, capability = weight_dtype(precision), hardware.capability or (0, 0)

    attention = path(
        "fused attention", "train.fused_attention", _why_attention_is_unfused(precision, model, hardware)
    )
    deferred = path(
        "deferred weight gradients",
        "train.defer_gradients",
        own_class,
        on_deepspeed,
        _reason(precision == "fp8", "fp8 matmuls make their own weight gradients"),
    )
    return Plan(
        hardware=hardware,
        **layout._asdict(),
        offload=parallel.offload,
        deepspeed=deepspeed,
        micro_batches=micro_batches,
        wire=parallel.wire,
        precision=precision,
        sparse_embedding=train.sparse_embedding,
        compilation=_compilation(train.compile, model, hardware),
        graphs=path(
            "CUDA graphs",
            "train.graphs",
            on_cpu,
            own_class,
            on_deepspeed,
            in_stages,
            _reason(model.blueprint.has_dropout, "dropout"),
            _reason(train.sparse_embedding, "train.sparse_embedding=true"),
            attention.off_because,
        ),
        fused_attention=attention,
        fused_norm=path("fused norm", "train.fused_norm"),
        fused_head=path("fused head", "train.fused_head"),
        fused_delta_rule=_fused_delta_rule(
            path("fused delta rule", "train.fused_delta_rule", on_cpu), dtype, model, hardware
        ),
        triton=path(
            "Triton kernels", "train.triton", on_cpu, why_no_triton(capability, hardware.missing_tool)
        ),
        matmul_accumulation=path(
            "in-matmul accumulation",
            "train.matmul_accumulation",
            on_cpu,
            _reason(not accumulates_in_matmul(dtype, capability), "fp32 gradients need no widening"),
        ),
        deferred_gradients=deferred,
        carried_gradients=path(
            "weight gradients in the next forward",
            "train.carry_gradients",
            deferred.off_because,
            in_stages,
            no_exchanges,
            one_slice,
            _reason(micro_batches == 1, "one micro-batch a step"),
            _reason(layout.recompute != "none", f"train.recompute={layout.recompute}"),
        ),
        exchange_overlap=FastPath("overlapped exchanges", "parallel.slices=1", no_exchanges or one_slice),
        reduction_overlap=path(
            "gradient reduction behind backward",
            "parallel.overlap_reduction",
            one_replica,
            own_class if deepspeed and layout.zero == 1 else None,
        ),
        gather_overlap=path(
            "weight all-gather behind forward",
            "parallel.overlap_gather",
            one_replica,
            on_deepspeed,
            _reason(layout.zero == 0, "ZeRO stage 0"),
            own_class,
        ),
    )


def engine_options(plan: Plan) -> dict[str, Any]:
    """The keywords with which to build the engine."""
    return {
        "dtype": plan.dtype,
        "zero": plan.zero,
        "offload": plan.offload,
        "graphs": bool(plan.graphs),
        "carry": bool(plan.carried_gradients),
        "defer": bool(plan.deferred_gradients),
        "overlap_reduction": bool(plan.reduction_overlap),
        "overlap_gather": bool(plan.gather_overlap),
        "pipeline": plan.pipeline,
    }


def needs_deepspeed(zero: int, offload: bool) -> bool:
    return zero >= 2 or offload


def model_options(config: TrainConfig, model: ModelFacts, plan: Plan) -> dict[str, Any]:
    """The keywords with which to build the model.

    An option that the model's class lacks keeps the user's value, so that only a request is refused.
    """
    options = {
        "wire": plan.wire,
        "recompute": "none" if plan.recompute == "slice" else plan.recompute,  # the pipeline does that
        "compiled": bool(plan.compilation if "compiled" in model.options else config.train.compile),
        "fp8": plan.precision == "fp8",
        "sparse_embedding": plan.sparse_embedding,
    }
    if "slices" in model.options:
        options["slices"] = plan.slices
    elif config.parallel.slices not in ("auto", plan.slices):
        options["slices"] = config.parallel.slices
    return options


def require_compiler(hardware: Hardware, override: str = "train.compile=false") -> None:
    """Refuse a request to compile that would fail in the first pass."""
    if reason := _why_no_compiler(hardware):
        raise StrettoError(f"Compilation cannot run here: {reason}. To go without it, set {override}.")


def _why_no_compiler(hardware: Hardware) -> str | None:
    if hardware.capability:  # the compiler writes Triton
        return why_no_triton(hardware.capability, hardware.missing_tool)
    return hardware.missing_tool and f"needs {hardware.missing_tool}"


def _compilation(asked: bool | None, model: ModelFacts, hardware: Hardware) -> FastPath:
    override = "train.compile=false"
    if "compiled" in model.blueprint.args:
        asked, override = bool(model.blueprint.args["compiled"]), "model.args.compiled=false"
    if asked:
        require_compiler(hardware, override)
    if asked is not None:
        return FastPath("compilation", override, _reason(not asked, override))
    reason = (
        _reason("compiled" not in model.options, "the model's class takes no `compiled` argument")
        or _reason(hardware.device != "cuda", "on a CPU only with train.compile=true")
        or _why_no_compiler(hardware)
    )
    return FastPath("compilation", override, reason)


def _why_attention_is_unfused(precision: str, model: ModelFacts, hardware: Hardware) -> str | None:
    """The first reason that any layer has."""
    shape = model.blueprint.architecture
    attending = (layer.attention for layer in shape.all_layers() if layer.attention)
    kinds = dict.fromkeys((spec.head_size, spec.soft_cap is not None) for spec in attending)
    reasons = (_why_no_kernel(precision, *kind, shape.attention_dropout > 0, hardware) for kind in kinds)
    return next(filter(None, reasons), None)


def _why_no_kernel(precision: str, size: int, capped: bool, drops: bool, hardware: Hardware) -> str | None:
    if hardware.capability is None:
        return _reason(drops, "attention dropout on a CPU") or _reason(capped, "a soft cap on a CPU")
    heads = f"{precision} heads of size {size}" + " with a soft cap" * capped + " with dropout" * drops
    # A later card can have less shared memory, so each kind must be asked.
    for card in sorted({hardware.capability, *hardware.others}):
        kernel = partial(kernel_for, weight_dtype(precision), size, card, drops, capped)
        if not kernel():
            return f"no fused attention for {heads} at compute capability {card[0]}.{card[1]}"
        if not kernel(flash=hardware.flash):
            return "this PyTorch has no flash attention for the card"
        if not kernel(flash=hardware.flash, tool=hardware.missing_tool):
            return f"FlexAttention, for {heads}, needs {hardware.missing_tool}"
    return None


def _fused_delta_rule(path: FastPath, dtype: torch.dtype, model: ModelFacts, hardware: Hardware) -> FastPath:
    """A user's class may have such layers unseen. Its `path` stays on, and the op itself decides."""
    mixers = (layer.mixer for layer in model.blueprint.architecture.all_layers())
    sizes = sorted(
        {(mixer.key_size, mixer.value_size) for mixer in mixers if isinstance(mixer, DeltaNetSpec)}
    )
    machine = hardware.capability or (0, 0), hardware.missing_tool
    reasons = (path.off_because, *(why_not_fused(dtype, *each, *machine) for each in sizes))
    return replace(path, off_because=next(filter(None, reasons), None), applies=bool(sizes))


def _reason(applies: bool, text: str) -> str | None:
    return text if applies else None
