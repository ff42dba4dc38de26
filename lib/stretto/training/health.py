"""Tells from the losses whether a run has diverged, and which weights were the last good ones."""

import math
from dataclasses import dataclass

from stretto.errors import StrettoError

PATIENCE = 10  # steps in a row; a shorter spike usually passes by itself


class Diverged(StrettoError):
    """Raised on every rank at once."""


def require_finite(step: int, **values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise Diverged(f"At step {step}, {name} is not finite ({value}), so that step is not saved.")


@dataclass
class Health:
    """Checkpoints carry it. A step's loss is taken before its update, so it judges the step before."""

    healthy: int = 0  # the last step whose weights are known to be good
    loss: float | None = None  # of the latest step
    mean: float | None = None  # a moving average of the losses
    level: float | None = None  # the lowest that this average has been
    high: int = 0  # steps in a row with a loss far above that
    ruined: int = 0  # steps in a row on which it was also far above that of guessing

    def observe(self, step: int, loss: float, vocabulary: int) -> None:
        require_finite(step, loss=loss)
        self.high = self.high + 1 if self.is_high(loss) else 0
        self.ruined = self.ruined + 1 if self.high and loss > 1.5 * math.log(vocabulary) else 0
        if not self.high:
            self.healthy = step - 1
        self.loss, self.mean = loss, loss if self.mean is None else 0.9 * self.mean + 0.1 * loss
        self.level = self.mean if self.level is None else min(self.level, self.mean)

    def is_high(self, loss: float) -> bool:
        return self.level is not None and loss > self.level + max(self.level / 2, 1)

    def describe(self) -> str:
        return (
            f"Since step {self.healthy + 2} the loss has been far above its earlier {self.level:.3g}, "
            f"and is now {self.loss:.3g}."
        )
