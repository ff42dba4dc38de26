"""What a run measured, and its JSON file."""

import json
import statistics
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

VARIANTS = {"custom", "autograd", "eager"}  # of Stretto, which are not how its trainer runs on a GPU


@dataclass
class Timing:
    seconds: list[float]
    sent: int | None = None  # bytes from one rank in one step
    error: float | None = None  # relative distance from the dense model, where it was checked

    def __str__(self) -> str:
        """In milliseconds."""
        return f"{self.median * 1e3:.0f} ± {self.spread:.0%}"

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)

    @property
    def spread(self) -> float:
        """The median distance from the median, as a share of it."""
        return statistics.median(abs(s - self.median) for s in self.seconds) / self.median


@dataclass
class Result:
    """One workload at one link speed."""

    label: str
    workload: dict[str, Any]
    rate: float  # measured, in bytes a second
    ring_bytes: int
    compute: Timing
    timings: dict[str, Timing]
    absent: dict[str, str]  # why these contenders did not run

    @property
    def wire(self) -> float:
        return self.ring_bytes / self.rate

    @property
    def limit(self) -> float:
        """No step that sends the ring's bytes can be faster."""
        return max(self.compute.median, self.wire)

    def fastest(self, *libraries: str) -> str | None:
        return self._fastest([name for name in self.timings if name.split(":")[0] in libraries])

    def ours(self, int8: bool) -> str | None:
        """The contender that stands for Stretto: its best number of slices."""
        options = {name: name.split(":") for name in self.timings}
        names = [
            n
            for n, o in options.items()
            if o[0] == "stretto" and not VARIANTS & set(o) and ("int8" in o) == int8
        ]
        return self._fastest(names)

    def _fastest(self, names: list[str]) -> str | None:
        return min(names, key=lambda name: self.timings[name].median, default=None)


@dataclass
class Run:
    link: str
    versions: dict[str, str]
    results: list[Result]

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(asdict(self), indent=1) + "\n")

    @classmethod
    def load(cls, path: Path) -> Self:
        run = json.loads(path.read_text())
        for result in run["results"]:
            result["compute"] = Timing(**result["compute"])
            result["timings"] = {name: Timing(**timing) for name, timing in result["timings"].items()}
        return cls(run["link"], run["versions"], [Result(**result) for result in run["results"]])
