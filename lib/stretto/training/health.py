"""Tells from the losses whether a run has diverged, and which weights were the last good ones."""

import math
from dataclasses import dataclass

from stretto.errors import StrettoError

PATIENCE = 10  # steps in a row; a shorter spike usually passes by itself

WINDOW = 10  # the steps that the moving average spans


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
    loss: float = 0.0  # of the latest step
    mean: float = 0.0  # a moving average of the losses
    level: float = 0.0  # the lowest that this average has been, once it spans its window
    count: int = 0  # of the losses in the average, up to the window
    high: int = 0  # steps in a row with a loss far above that
    ruined: int = 0  # steps in a row on which it was also far above that of guessing

    def observe(self, step: int, loss: float, vocabulary: int) -> None:
        require_finite(step, loss=loss)
        self.loss = loss
        self.high = self.high + 1 if loss > self.ceiling else 0
        self.ruined = self.ruined + 1 if self.high and loss > 1.5 * math.log(vocabulary) else 0
        if not self.high:
            self.healthy = step - 1
        if not self.ruined:
            self._average(min(loss, self.ceiling))

    @property
    def ceiling(self) -> float:
        """A loss above this is high."""
        return self.level + max(self.level / 2, 1) if self.count else math.inf

    def _average(self, loss: float) -> None:
        # The first few losses may be low by chance, so they set no record.
        record = self.level if self.count == WINDOW else math.inf
        self.count = min(self.count + 1, WINDOW)
        self.mean += (loss - self.mean) / self.count
        self.level = min(record, self.mean)

    def describe(self) -> str:
        return (
            f"Since step {self.healthy + 2} the loss has been far above its earlier {self.level:.3g}, "
            f"and is now {self.loss:.3g}."
        )
