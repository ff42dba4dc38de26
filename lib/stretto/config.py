"""Every key of every command. A field's explanation is its entry in `--help`."""

import math
from dataclasses import MISSING, Field, dataclass, field, fields, is_dataclass, make_dataclass
from typing import Any, get_args, get_type_hints

from stretto.data import DataConfig, Texts
from stretto.errors import StrettoError
from stretto.models.config import GPTConfig
from stretto.runtime.options import explanation_of, option

SETTINGS = "run.json"  # in a run's folder: the TrainConfig that it was last started with

# The share of the fall from the peak to the final rate that remains, given the share of the steps done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


def _one_of(key: str, value: object, *choices: object) -> None:
    if value not in choices:
        raise StrettoError(f"{key}={value} is not valid. Set it to one of {', '.join(map(str, choices))}.")


def _at_least(least: int, section: str, config: object, *names: str) -> None:
    for name in names:
        value = getattr(config, name)
        if value is not None and not value >= least:
            raise StrettoError(f"{section}{name}={value} is not valid. Set it to {least} or more.")


@dataclass
class PretrainedModelConfig:
    pretrained: str | None = option(
        None, "hub id or folder; brings weights, tokenizer and the values of the model keys that are null"
    )


def _nullable(argument: Field[Any]) -> tuple[str, Any, Any]:
    """The `model.*` key for an argument of GPTConfig."""
    explanation = explanation_of(argument)
    if argument.default not in (MISSING, None):
        explanation += f"; null is {str(argument.default).lower()}"
    hint = get_type_hints(GPTConfig)[argument.name]
    # A nested dataclass stays the plain mapping that a preset or the command line gives.
    kind = Any if any(map(is_dataclass, get_args(hint))) else hint | None
    return argument.name, kind, option(None, explanation)


# GPTConfig's arguments. One that is null takes the pretrained model's value, or GPTConfig's default.
ArchitectureConfig: Any = make_dataclass("ArchitectureConfig", map(_nullable, fields(GPTConfig)))


@dataclass
class ModelConfig(ArchitectureConfig, PretrainedModelConfig):
    _target_: str | None = option(None, "import path of your own model class")
    args: dict[str, Any] = option({}, "its further arguments, as +model.args.NAME=VALUE")

    def given(self) -> dict[str, Any]:
        """The arguments of GPTConfig that are not null."""
        values = {key.name: getattr(self, key.name) for key in fields(GPTConfig)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class LoraConfig:
    rank: int = option(0, "0 trains all weights")
    alpha: float | None = option(None, "the update is scaled by alpha / rank; null is twice the rank")

    def __post_init__(self) -> None:
        _at_least(0, "lora.", self, "rank")
        if self.alpha is not None and not (self.rank and self.alpha > 0):
            raise StrettoError(f"lora.alpha={self.alpha} must be positive, and needs lora.rank of 1 or more.")


@dataclass
class PrecisionConfig:
    precision: str = option("auto", "auto (bf16 on a GPU, fp32 on a CPU), fp32, bf16 or fp8")

    def __post_init__(self) -> None:
        _one_of("train.precision", self.precision, "auto", "fp32", "bf16", "fp8")


@dataclass
class PassConfig(PrecisionConfig):
    micro_batch: int = option(8, "most rows per forward pass on one replica")
    compile: bool | None = option(None, "compile the sublayers; null does so for training on a GPU")
    graphs: bool = option(True, "replay passes from CUDA graphs, where that is safe")

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "train.", self, "micro_batch")


@dataclass
class StepConfig(PassConfig):
    steps: int = option(150, "optimizer steps; raise it to extend a run")
    global_batch: int = option(16, "rows per optimizer step, whatever the layout")
    seed: int = option(0, "the one seed: initial weights, data order and dropout")
    validate_every: int = option(
        500, "steps between validations; the last step always has one; 0 for only that"
    )
    recompute: str = option("none", "activations made again in backward, to save memory: none, cheap or full")
    sparse_embedding: bool = option(
        False, "replicas send only the touched rows of an untied embedding's gradient"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "train.", self, "steps", "global_batch")
        _at_least(0, "train.", self, "seed", "validate_every")
        _one_of("train.recompute", self.recompute, "none", "cheap", "full")


@dataclass
class OptimConfig:
    lr: float = option(3e-4, "the peak learning rate")
    betas: list[float] = option([0.9, 0.95], "decay of AdamW's two averages")
    eps: float = option(1e-8, "added to the denominator of AdamW's update")
    weight_decay: float = option(0.1, "on matrices, never on norms and biases")
    clip: float = option(1.0, "limit of the global gradient norm; 0 turns clipping off")
    warmup: int = option(10, "steps over which the rate rises to its peak")
    schedule: str = option("cosine", "how the rate falls after that: cosine, linear or constant")
    final_lr_fraction: float = option(
        0.1, "the last step's rate over the peak, unless the schedule is constant"
    )

    def __post_init__(self) -> None:
        rules = {
            "lr": (0 <= self.lr < math.inf, "0 or more"),
            "betas": (
                len(self.betas) == 2 and all(0 <= beta < 1 for beta in self.betas),
                "two numbers from 0 to below 1, such as [0.9,0.95]",
            ),
            "eps": (0 < self.eps < math.inf, "more than 0"),
            "weight_decay": (0 <= self.weight_decay < math.inf, "0 or more"),
            "clip": (self.clip >= 0, "a positive limit, or 0 for none"),
            "warmup": (self.warmup >= 0, "0 or more steps"),
            "schedule": (self.schedule in SCHEDULES, "one of " + ", ".join(SCHEDULES)),
            "final_lr_fraction": (0 <= self.final_lr_fraction <= 1, "a number from 0 to 1"),
        }
        for key, (valid, wanted) in rules.items():
            if not valid:
                raise StrettoError(f"optim.{key}={getattr(self, key)} is not valid. Set it to {wanted}.")


