"""Results, as lines of JSON in a file that several runs may add to."""

import json
import math
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.layouts.cases import Case, Memory

# The first step differs only in the order of sums. Adam magnifies that in the next.
FIRST_TOLERANCE, LATER_TOLERANCE = 2e-5, 2e-3


@dataclass
class Measurement:
    """All but `seconds` are for one step."""

    seconds: list[float]  # of each timed step
    flops: float  # charged, over all ranks
    host: float  # seconds between kernels, on a core or waiting for one, of the busiest rank
    cpu: float  # seconds on a core, over all ranks and their threads
    sent: float  # bytes, by the rank that sends most
    memory: list[Memory]  # of each rank; empty if it was not measured
    machine: float  # as `cpu`, but of all processes

    @property
    def median(self) -> float:
        return statistics.median(self.seconds)


@dataclass
class Course:
    """What a contender computed, step by step, and the choices that it made."""

    losses: list[float] = field(default_factory=list)
    norms: list[float] = field(default_factory=list)  # of the gradient, before clipping
    note: str = ""
    # Only Stretto's.
    predicted: float | None = None  # seconds a step
    planning: float | None = None  # seconds in which it read the data, timed the hardware and chose
    rates: dict[str, Any] | None = None  # that it measured

    def agrees_with(self, other: "Course") -> bool:
        return all(
            math.isclose(a, b, rel_tol=LATER_TOLERANCE if step else FIRST_TOLERANCE)
            for mine, theirs in ((self.losses, other.losses), (self.norms, other.norms))
            for step, (a, b) in enumerate(zip(mine, theirs, strict=False))
        )


@dataclass
class Result:
    name: str  # of the case
    case: Case
    contender: str
    rate: float | None  # of each rank's link, in bytes a second
    cores: int
    hides_host: bool
    wall: float  # seconds that the whole job took
    course: Course
    measurement: Measurement | None  # None if the contender cannot run the case; its note says why

    @property
    def is_ours(self) -> bool:
        return self.contender.split(":")[0] == "stretto"

    @property
    def label(self) -> str:
        return f"{self.contender}, planned for {self.case.gib:g} GiB" if self.case.gib else self.contender

    def append_to(self, path: Path) -> None:
        with path.open("a") as file:
            file.write(json.dumps(asdict(self)) + "\n")


def read_results(path: Path) -> list[Result]:
    """Of several for one case and contender, the last."""
    results = {}
    for line in map(json.loads, path.read_text().splitlines() if path.exists() else []):
        line["case"], line["course"] = Case(**line["case"]), Course(**line["course"])
        if measured := line["measurement"]:
            measured["memory"] = [Memory(*rank) for rank in measured["memory"]]
            line["measurement"] = Measurement(**measured)
        results[line["case"], line["hides_host"], line["contender"]] = Result(**line)
    return list(results.values())


def faults(results: list[Result]) -> list[str]:
    """Why some of these results must not be published."""
    found, first = [], {}
    for result in (result for result in results if result.measurement):
        case, label = result.case.on_any_card, f"{result.label} on {result.name}"
        # Peers come first, so that Stretto is judged by one.
        rivals = (
            r
            for r in sorted(results, key=lambda r: r.is_ours)
            if r.measurement and r.case.on_any_card == case
        )
        other = first.setdefault(case, next(rivals))
        if not result.course.agrees_with(other.course):
            found.append(
                f"{label} has the losses {result.course.losses} and gradient norms {result.course.norms}, "
                f"but {other.contender} has {other.course.losses} and {other.course.norms}."
            )
        if case.is_scaled and result.measurement.flops < case.flops * (1 - 1e-9):
            found.append(
                f"{label} was charged {result.measurement.flops / case.flops:.2%} of the least possible. "
                "It uses a kernel that charges.py does not list."
            )
    return found
