"""One way of measuring for all contenders, which only say where their steps begin and end."""

import contextlib
import gc
import os
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.layouts.cases import Memory
from benchmarks.layouts.pace import Pace
from benchmarks.layouts.results import Measurement
from benchmarks.links.link import Link
from benchmarks.live_bytes import LiveBytes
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
    """Measures one job. Its first step is a warm-up with no limits. Its timed steps are followed by one more
    with no limits, which measures memory, because counting tensors slows the host.

    `limit(on)` sets the limits of the device and of the link. They also hold before the first step, for a
    job that times them to choose its layout.
    """

    def __init__(
        self, link: Link, pace: Pace, limit: Callable[[bool], None], steps: int, hide_host: bool, memory: bool
    ) -> None:
        self.link, self.pace, self.limit = link, pace, limit
        self.steps, self.hide_host, self.measures_memory = steps, hide_host, memory
        self.marks: list[Counters] = []
        self.live, self.watching = LiveBytes(), contextlib.ExitStack()
        others = LiveBytes()
        others.count_existing()
        self.others = others.now  # the problem's own weights, and whatever earlier jobs left
        pace.hides_host = False
        limit(True)

    def count_steps(self, untimed: int) -> int:
        """How many the job must run in all, if it starts with so many untimed ones. Call it first."""
        self.last_timed = untimed + self.steps
        return self.last_timed + self.measures_memory

    def start(self, state: float, real_state: float) -> None:
        """Call it before the first step, with those fields of `Memory`."""
        self.states = state, real_state
        self.limit(False)

    def tick(self) -> None:
        """Call it after each update, while the gradients still exist."""
        if len(self.marks) == self.last_timed:
            self.watching.close()
            return
        if not self.marks:
            gc.collect()
            self.pace.hides_host = self.hide_host
            self.limit(True)
        self.pace.restart()
        clocks = time.process_time(), _machine_seconds()
        self.marks.append(
            Counters(time.perf_counter(), self.pace.flops, self.pace.host, *clocks, self.link.sent())
        )
        if len(self.marks) == self.last_timed and self.measures_memory:
            self.limit(False)  # it waits for all ranks, so none is still being timed
            self.live.count_existing()
            self.watching.enter_context(self.live.watching())

    def measurement(self) -> Measurement:
        """Every rank calls it. The ranks meet in each update, so no barrier comes between timed steps."""
        marks = self.marks[-self.steps - 1 :]
        mean = Counters(
            *((last - first) / self.steps for first, last in zip(marks[0], marks[-1], strict=True))
        )
        seconds = [marks[step + 1].seconds - marks[step].seconds for step in range(self.steps)]
        memory = Memory(self.live.peak - self.others, *self.states)
        seconds, means, memories = zip(*gather((seconds, mean, memory), dist.group.WORLD), strict=True)
        return Measurement(
            seconds=[statistics.mean(ranks) for ranks in zip(*seconds, strict=True)],
            flops=sum(rank.flops for rank in means),
            host=max(rank.host for rank in means),
            cpu=sum(rank.cpu for rank in means),
            sent=max(rank.sent for rank in means),
            memory=list(memories) if self.measures_memory else [],
            machine=means[0].machine,
        )
