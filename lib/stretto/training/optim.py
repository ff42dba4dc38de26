"""AdamW's settings and the learning rate schedule."""

import math
from dataclasses import dataclass, field

from stretto.errors import StrettoError

# The share of the fall from the peak to the final rate that remains, given the share of the steps done.
SCHEDULES = {
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "linear": lambda done: 1 - done,
    "constant": lambda done: 1.0,
}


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


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of step `step` of `steps`, counted from 1: it peaks at step `warmup` and ends at `steps`."""
    peak = max(config.warmup, 1)
    if step <= peak:
        return config.lr * step / peak
    remaining = SCHEDULES[config.schedule]((step - peak) / (steps - peak))
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * remaining)
