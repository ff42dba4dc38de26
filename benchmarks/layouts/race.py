"""What each rank does: the contenders of each case, one after another."""

import argparse
import contextlib
import functools
import os
import sys
import time

import torch.distributed as dist

from benchmarks.layouts import contenders
from benchmarks.layouts.cases import Case, parse_case
from benchmarks.layouts.charges import charging
from benchmarks.layouts.meter import Meter
from benchmarks.layouts.pace import Pace
from benchmarks.layouts.problem import Problem
from benchmarks.layouts.results import Course, Measurement, Result, read_results
from benchmarks.links.shaped import ShapedLink
from benchmarks.links.switch import SwitchedLink
from benchmarks.overlap.contenders import CannotRun
from stretto.comm.mesh import gather


class Race:
    """Making one joins the ranks."""

    def __init__(self, options: argparse.Namespace, scaled: bool) -> None:
        self.options, self.pace = options, Pace()
        self.link = SwitchedLink() if scaled else ShapedLink()
        self.cores = len(set().union(*gather(os.sched_getaffinity(0), dist.group.WORLD)))

    def run(self, name: str) -> None:
        case, options = parse_case(name), self.options
        problem = Problem(case)
        rate = self._rate_by_ratio(problem) if case.wire_ratio else case.rate(case.link)
        for contender in contenders.chosen(name, options.contenders):
            if options.missing and self._has_result(case, contender):
                continue
            start = time.perf_counter()
            course, measurement = self._job(contender, problem, rate)
            wall = time.perf_counter() - start
            result = Result(
                name, case, contender, rate, self.cores, not options.count_host, wall, course, measurement
            )
            if not result.is_ours:
                result.case = case.on_any_card
            if dist.get_rank() == 0:
                result.append_to(options.results)
                outcome = f"{measurement.median:.2f} s a step" if measurement else course.note
                print(f"{name}, {contender}: {outcome} (took {wall:.0f} s)", file=sys.stderr, flush=True)

    def _has_result(self, case: Case, contender: str) -> bool:
        wanted = case if contender.startswith("stretto") else case.on_any_card
        stored = read_results(self.options.results) if dist.get_rank() == 0 else []
        return any(
            gather(any((r.case, r.contender) == (wanted, contender) for r in stored), dist.group.WORLD)
        )

    def _job(self, contender: str, problem: Problem, rate: float | None) -> tuple[Course, Measurement | None]:
        limit, options = functools.partial(self._limit, problem.case, rate), self.options
        train = contenders.load(contender)
        meter = Meter(
            self.link, self.pace, limit, options.steps, not options.count_host, not options.no_memory
        )
        try:
            with charging(self.pace.hold) if problem.case.is_scaled else contextlib.nullcontext():
                course = train(problem, meter)
        except CannotRun as reason:
            return Course(note=str(reason)), None
        return course, meter.measurement()

    def _limit(self, case: Case, rate: float | None, on: bool) -> None:
        self.pace.rate = case.gflops * 1e9 if on else None
        if case.is_scaled and on:
            self.link.set_rate(rate, case.rate(case.network))
        else:
            self.link.set_rate(rate if on else None)

    def _rate_by_ratio(self, problem: Problem) -> float:
        """A file that has the case keeps its rate, so that results of several runs can be compared."""
        case = problem.case
        stored = [result.rate for result in read_results(self.options.results) if result.case == case]
        if stored := gather(stored, dist.group.WORLD)[0]:
            return stored[0]
        course, unshaped = self._job("tp", problem, None)
        if unshaped is None:
            sys.exit(f"wire_ratio needs TP's compute time, but TP cannot run: {course.note}")
        return case.tp_bytes / (case.wire_ratio * unshaped.median)
