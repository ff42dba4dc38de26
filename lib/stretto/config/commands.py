"""The whole config of each command."""

from dataclasses import dataclass, field

from stretto.config.checks import one_of
from stretto.config.cluster import ClusterConfig
from stretto.config.execution import (
    DeviceConfig,
    ForwardConfig,
    KernelConfig,
    ModelParallelConfig,
    ParallelConfig,
)
from stretto.config.model import LoraConfig, ModelConfig, PretrainedModelConfig
from stretto.config.training import CheckpointConfig, LogConfig, OptimConfig, StepConfig
from stretto.data import DataConfig, Texts
from stretto.errors import StrettoError
from stretto.models.config import GPTConfig
from stretto.runtime.options import LARGEST_SEED, check_numbers, option

SETTINGS = "run.json"  # in a run's folder: the TrainConfig that it was last started with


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
        check_numbers(self.model, "model.", declared_by=GPTConfig)
        check_numbers(self)
        if self.cluster != ClusterConfig() and not self.dry_run:
            raise StrettoError("The cluster keys only describe a dry run. Remove them, or add dry_run=true.")

    @property
    def tokenizer(self) -> str | None:
        return self.data.tokenizer or self.model.pretrained


@dataclass
class PrepareConfig(TrainConfig):
    show: int = option(0, "print this many documents as they are trained, with the targets marked")


@dataclass
class TrainedModelConfig:
    run_dir: str | None = option(None, "the run whose checkpoint is used")
    step: int | str = option("latest", "which of its checkpoints: latest, best, or the number of a kept step")
    model: PretrainedModelConfig = field(default_factory=PretrainedModelConfig)


@dataclass
class ExportConfig(TrainedModelConfig):
    out: str = option("???", "the Hugging Face folder to write")
    adapter: bool = option(False, "write a LoRA run as an adapter that peft loads, and not merged")
    precision: str = option("fp32", "of the written weights: fp32 or bf16")

    def __post_init__(self) -> None:
        check_numbers(self)
        one_of("precision", self.precision, "fp32", "bf16")


@dataclass
class EvaluateConfig(DeviceConfig, TrainedModelConfig):
    data: DataConfig = field(default_factory=DataConfig)
    train: ForwardConfig = field(default_factory=ForwardConfig)
    parallel: ModelParallelConfig = field(default_factory=ModelParallelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self)


@dataclass
class GenerateConfig(DeviceConfig, TrainedModelConfig):
    prompt: Texts = option(
        "???", "a text, as prompt=\"'Hello, world'\", or a list, as prompt=\"['One','Two']\""
    )
    chat: bool | None = option(
        None, "send the prompt as a user's turn; null does so if there is a chat template"
    )
    max_new_tokens: int = option(128, "most tokens to add to each prompt", least=1, most=10**7)
    temperature: float = option(0.0, "0 always takes the likeliest token", most=1e6)
    top_p: float = option(
        1.0, "sample among the likeliest tokens that together have this probability", above=0, most=1
    )
    seed: int = option(0, "of the sampling", most=LARGEST_SEED)
    train: KernelConfig = field(default_factory=KernelConfig)
    parallel: ModelParallelConfig = field(default_factory=ModelParallelConfig)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.prompts or not all(isinstance(text, str) for text in self.prompts):
            raise StrettoError(f"prompt={self.prompt} is not text. Quote it twice: prompt=\"'Some text'\".")
        check_numbers(self)

    @property
    def prompts(self) -> list[str]:
        return self.prompt if isinstance(self.prompt, list) else [self.prompt]