@dataclass
class TensorParallelConfig:
    tp: int = option(1, "tensor-parallel size; the remaining factor of the world size is data parallel")
    slices: int | str = option("auto", "a number (1 turns overlap off), or auto: training times a few counts")
    wire: str = option("exact", "what tensor parallelism sends: exact, or int8 for half the bytes of bf16")
    timeout: int = option(600, "seconds after which a stuck collective ends the job")

    def __post_init__(self) -> None:
        _at_least(1, "parallel.", self, "tp", "timeout")
        _one_of("parallel.wire", self.wire, "exact", "int8")
        if self.slices != "auto" and not (isinstance(self.slices, int) and self.slices >= 1):
            raise StrettoError(f"parallel.slices={self.slices} is not valid. Set it to auto, or 1 or more.")


@dataclass
class ParallelConfig(TensorParallelConfig):
    zero: int | str = option(
        "auto",
        "the ZeRO stage: 0 and 1 run on Stretto's own engine, 2 and 3 and offload on DeepSpeed's; "
        "auto is 1 with replicas",
    )
    offload: bool = option(
        False, "keep and update the optimizer state on the CPU, with DeepSpeed; needs a stage above 0"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("parallel.zero", self.zero, "auto", 0, 1, 2, 3)


@dataclass
class CheckpointConfig:
    every: int = option(500, "steps between checkpoints; the last step is always saved; 0 for only that")
    keep: int = option(2, "how many of the newest checkpoints stay on disk")

    def __post_init__(self) -> None:
        _at_least(0, "checkpoint.", self, "every")
        _at_least(1, "checkpoint.", self, "keep")


@dataclass
class LogConfig:
    every: int = option(10, "steps between lines of progress, when not on a terminal")
    tensorboard: bool = option(True, "write curves to run_dir/tensorboard")
    wandb: str | None = option(None, "the Weights & Biases project to log to")
    sample_tokens: int = option(0, "length of the sample that is printed at the end; 0 for none")
    sample_prompt: str = option("The ", "how that sample starts")

    def __post_init__(self) -> None:
        _at_least(1, "log.", self, "every")
        _at_least(0, "log.", self, "sample_tokens")


@dataclass
class ClusterConfig:
    ranks: int | None = option(
        None, "the world size that a dry run plans for; null is this job's, or parallel.tp"
    )
    gpu_gib: float | None = option(
        None, "the memory of each GPU that it plans for; null is this machine's device"
    )

    def __post_init__(self) -> None:
        _at_least(1, "cluster.", self, "ranks", "gpu_gib")


@dataclass
class DeviceConfig:
    device: str = option("auto", "auto, cpu or cuda")

    def __post_init__(self) -> None:
        _one_of("device", self.device, "auto", "cpu", "cuda")


@dataclass
class TrainConfig(DeviceConfig):
    run_dir: str = option(
        "runs/default", "everything the run writes; the same command on the same folder resumes"
    )
    dry_run: bool = option(False, "only print the summary and say whether the job fits; needs no hardware")
    profile: bool = option(False, "write a trace of a few steps to run_dir/profile")
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: StepConfig = field(default_factory=StepConfig)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cluster != ClusterConfig() and not self.dry_run:
            raise StrettoError("The cluster keys only describe a dry run. Remove them, or add dry_run=true.")

    @property
    def tokenizer(self) -> str | None:
        return self.data.tokenizer or self.model.pretrained


@dataclass
class TrainedModelConfig:
    run_dir: str | None = option(None, "the run whose latest checkpoint is used")
    model: PretrainedModelConfig = field(default_factory=PretrainedModelConfig)


@dataclass
class ExportConfig(TrainedModelConfig):
    out: str = option("???", "the Hugging Face folder to write")
    adapter: bool = option(False, "write a LoRA run as an adapter that peft loads, and not merged")
    precision: str = option("fp32", "of the written weights: fp32 or bf16")

    def __post_init__(self) -> None:
        _one_of("precision", self.precision, "fp32", "bf16")


@dataclass
class EvaluateConfig(DeviceConfig, TrainedModelConfig):
    data: DataConfig = field(default_factory=DataConfig)
    train: PassConfig = field(default_factory=PassConfig)
    parallel: TensorParallelConfig = field(default_factory=TensorParallelConfig)


@dataclass
class GenerateConfig(DeviceConfig, TrainedModelConfig):
    prompt: Texts = option(
        "???", "a text, as prompt=\"'Hello, world'\", or a list, as prompt=\"['One','Two']\""
    )
    chat: bool | None = option(
        None, "send the prompt as a user's turn; null does so if there is a chat template"
    )
    max_new_tokens: int = option(128, "most tokens to add to each prompt")
    temperature: float = option(0.0, "0 always takes the likeliest token")
    top_p: float = option(1.0, "sample among the likeliest tokens that together have this probability")
    seed: int = option(0, "of the sampling")
    train: PrecisionConfig = field(default_factory=PrecisionConfig)
    parallel: TensorParallelConfig = field(default_factory=TensorParallelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "", self, "max_new_tokens")
        _at_least(0, "", self, "temperature", "seed")
        if not 0 < self.top_p <= 1:
            raise StrettoError(f"top_p={self.top_p} is not valid. Set it above 0 and at most to 1.")
        if not self.prompts or not all(isinstance(text, str) for text in self.prompts):
            raise StrettoError(f"prompt={self.prompt} is not text. Quote it twice: prompt=\"'Some text'\".")

    @property
    def prompts(self) -> list[str]:
        return self.prompt if isinstance(self.prompt, list) else [self.prompt]
