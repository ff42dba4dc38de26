"""One way of timing for all contenders that run their steps in this process."""

import time
from dataclasses import dataclass

import torch

from benchmarks.one_device.cases import Case
from stretto.runtime.meter import peak_memory


@dataclass(frozen=True)
class Result:
    tokens_per_s: float
    memory_gib: float
    first_step_at: float  # as time.time()


class Clock:
    """Waits for the device after the first step and at both ends of the timed ones, never between them."""

    def __init__(self, case: Case) -> None:
        self.case, self.step, self.tokens = case, 0, 0
        self.times: dict[int, float] = {}

    def tick(self, tokens: int) -> None:
        """Call after each step."""
        self.step += 1
        if self.step > self.case.warmup:
            self.tokens += tokens
        if self.step in (1, self.case.warmup, self.case.warmup + self.case.steps):
            if self.case.gpu:
                torch.cuda.synchronize()
            self.times[self.step] = time.time()

    def result(self) -> Result:
        seconds = self.times[self.step] - self.times[self.case.warmup]
        return Result(
            self.tokens / seconds, peak_memory(torch.device(self.case.device)) / 2**30, self.times[1]
        )
