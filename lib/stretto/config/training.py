"""The keys of a run: its length, its optimizer, its checkpoints and its log."""

import math
from dataclasses import dataclass

from stretto.config.checks import one_of
from stretto.config.execution import PassConfig
from stretto.errors import StrettoError
from stretto.runtime.options import LARGEST_SEED, check_numbers, option

# The share of the fall from the peak to the final rate that remains, given the share of the decay done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
    "wsd": lambda done: 1 - done,
}
BUILTIN_STEPS = 150  # the default length of a run on the built-in text


@dataclass
class StepConfig(PassConfig):
    steps: int | None = option(
        None,
        "optimizer steps; raise it to extend a run; "
        f"null: train.epochs, or {BUILTIN_STEPS} of the built-in text",
        least=1,
    )
    epochs: float | None = option(
        None,
        "passes over the data, such as 3 or 0.5, in place of train.steps; null: one, of your own data",
        above=0,
        most=10**6,
    )
    global_batch: int = option(
        16, "rows per optimizer step, whatever the layout; it may change on resume", least=1, most=10**7
    )
    seed: int = option(0, "the one seed: initial weights, data order and dropout", most=LARGEST_SEED)
    validate_every: int | None = option(
        None,
        "steps between validations; the last step always has one; 0 for only that; "
        "null: a tenth of the run, from 10 to 500",
    )
    recompute: str = option(
        "auto",
        "activations made again in backward, to save memory: none, cheap, full, or slice for long rows; "
        "auto is the fastest that fits",
    )
    prove: bool | None = option(
        None, "before step 1, compare the fast paths with plain references; null does so on a GPU"
    )
    sparse_embedding: bool = option(
        False, "replicas send only the touched rows of an untied embedding's gradient"
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        check_numbers(self, "train.")
        if self.steps is not None and self.epochs is not None:
            raise StrettoError(
                f"train.steps={self.steps} and train.epochs={self.epochs:g} each give the run's length. "
                "Keep one, and set the other to null."
            )
        one_of("train.recompute", self.recompute, "auto", "none", "cheap", "full", "slice")


@dataclass
class OptimConfig:
    lr: float | None = option(3e-4, "the peak learning rate; null: 5e-5, or 5e-4 with LoRA")
    betas: list[float] = option([0.9, 0.95], "decay of AdamW's two averages", below=1)
    eps: float = option(1e-8, "added to the denominator of AdamW's update", above=0)
    weight_decay: float = option(0.1, "on matrices, never on norms and biases")
    clip: float = option(1.0, "limit of the global gradient norm; 0 turns clipping off")
    warmup: int | None = option(
        None, "steps over which the rate rises to its peak; null: a fifth of the run, at most 20"
    )
    schedule: str = option(
        "cosine", "how the rate falls after that: cosine, linear, constant, or wsd (constant, then linear)"
    )
    decay_fraction: float = option(0.2, "the share of the steps, at the end, over which wsd falls", most=1)
    final_lr_fraction: float = option(
        0.1, "the last step's rate over the peak, unless the schedule is constant", most=1
    )

    def __post_init__(self) -> None:
        check_numbers(self, "optim.")
        one_of("optim.schedule", self.schedule, *SCHEDULES)
        if len(self.betas) != 2:
            raise StrettoError(
                f"optim.betas={self.betas} is not valid. Set it to two numbers, such as [0.9,0.95]."
            )


@dataclass
class CheckpointConfig:
    every: int = option(500, "steps between checkpoints; the last step is always saved; 0 for only that")
    keep: int = option(2, "how many of the newest checkpoints stay on disk, besides the best", least=1)
    resume_from: int | str | None = option(
        None, "go back to this kept step, or to best; later checkpoints move to run_dir/abandoned"
    )

    def __post_init__(self) -> None:
        check_numbers(self, "checkpoint.")
        if self.resume_from not in (None, "best") and not str(self.resume_from).isdecimal():
            raise StrettoError(
                f"checkpoint.resume_from={self.resume_from} is not valid. Set it to a kept step or to best."
            )


@dataclass
class LogConfig:
    every: int = option(10, "steps between lines of progress, when not on a terminal", least=1)
    tensorboard: bool = option(True, "write curves to run_dir/tensorboard")
    wandb: str | None = option(None, "the Weights & Biases project to log to")
    sample_tokens: int = option(0, "length of the sample that is printed at the end; 0 for none")
    sample_prompt: str = option("The ", "how that sample starts")

    def __post_init__(self) -> None:
        check_numbers(self, "log.")
