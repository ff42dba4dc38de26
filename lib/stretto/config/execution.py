"""The keys that say where and how fast a job runs: device, precision, fast paths and layout."""

from dataclasses import dataclass

from stretto.config.checks import at_least, one_of
from stretto.errors import StrettoError
from stretto.runtime.options import option


@dataclass
class PrecisionConfig:
    precision: str = option("auto", "auto (bf16 on a GPU from Ampere on, else fp32), fp32, bf16 or fp8")

    def __post_init__(self) -> None:
        one_of("train.precision", self.precision, "auto", "fp32", "bf16", "fp8")


@dataclass
class KernelConfig(PrecisionConfig):
    fused_attention: bool = option(True, "use flash, cuDNN or FlexAttention, where there is a kernel")
    fused_norm: bool = option(True, "use torch's kernels for LayerNorm and RMSNorm, not their formulas")
    fused_head: bool = option(True, "make the logits and the loss one chunk of tokens at a time")
    fused_delta_rule: bool = option(True, "use flash-linear-attention for DeltaNet layers, on a GPU")
    triton: bool = option(True, "use Stretto's Triton kernels for AdamW, the loss, convolutions and int8")


@dataclass
class ForwardConfig(KernelConfig):
    micro_batch: int = option(8, "most rows per forward pass on one replica")
    compile: bool | None = option(None, "compile the sublayers; null does so for training on a GPU")
    graphs: bool = option(True, "replay passes from CUDA graphs, where that is safe")

    def __post_init__(self) -> None:
        super().__post_init__()
        at_least(1, "train.", self, "micro_batch")


@dataclass
class PassConfig(ForwardConfig):
    matmul_accumulation: bool = option(True, "a bf16 matmul adds a weight's gradient to its fp32 sum itself")
    defer_gradients: bool = option(True, "queue weight gradients, to run while exchanges travel")
    carry_gradients: bool = option(True, "leave some of that queue to the next micro-batch's forward pass")


@dataclass
class ModelParallelConfig:
    tp: int | str = option(
        "auto",
        "tensor-parallel size; the world size is pp x replicas x tp; "
        "auto is the fastest for training, else 1",
        most=2**20,
    )
    pp: int | str = option(
        "auto",
        "pipeline ranks, each with some of the layers; auto is the fastest for training, else 1",
        most=2**10,
    )
    slices: int | str = option("auto", "of a micro-batch: a number (1 turns overlap off), or auto", most=1024)
    wire: str = option("exact", "what tensor parallelism sends: exact, or int8 for half the bytes of bf16")
    timeout: int = option(600, "seconds after which a stuck collective ends the job", most=10**7)

    def __post_init__(self) -> None:
        at_least(1, "parallel.", self, "timeout")
        one_of("parallel.wire", self.wire, "exact", "int8")
        for name in ("tp", "pp", "slices"):
            _require_count(f"parallel.{name}", getattr(self, name))

    @property
    def least_tp(self) -> int:
        """What `tp` comes to where no layout is chosen."""
        return self.tp if isinstance(self.tp, int) else 1

    @property
    def least_pp(self) -> int:
        return self.pp if isinstance(self.pp, int) else 1

    @property
    def least_ranks(self) -> int:
        return self.least_tp * self.least_pp


@dataclass
class ParallelConfig(ModelParallelConfig):
    zero: int | str = option(
        "auto",
        "the ZeRO stage: 0 and 1 run on Stretto's own engine, 2 and 3 and offload on DeepSpeed's; "
        "auto is the fastest that fits",
    )
    offload: bool = option(
        False, "keep and update the optimizer state on the CPU, with DeepSpeed; needs a stage above 0"
    )
    stages: int | str = option(
        "auto", "pipeline stages on each rank; more shrink the bubble and send more", most=16
    )
    overlap_reduction: bool = option(True, "sum gradients over replicas while backward still runs")
    overlap_gather: bool = option(True, "at ZeRO stage 1, gather updated weights while forward already runs")

    def __post_init__(self) -> None:
        super().__post_init__()
        one_of("parallel.zero", self.zero, "auto", 0, 1, 2, 3)
        _require_count("parallel.stages", self.stages)


@dataclass
class DeviceConfig:
    device: str = option("auto", "auto, cpu or cuda")

    def __post_init__(self) -> None:
        one_of("device", self.device, "auto", "cpu", "cuda")


def _require_count(key: str, value: int | str) -> None:
    if value != "auto" and not (isinstance(value, int) and value >= 1):
        raise StrettoError(f"{key}={value} is not valid. Set it to auto, or 1 or more.")
