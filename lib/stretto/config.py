"""Every key of every command. The comment on a field is its entry in `--help`."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

from stretto.data import DataConfig, Texts
from stretto.errors import StrettoError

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
class Source:
    pretrained: str | None = None  # hub id or folder; brings architecture, weights and tokenizer


@dataclass
class Architecture:
    """GPTConfig's arguments. One that is null takes the pretrained model's value, or GPTConfig's default."""

    vocab_size: int | None = None  # null is the tokenizer's
    hidden_size: int | None = None  # width of the residual stream
    layers: int | None = None  # number of blocks
    heads: int | None = None  # attention heads; they need not divide by parallel.tp
    kv_heads: int | None = None  # key and value heads; null is one for each head
    head_size: int | None = None  # null is hidden_size / heads
    ffn_size: int | None = None  # width of the feed-forward network; null is 4 x hidden_size
    max_positions: int | None = None  # longest sequence, if positions are learned; null is 1024
    block: str | None = None  # sequential (null), parallel (GPT-NeoX) or parallel_one_norm (GPT-J)
    norm: str | None = None  # layer (null) or rms
    norm_eps: float | None = None  # null is 1e-5
    activation: str | None = None  # gelu_tanh (null), gelu, relu or silu
    gated: bool | None = None  # a gated feed-forward network: with silu, SwiGLU; null is false
    positions: str | None = None  # learned (null) or rope
    rope_base: float | None = None  # null is 10000
    rope_size: int | None = None  # how many of a head's dimensions turn; null is all
    rope_interleaved: bool | None = None  # turn neighbours together (GPT-J), and not halves; null is false
    # Llama 3's: a mapping of factor, low_freq_factor, high_freq_factor and original_positions
    rope_scaling: Any = None
    window: int | None = None  # how many tokens a token sees, itself included; null is all
    qk_norm: bool | None = None  # RMSNorm on queries and keys; null is false
    qkv_bias: bool | None = None  # a bias on queries, keys and values; null is true
    out_bias: bool | None = None  # a bias on the attention's output; null is true
    ffn_bias: bool | None = None  # biases in the feed-forward network; null is true
    head_bias: bool | None = None  # a bias on the logits; null is false
    tied: bool | None = None  # the head shares the embedding's weights; null is true
    dropout: float | None = None  # on each sublayer's output; null is 0, or the pretrained model's
    attention_dropout: float | None = None  # the same on the attention weights
    embedding_dropout: float | None = None  # the same on the embeddings
    init_std: float | None = None  # of the initial weights; null is 0.02

    def given(self) -> dict[str, Any]:
        values = {key.name: getattr(self, key.name) for key in fields(Architecture)}
        return {name: value for name, value in values.items() if value is not None}


@dataclass
class ModelConfig(Architecture, Source):
    _target_: str | None = None  # import path of your own model class
    args: dict[str, Any] = field(default_factory=dict)  # its further arguments, as +model.args.NAME=VALUE


@dataclass
class LoraConfig:
    rank: int = 0  # 0 trains all weights
    alpha: float | None = None  # the update is scaled by alpha / rank; null is twice the rank

    def __post_init__(self) -> None:
        _at_least(0, "lora.", self, "rank")
        if self.alpha is not None and not (self.rank and self.alpha > 0):
            raise StrettoError(f"lora.alpha={self.alpha} must be positive, and needs lora.rank of 1 or more.")


@dataclass
class Precision:
    precision: str = "auto"  # auto (bf16 on a GPU, fp32 on a CPU), fp32, bf16 or fp8

    def __post_init__(self) -> None:
        _one_of("train.precision", self.precision, "auto", "fp32", "bf16", "fp8")


@dataclass
class Passes(Precision):
    micro_batch: int = 8  # most rows per forward pass on one replica
    compile: bool | None = None  # compile the sublayers; null does so for training on a GPU
    graphs: bool = True  # replay passes from CUDA graphs, where that is safe

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "train.", self, "micro_batch")


@dataclass
class Steps(Passes):
    steps: int = 150  # optimizer steps; raise it to extend a run
    global_batch: int = 16  # rows per optimizer step, whatever the layout
    seed: int = 0  # the one seed: initial weights, data order and dropout
    validate_every: int = 500  # steps between validations; the last step always has one; 0 for only that
    recompute: str = "none"  # activations made again in backward, to save memory: none, cheap or full
    sparse_embedding: bool = False  # replicas send only the touched rows of an untied embedding's gradient

    def __post_init__(self) -> None:
        super().__post_init__()
        _at_least(1, "train.", self, "steps", "global_batch")
        _at_least(0, "train.", self, "seed", "validate_every")
        _one_of("train.recompute", self.recompute, "none", "cheap", "full")


