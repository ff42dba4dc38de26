"""The learning rate schedule, and the second warm-up of a run whose rate would jump on resume."""

from dataclasses import dataclass, replace
from typing import Any

from stretto.config import SCHEDULES, OptimConfig
from stretto.planning.length import default_warmup


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of step `step` of `steps`, counted from 1: it peaks at step `warmup` and ends at `steps`."""
    assert config.lr is not None
    start = decay_start(config, steps)
    if step <= start:
        peak = _peak(config, steps)
        return config.lr * min(step, peak) / peak
    remaining = SCHEDULES[config.schedule]((step - start) / (steps - start))
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * remaining)


def decay_start(config: OptimConfig, steps: int) -> int:
    """The last step at the peak rate."""
    plateau_end = steps - round(config.decay_fraction * steps) if config.schedule == "wsd" else 0
    return max(_peak(config, steps), plateau_end)


def _peak(config: OptimConfig, steps: int) -> int:
    return default_warmup(steps) if config.warmup is None else max(config.warmup, 1)


@dataclass(frozen=True)
class Rewarm:
    """A climb from `rate`, which step `after` had, to the schedule. Checkpoints carry it."""

    after: int = 0
    rate: float = 0.0
    steps: int = 0

    def limit(self, scheduled: float, step: int) -> float:
        if step >= self.after + self.steps:
            return scheduled
        return min(scheduled, self.rate + (scheduled - self.rate) * (step - self.after) / self.steps)

    @classmethod
    def on_resume(cls, optim: OptimConfig, steps: int, done: int, stored: dict[str, Any]) -> "Rewarm":
        """A new climb if the next step's rate is above what the stored run would have had; else its own.

        `optim` is as the user gave it: without a `warmup`, the climb suits the steps that are left.
        """
        before, total = OptimConfig(**stored["config"]["optim"]), stored["config"]["train"]["steps"]
        old = cls(**stored.get("rewarm", {}))
        if done >= steps:
            return old
        last = old.limit(learning_rate(before, done, total), done)
        due = old.limit(learning_rate(before, done + 1, max(total, done + 1)), done + 1)
        warmup = before.warmup if optim.warmup is None else optim.warmup
        now = replace(optim, warmup=warmup)
        if old.limit(learning_rate(now, done + 1, steps), done + 1) <= max(last, due) * (1 + 1e-9):
            return old
        return cls(done, last, default_warmup(steps - done) if optim.warmup is None else optim.warmup)
