"""How long a run is, in steps and in rows, and the defaults that follow from that."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

from stretto.config import TrainConfig
from stretto.config.training import BUILTIN_STEPS


@dataclass(frozen=True)
class Length:
    """A position counts the rows that were trained on, through all epochs."""

    done: int  # steps before this job
    position: int  # after those steps
    steps: int  # in the whole run
    epochs: float | None  # if they are what gives the run its length
    end: int  # the position after the last step, which may be short
    batch: int
    rows: int  # of one epoch

    @classmethod
    def of(
        cls, config: TrainConfig, rows: int, done: int = 0, stored: dict[str, Any] | None = None
    ) -> "Length":
        """`stored` is the info of the checkpoint of step `done`, or for step 0 of any, if the run has one."""
        batch, position = config.train.global_batch, 0
        if stored and done:  # in format 1 the batch could not change
            position = stored.get("position", done * stored["config"]["train"]["global_batch"])
        steps, epochs = asked_length(config, stored)
        if steps is not None:
            end = position + (steps - done) * batch
        else:
            end = math.ceil(Fraction(str(epochs)) * rows)  # as floats, 0.07 * 100 is more than 7
            steps = done + math.ceil(Fraction(max(end - position, 0), batch))
        return cls(done, position, steps, epochs, max(end, position), batch, rows)

    def position_after(self, step: int) -> int:
        return min(self.position + (step - self.done) * self.batch, self.end)

    @property
    def epochs_in_all(self) -> float:
        return self.end / self.rows


def asked_length(config: TrainConfig, stored: dict[str, Any] | None) -> tuple[int | None, float | None]:
    """The steps or else the epochs: those of the keys, of the stored run, or the default."""
    if config.train.steps or config.train.epochs:
        return config.train.steps, config.train.epochs
    if stored:
        epochs = stored.get("epochs")
        return (None, epochs) if epochs else (stored["config"]["train"]["steps"], None)
    return (BUILTIN_STEPS, None) if config.data.train is None else (None, 1.0)


def default_warmup(steps: int) -> int:
    return min(max(steps // 5, 1), 20)


def with_length(
    config: TrainConfig, steps: int, valid_rows: int = 0, stored: dict[str, Any] | None = None
) -> TrainConfig:
    """The config with numbers for the steps, the warm-up and the steps between validations."""
    warmup, every = config.optim.warmup, config.train.validate_every
    if warmup is None:
        warmup = stored["config"]["optim"]["warmup"] if stored else default_warmup(steps)
    if every is None:
        # Each validation may bring a save, and none should cost more than the steps that lead to it.
        every = min(math.ceil(max(10, steps / 10, valid_rows / config.train.global_batch)), 500)
        if stored:
            before = stored["config"]["train"]
            grown = steps > before["steps"] and 0 < before["validate_every"] < every
            every = every if grown else before["validate_every"]
    train = replace(config.train, steps=steps, epochs=None, validate_every=every)
    return replace(config, train=train, optim=replace(config.optim, warmup=warmup))