@dataclass
class OptimConfig:
    lr: float = 3e-4  # the peak learning rate
    betas: list[float] = field(default_factory=lambda: [0.9, 0.95])  # decay of AdamW's two averages
    eps: float = 1e-8  # added to the denominator of AdamW's update
    weight_decay: float = 0.1  # on matrices, never on norms and biases
    clip: float = 1.0  # limit of the global gradient norm; 0 turns clipping off
    warmup: int = 10  # steps over which the rate rises to its peak
    schedule: str = "cosine"  # how the rate falls after that: cosine, linear or constant
    final_lr_fraction: float = 0.1  # the last step's rate over the peak, unless the schedule is constant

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
class TensorParallel:
    tp: int = 1  # tensor-parallel size; the remaining factor of the world size is data parallel
    slices: int | str = "auto"  # a number (1 turns overlap off), or auto: training times a few counts
    wire: str = "exact"  # what tensor parallelism sends: exact, or int8 for half the bytes of bf16
    timeout: int = 600  # seconds after which a stuck collective ends the job

    def __post_init__(self) -> None:
        _at_least(1, "parallel.", self, "tp", "timeout")
        _one_of("parallel.wire", self.wire, "exact", "int8")
        if self.slices != "auto" and not (isinstance(self.slices, int) and self.slices >= 1):
            raise StrettoError(f"parallel.slices={self.slices} is not valid. Set it to auto, or 1 or more.")


@dataclass
class Parallel(TensorParallel):
    zero: int | str = "auto"  # 0 (plain PyTorch) or DeepSpeed ZeRO stage 1, 2, 3; auto is 1 with replicas
    offload: bool = False  # keep and update the optimizer state on the CPU; needs a ZeRO stage

    def __post_init__(self) -> None:
        super().__post_init__()
        _one_of("parallel.zero", self.zero, "auto", 0, 1, 2, 3)


@dataclass
class CheckpointConfig:
    every: int = 500  # steps between checkpoints; the last step is always saved; 0 for only that
    keep: int = 2  # how many of the newest checkpoints stay on disk

    def __post_init__(self) -> None:
        _at_least(0, "checkpoint.", self, "every")
        _at_least(1, "checkpoint.", self, "keep")


@dataclass
class LogConfig:
    every: int = 10  # steps between lines of progress, when not on a terminal
    tensorboard: bool = True  # write curves to run_dir/tensorboard
    wandb: str | None = None  # the Weights & Biases project to log to
    sample_tokens: int = 0  # length of the sample that is printed at the end; 0 for none
    sample_prompt: str = "The "  # how that sample starts

    def __post_init__(self) -> None:
        _at_least(1, "log.", self, "every")
        _at_least(0, "log.", self, "sample_tokens")


@dataclass
class Cluster:
    ranks: int | None = None  # the world size that a dry run plans for; null is this job's, or parallel.tp
    gpu_gib: float | None = None  # the memory of each GPU that it plans for; null is this machine's device

    def __post_init__(self) -> None:
        _at_least(1, "cluster.", self, "ranks", "gpu_gib")


@dataclass
class Job:
    device: str = "auto"  # auto, cpu or cuda

    def __post_init__(self) -> None:
        _one_of("device", self.device, "auto", "cpu", "cuda")


@dataclass
class TrainConfig(Job):
    run_dir: str = "runs/default"  # everything the run writes; the same command on the same folder resumes
    dry_run: bool = False  # only print the summary and say whether the job fits; needs no hardware
    profile: bool = False  # write a trace of a few steps to run_dir/profile
    model: ModelConfig = field(default_factory=ModelConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    data: DataConfig = field(default_factory=DataConfig)
    train: Steps = field(default_factory=Steps)
    optim: OptimConfig = field(default_factory=OptimConfig)
    parallel: Parallel = field(default_factory=Parallel)
    checkpoint: CheckpointConfig = field(default_factory=CheckpointConfig)
    log: LogConfig = field(default_factory=LogConfig)
    cluster: Cluster = field(default_factory=Cluster)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.cluster != Cluster() and not self.dry_run:
            raise StrettoError("The cluster keys only describe a dry run. Remove them, or add dry_run=true.")

    @property
    def tokenizer(self) -> str | None:
        return self.data.tokenizer or self.model.pretrained


@dataclass
class Weights:
    run_dir: str | None = None  # the run whose latest checkpoint is used
    model: Source = field(default_factory=Source)


@dataclass
class ExportConfig(Weights):
    out: str = "???"  # the Hugging Face folder to write
    adapter: bool = False  # write a LoRA run as an adapter that peft loads, and not merged
    precision: str = "fp32"  # of the written weights: fp32 or bf16

    def __post_init__(self) -> None:
        _one_of("precision", self.precision, "fp32", "bf16")


@dataclass
class EvaluateConfig(Job, Weights):
    data: DataConfig = field(default_factory=DataConfig)
    train: Passes = field(default_factory=Passes)
    parallel: TensorParallel = field(default_factory=TensorParallel)


@dataclass
class GenerateConfig(Job, Weights):
    prompt: Texts = "???"  # a text, as prompt="'Hello, world'", or a list, as prompt="['One','Two']"
    chat: bool | None = None  # send the prompt as a user's turn; null does so if there is a chat template
    max_new_tokens: int = 128  # most tokens to add to each prompt
    temperature: float = 0.0  # 0 always takes the likeliest token
    top_p: float = 1.0  # sample among the likeliest tokens that together have this probability
    seed: int = 0  # of the sampling
    train: Precision = field(default_factory=Precision)
    parallel: TensorParallel = field(default_factory=TensorParallel)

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
