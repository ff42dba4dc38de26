"""Stretto, through `stretto.train` with the contender's options as overrides."""

import contextlib
import io
import math
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any
from unittest import mock

import torch.distributed as dist

from benchmarks.layouts.cases import SHRINK, WIDER
from benchmarks.layouts.meter import Meter
from benchmarks.layouts.pace import Pace
from benchmarks.layouts.problem import SEED, Problem
from benchmarks.layouts.results import Course
from benchmarks.overlap.contenders import CannotRun
from benchmarks.training import train
from stretto.comm.mesh import gather
from stretto.config import OptimConfig
from stretto.errors import StrettoError
from stretto.planning import measuring
from stretto.planning.footprint import state
from stretto.planning.hardware import GIB
from stretto.planning.plan import Plan
from stretto.planning.rates import Rates
from stretto.training.loop import Loop
from stretto.training.trainer import Trainer

# The warm-up, and a step whose transfers run on into the first timed one, as each later step's will.
UNTIMED = 2


def _describe(plan: Plan) -> str:
    note = ", ".join(f"{key} {value}" for key, value in plan.layout._asdict().items())
    if plan.replicas > 1:
        note += "; on real cards it sends gradients in fp32, twice the bytes that are modelled"
    return note


def _state_on_gpu(plan: Plan, precision: str, trained: float, frozen: float) -> dict[str, float]:
    gpu = replace(plan.hardware, device="cuda")
    return state(replace(plan, hardware=gpu, precision=precision), trained, frozen)


def _states(loop: Loop) -> list[float]:
    """The `state` and `real_state` of `Memory`."""
    sizes = [(math.prod(shard.local_shape), shard.parameter.requires_grad) for shard in loop.engine.shards]
    trained, frozen = (sum(size for size, trains in sizes if trains == side) for side in (True, False))
    return [sum(_state_on_gpu(loop.plan, each, trained, frozen).values()) for each in ("fp32", "bf16")]


@contextlib.contextmanager
def planning_for(gib: float) -> Iterator[None]:
    """Inside, a job is planned for cards of this size: the inverse of `Case.real_bytes`.

    Activations here are `WIDER` than on the cards, so the card and the real training state are widened too.
    """

    def widened_state(plan: Plan, trained: float, frozen: float) -> dict[str, float]:
        return {name: WIDER * size for name, size in _state_on_gpu(plan, "bf16", trained, frozen).items()}

    with (
        mock.patch("stretto.planning.hardware.device_memory", lambda _: WIDER * gib * GIB / SHRINK**2),
        mock.patch("stretto.planning.footprint.state", widened_state),
    ):
        yield


@contextlib.contextmanager
def timing_as_a_gpu(pace: Pace) -> Iterator[None]:
    """Inside, the planner times the scale model's device as it does a GPU, whose host runs ahead of it."""
    measure = measuring.measure_device

    def measure_device(*arguments: Any) -> Rates:
        with (
            mock.patch.object(pace, "hides_host", True),
            mock.patch("torch.cpu.synchronize", pace.restart),
        ):
            return replace(measure(*arguments), runs_ahead=True)

    with mock.patch.object(measuring, "measure_device", measure_device):
        yield


class Stretto:
    def __init__(self, problem: Problem, options: dict[str, str]) -> None:
        self.problem, self.options = problem, options

    def train(self, meter: Meter) -> Course:
        launch, prepare, course, case = Loop._launch, Trainer.of, Course(), self.problem.case

        def timed(*arguments: Any) -> Trainer:
            start = time.perf_counter()
            trainer = prepare(*arguments)
            course.planning, course.rates = time.perf_counter() - start, asdict(trainer.choice.rates)
            course.predicted = trainer.choice.best.time.seconds
            return trainer

        def metered(loop: Loop, number: int, *arguments: Any) -> Any:
            if number == 1:
                course.note = _describe(loop.plan)
                meter.start(*_states(loop))
            launched = launch(loop, number, *arguments)
            meter.tick()
            return launched

        with (
            tempfile.TemporaryDirectory() as own,
            planning_for(case.gib) if case.gib else contextlib.nullcontext(),
            timing_as_a_gpu(meter.pace) if case.is_scaled and meter.hide_host else contextlib.nullcontext(),
            mock.patch.object(Trainer, "of", timed),
            mock.patch.object(Loop, "_launch", metered),
            mock.patch("stretto.training.loop.matmul_rate", lambda *_: 1.0),  # seconds on a slowed device
            mock.patch("stretto.training.checkpoint.Checkpoints.save"),  # it would follow the timed steps
        ):
            self.problem.write_rows(Path(own, "rows.jsonl"))
            folder = Path(gather(own, dist.group.WORLD)[0])
            try:
                records = train(self._overrides(folder, meter.count_steps(UNTIMED)), io.StringIO())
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
