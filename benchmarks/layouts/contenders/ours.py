"""Stretto, through `stretto.train` with the contender's options as overrides."""

import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from benchmarks.layouts.meter import Meter
from benchmarks.layouts.problem import SEED, Problem
from benchmarks.layouts.results import Course
from benchmarks.overlap.contenders import CannotRun
from benchmarks.training import train
from stretto.comm.mesh import gather
from stretto.config import OptimConfig
from stretto.errors import StrettoError
from stretto.planning.plan import Plan
from stretto.training.loop import Loop

# The warm-up, and a step whose transfers run on into the first timed one, as each later step's will.
UNTIMED = 2


def _describe(plan: Plan) -> str:
    keys = ("pp", "tp", "replicas", "zero", "micro_batch", "slices", "recompute")
    note = ", ".join(f"{key} {getattr(plan, key)}" for key in keys)
    if pipeline := plan.pipeline:
        note += f", stages {len(pipeline.stages) // plan.pp}; {pipeline.timeline.seconds:.2f} s if simulated"
    return note


class Stretto:
    def __init__(self, problem: Problem, options: dict[str, str]) -> None:
        self.problem, self.options = problem, options

    def train(self, meter: Meter) -> Course:
        launch, course = Loop._launch, Course()

        def metered(loop: Loop, number: int, *arguments: Any) -> Any:
            if number == 1:
                course.note = _describe(loop.plan)
                meter.start()
            launched = launch(loop, number, *arguments)
            meter.tick()
            return launched

        with (
            tempfile.TemporaryDirectory() as own,
            mock.patch.object(Loop, "_launch", metered),
            mock.patch("stretto.training.checkpoint.Checkpoints.save"),  # it would follow the timed steps
        ):
            self.problem.write_rows(Path(own, "rows.jsonl"))
            folder = Path(gather(own, dist.group.WORLD)[0])
            try:
                records = train(self._overrides(folder, UNTIMED + meter.steps))
            except StrettoError as error:
                raise CannotRun(str(error)) from None
        course.losses, course.norms = ([record[key] for record in records] for key in ("loss", "grad_norm"))
        return course

    def _overrides(self, folder: Path, steps: int) -> str:
        case, shape = self.problem.case, asdict(self.problem.config)
        settings = {
            **{f"model.{key}": "null" if value is None else value for key, value in shape.items()},
            "data.train": folder / "rows.jsonl",
            "data.cache_dir": folder / "cache",
            "data.seq_len": case.seq_len,
            "train.global_batch": case.rows,
            "train.steps": steps,
            "train.seed": SEED,
            "optim.lr": OptimConfig.lr,
            "optim.schedule": "constant",
            "optim.warmup": 0,
        }
        return " ".join(f"{key}={value}" for key, value in (settings | self.options).items())
