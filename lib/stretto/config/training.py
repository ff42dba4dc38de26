"""The keys of a run: its length, its optimizer, its checkpoints and its log."""

import math
from dataclasses import dataclass

from stretto.config.checks import at_least, one_of
from stretto.config.execution import PassConfig
from stretto.errors import StrettoError
from stretto.runtime.options import option

# The share of the fall from the peak to the final rate that remains, given the share of the steps done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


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
        at_least(1, "train.", self, "steps", "global_batch")
        at_least(0, "train.", self, "seed", "validate_every")
        one_of("train.recompute", self.recompute, "none", "cheap", "full")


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
class CheckpointConfig:
    every: int = option(500, "steps between checkpoints; the last step is always saved; 0 for only that")
    keep: int = option(2, "how many of the newest checkpoints stay on disk")

    def __post_init__(self) -> None:
        at_least(0, "checkpoint.", self, "every")
        at_least(1, "checkpoint.", self, "keep")


@dataclass
class LogConfig:
    every: int = option(10, "steps between lines of progress, when not on a terminal")
    tensorboard: bool = option(True, "write curves to run_dir/tensorboard")
    wandb: str | None = option(None, "the Weights & Biases project to log to")
    sample_tokens: int = option(0, "length of the sample that is printed at the end; 0 for none")
    sample_prompt: str = option("The ", "how that sample starts")

    def __post_init__(self) -> None:
        at_least(1, "log.", self, "every")
        at_least(0, "log.", self, "sample_tokens")
