"""The learning rate schedule."""

from stretto.config import SCHEDULES, OptimConfig


def learning_rate(config: OptimConfig, step: int, steps: int) -> float:
    """The rate of step `step` of `steps`, counted from 1: it peaks at step `warmup` and ends at `steps`."""
    peak = max(config.warmup, 1)
    if step <= peak:
        return config.lr * step / peak
    remaining = SCHEDULES[config.schedule]((step - peak) / (steps - peak))
    return config.lr * (config.final_lr_fraction + (1 - config.final_lr_fraction) * remaining)
