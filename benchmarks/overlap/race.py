"""Timing: the contenders take turns, round after round, so that a machine's drift touches all alike."""

import gc
import statistics
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass

import torch
import torch.distributed as dist

from benchmarks.links.link import Link
from benchmarks.overlap import contenders, plain
from benchmarks.overlap.contenders import CannotRun, Contender
from benchmarks.overlap.results import Result, Timing
from benchmarks.overlap.workload import Problem, Workload

# fp32 is the strict check. torch's CPU LayerNorm, which the peers use, sums bf16 gradients in bf16.
TOLERANCES = {"fp32": 1e-4, "bf16": 0.25}
INT8_TOLERANCE = 0.1


@dataclass(frozen=True)
class Speed:
    """A link's speed: in bytes a second, or as wire time over compute time. With neither, as it comes."""

    rate: float | None = None
    ratio: float | None = None


class Race:
    """One workload, with every contender built, warmed up and checked."""

    def __init__(self, link: Link, workload: Workload, names: list[str], check: bool) -> None:
        self.link, self.workload, self.group = link, workload, link.group(workload.tp)
        self.runners: dict[str, Contender] = {}
        self.absent: dict[str, str] = {}
        link.set_rate(None)
        torch.compiler.reset()
        problem = Problem(workload, link.device)
        for name in names:
            try:
                self.runners[name] = contenders.build(name, problem, self.group)
            except CannotRun as reason:
                self.absent[name] = str(reason)
        baseline = "stretto:1:graph" if link.device.type == "cuda" else "stretto:1"
        alone = contenders.build(baseline, problem, link.free_group(workload.tp))
        self.errors = self._check(problem) if check and link.delivers else {}
        # A graph wants several steps before its capture; otherwise the check has been the warm-up.
        for _ in range(3 if link.device.type == "cuda" else 1):
            for runner in [alone, *(r for name, r in self.runners.items() if name not in self.errors)]:
                runner.step()
        self.alone, self.compute = alone, alone.prepare()

    def _check(self, problem: Problem) -> dict[str, float]:
        expected, errors = plain.reference(problem), {}
        for name, runner in self.runners.items():
            error = runner.error(*expected).nan_to_num(torch.inf)
            dist.all_reduce(error, dist.ReduceOp.MAX, self.group)
            errors[name] = error.item()
            if errors[name] > (
                INT8_TOLERANCE if "int8" in runner.options else TOLERANCES[self.workload.dtype]
            ):
                raise SystemExit(
                    f"{name} differs from the dense model by {errors[name]:.2g} on {self.workload}."
                )
        return errors

    def run(self, speeds: list[Speed], repeats: int) -> Iterator[Result]:
        """Yield a result for each speed."""
        compute = [self.link.seconds(self.compute) for _ in range(3)]
        for speed in speeds:
            rate = speed.rate
            if speed.ratio:
                rate = self.workload.ring_bytes / (speed.ratio * statistics.median(compute))
            result = self._rounds(rate, repeats)
            compute += result.compute.seconds
            yield result

    def _rounds(self, rate: float | None, repeats: int) -> Result:
        link = self.link
        link.set_rate(rate)
        # A fifth of a second's worth, within what a shaper's burst and a device's memory allow.
        size = int(rate / 5) if rate else self.workload.ring_bytes
        measured = link.measure_rate(self.group, min(max(size, 2**22), 2**30))
        steps, captured = {}, {}
        for name, runner in self.runners.items():
            steps[name], captured[name] = self._counted(runner.prepare)
        compute, timings = Timing([]), {name: Timing([], error=self.errors.get(name)) for name in steps}
        for _ in range(repeats):
            gc.collect()
            link.set_rate(None)
            compute.seconds.append(link.seconds(self.compute))
            link.set_rate(rate)
            for name, step in steps.items():
                seconds, sent = self._counted(lambda step=step: link.seconds(step))
                timings[name].seconds.append(seconds)
                # A modelled link sees a graph's collectives when they are captured, not when they replay.
                timings[name].sent = captured[name] if "graph" in self.runners[name].options else sent
        workload = self.workload
        return Result(
            str(workload), asdict(workload), measured, workload.ring_bytes, compute, timings, self.absent
        )

    def _counted(self, action: Callable) -> tuple:
        before, outcome, after = self.link.sent(), action(), self.link.sent()
        return outcome, None if before is None else after - before
