"""Says so, once, when real steps are far from the planner's prediction."""

import statistics
from collections import deque

from stretto.planning.formatting import duration

WARM_UP = 3  # steps of a job that compile, capture graphs and allocate
IN_A_ROW = 5  # steps that must all be far off, on the same side
FAR = 1.25


class Forecast:
    def __init__(self, predicted: float) -> None:
        self.predicted, self.seen, self.has_spoken = predicted, 0, False
        self.recent: deque[float] = deque(maxlen=IN_A_ROW)

    def notice(self, seconds: float) -> str | None:
        """Call it with each step's time."""
        self.seen += 1
        self.recent.append(seconds)
        if self.has_spoken or self.seen < WARM_UP + IN_A_ROW:
            return None
        if min(self.recent) > FAR * self.predicted:
            cause = "Something else may be using a device or a link; profile=true shows where the time goes."
        elif max(self.recent) < self.predicted / FAR:
            cause = "Something else may have used a device or a link while they were timed."
        else:
            return None
        self.has_spoken, real = True, statistics.median(self.recent)
        return (
            f"A step takes {duration(real)}, {real / self.predicted:.2g} times the predicted "
            f"{duration(self.predicted)}, so another layout may be faster. {cause}"
        )
