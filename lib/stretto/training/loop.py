"""The training loop. The host runs a step ahead of the device, unless it pauses to validate or save."""

import math
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from threading import Event

import numpy as np
from torch.profiler import record_function

from stretto.comm.mesh import host_sum
from stretto.config import TrainConfig
from stretto.data import Loader, Rows, StepBatches
from stretto.errors import StrettoError
from stretto.planning.plan import Plan
from stretto.planning.rates import matmul_rate
from stretto.runtime.meter import Moment, Reading, peak_memory
from stretto.training.engines import Engine
from stretto.training.metrics import StepMetrics
from stretto.training.optim import learning_rate
from stretto.training.validation import mean_loss


class NotFinite(StrettoError):
    """Raised on every rank at once."""


def _require_finite(step: int, **values: float) -> None:
    for name, value in values.items():
        if not math.isfinite(value):
            raise NotFinite(
                f"At step {step}, {name} is not finite ({value}), so the run ends without saving that step. "
                "Lower optim.lr or lengthen optim.warmup, and run again."
            )


@dataclass
class Launched:
    """A step that the device may still be working on."""

    number: int
    lr: float
    tokens: int
    reading: Reading


@dataclass
class Loop:
    config: TrainConfig
    plan: Plan
    engine: Engine
    valid: Rows | None
    flops_per_token: float
    log: Callable[[StepMetrics], None]
    save: Callable[[int], None]
    stop_requested: Event

    def __post_init__(self) -> None:
        self.mesh = self.engine.mesh
        self.peak_rate = matmul_rate(self.mesh.device, self.engine.dtype)
        self.stopping = False  # the same on every rank, unlike `stop_requested`

    def run(self, loader: Loader, done: int) -> Iterator[int]:
        """Train on from step `done`, yielding each step's number. The last step it yields has been saved."""
        previous: Launched | None = None
        with closing(loader.steps(done)) as data:
            for number in range(done + 1, self.config.train.steps + 1):
                start = previous.reading.end if previous else Moment(self.mesh.device)
                current = self._launch(number, next(data), start)
                if previous:
                    self.log(self._settle(previous))
                previous = None if self._pause(current) else current
                yield number
                if self.stopping:
                    return

    def _launch(self, number: int, step: StepBatches, start: Moment) -> Launched:
        config, replica = self.config, self.mesh.replica
        seeds = [_dropout_seed(config.train.seed, number, i, replica) for i in range(len(step.batches))]
        with record_function("forward and backward"):
            loss = self.engine.accumulate(step.batches, 1 / step.targets, seeds)
        lr = learning_rate(config.optim, number, config.train.steps)
        with record_function("update"):
            norm = self.engine.step(lr)
        return Launched(number, lr, step.tokens, Reading(start, loss, norm))

    def _settle(self, step: Launched) -> StepMetrics:
        """Wait for the step's numbers. The ranks share them, so all reach the same verdict."""
        seconds, share, norm = step.reading.take()
        loss, requests = host_sum(self.mesh, share / self.mesh.tp, self.stop_requested.is_set())
        self.stopping = requests > 0
        _require_finite(step.number, loss=loss, grad_norm=norm)
        flops = self.flops_per_token * step.tokens / seconds / self.mesh.world
        return {
            "step": step.number,
            "loss": loss,
            "grad_norm": norm,
            "lr": step.lr,
            "tokens_per_s": step.tokens / seconds,
            "tflops_per_rank": flops / 1e12,
            "utilisation": flops / self.peak_rate,
            "memory_gib": peak_memory(self.mesh.device) / 2**30,
        }

    def _pause(self, step: Launched) -> bool:
        """Settle the step at once if it is to be validated or saved, and do that."""
        train = self.config.train

        def due(every: int) -> bool:
            return step.number == train.steps or (every > 0 and step.number % every == 0)

        valid = self.valid if due(train.validate_every) else None
        if valid is None and not self.stopping and not due(self.config.checkpoint.every):
            return False
        metrics = self._settle(step)
        if valid is not None and not self.stopping:
            metrics["valid_loss"] = mean_loss(self.engine.evaluate, valid, self.plan.micro_batch, self.mesh)
            _require_finite(step.number, valid_loss=metrics["valid_loss"])
        self.log(metrics)  # before the save, so that a checkpoint's steps are all in the metrics
        if self.stopping or due(self.config.checkpoint.every):
            self.save(step.number)
        return True


def _dropout_seed(*place: int) -> int:
    """It depends only on the micro-batch's place in the run, so that a resume repeats the masks."""
    return int(np.random.SeedSequence(place).generate_state(1, np.uint64)[0])
