"""One way of measuring for all contenders, which only say where their steps begin and end."""

import gc
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.layouts.memory import Memory
from benchmarks.layouts.pace import Pace
from benchmarks.layouts.results import Measurement
from benchmarks.links.link import Link
from stretto.comm.mesh import gather


class Counters(NamedTuple):
    seconds: float
    flops: float
    host: float
    cpu: float
    machine: float
    sent: float


def _machine_seconds() -> float:
    """That all processes have spent on the cores."""
    _, user, nice, system, *_ = Path("/proc/stat").read_text().split()
    return (int(user) + int(nice) + int(system)) / os.sysconf("SC_CLK_TCK")


class Meter:
    """Measures one job. Its first step is a warm-up with no limits, and `steps` timed ones end it.

    `limit(on)` sets the limits of the device and of the link. They also hold before the first step, for a
    job that times them to choose its layout.
    """

    def __init__(
        self,
        link: Link,
        pace: Pace,
        memory: Memory,
        limit: Callable[[bool], None],
        steps: int,
        hide_host: bool,
    ) -> None:
        self.link, self.pace, self.memory, self.limit = link, pace, memory, limit
        self.steps, self.hide_host = steps, hide_host
        self.marks: list[Counters] = []
        self.peak = self.state = 0
        gc.collect()
        self.others = memory.live()  # the problem's own weights, and whatever earlier jobs left
        pace.hides_host = False
        limit(True)

    def start(self) -> None:
        """Call it before the first step."""
        self.limit(False)

    def tick(self) -> None:
        """Call it after each update, while the gradients still exist."""
        peak = self.memory.take_peak()
        if self.marks:
            self.peak, self.state = max(self.peak, peak - self.others), self.memory.live() - self.others
        else:
            gc.collect()
            self.memory.take_peak()
            self.pace.hides_host = self.hide_host
            self.limit(True)
        self.pace.restart()
        clocks = time.process_time(), _machine_seconds()
        self.marks.append(
            Counters(time.perf_counter(), self.pace.flops, self.pace.host, *clocks, self.link.sent())
        )

    def measurement(self) -> Measurement:
        """Every rank calls it. The ranks meet in each update, so no barrier comes between timed steps."""
        marks = self.marks[-self.steps - 1 :]
        mean = Counters(
            *((last - first) / self.steps for first, last in zip(marks[0], marks[-1], strict=True))
        )
        seconds = [marks[step + 1].seconds - marks[step].seconds for step in range(self.steps)]
        seconds, means, memory = zip(
            *gather((seconds, mean, (self.peak, self.state)), dist.group.WORLD), strict=True
        )
        return Measurement(
            seconds=[statistics.mean(ranks) for ranks in zip(*seconds, strict=True)],
            flops=sum(rank.flops for rank in means),
            host=max(rank.host for rank in means),
            cpu=sum(rank.cpu for rank in means),
            sent=max(rank.sent for rank in means),
            memory=list(memory),
            machine=means[0].machine,
        )
