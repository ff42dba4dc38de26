"""The training loop. The host runs a step ahead of the device, unless it pauses to validate or save."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from threading import Event

from torch.profiler import record_function

from stretto.comm.mesh import host_max, host_sum
from stretto.data import Loader, Rows, StepBatches
from stretto.planning.plan import Plan
from stretto.planning.rates import matmul_rate
from stretto.runtime.meter import Moment, Reading, peak_memory
from stretto.runtime.progress import announce
from stretto.runtime.seeds import seed_of
from stretto.training.checkpoint import Notes
from stretto.training.course import Course
from stretto.training.engines import Engine
from stretto.training.forecast import Forecast
from stretto.training.health import require_finite
from stretto.training.metrics import StepMetrics
from stretto.training.optim import learning_rate
from stretto.training.validation import Interrupted, mean_loss


@dataclass
class Launched:
    """A step that the device may still be working on."""

    number: int
    lr: float
    tokens: int
    reading: Reading


@dataclass
class Loop:
    course: Course
    plan: Plan
    engine: Engine
    valid: Rows | None
    flops_per_token: float
    log: Callable[[StepMetrics], None]
    stop_requested: Event
    predicted: float  # seconds a step

    def __post_init__(self) -> None:
        self.mesh, self.config, self.length = self.engine.mesh, self.course.config, self.course.length
        self.peak_rate = matmul_rate(self.mesh.device, self.engine.dtype)
        self.forecast = Forecast(self.predicted)
        self.stopping = False  # the same on every rank, unlike `stop_requested`

    def run(self, loader: Loader) -> Iterator[int]:
        """Train to the end or a signal, yielding each step's number. The last one has been saved."""
        length = self.length
        if self.course.unvalidated:
            self.course.amend(self._validate_and_log(self.course.unvalidated))
            if self.stopping:
                return
        previous: Launched | None = None
        with closing(loader.from_row(length.position, length.end)) as data:
            for number in range(length.done + 1, length.steps + 1):
                start = previous.reading.end if previous else Moment(self.mesh.device)
                current = self._launch(number, next(data), start)
                if previous:
                    self.log(self._settle(previous))
                previous = None if self._pause(current) else current
                yield number
                if self.stopping:
                    return
        if self.course.health.ruined > 1:  # one such loss may be a batch's own
            raise self.course.divergence()

    def _launch(self, number: int, step: StepBatches, start: Moment) -> Launched:
        config, replica = self.config, self.mesh.replica
        seeds = [seed_of(config.train.seed, number, i, replica) for i in range(len(step.batches))]
        with record_function("forward and backward"):
            loss = self.engine.accumulate(step.batches, 1 / step.targets, seeds)
        lr = self.course.rewarm.limit(learning_rate(config.optim, number, self.length.steps), number)
        with record_function("update"):
            norm = self.engine.step(lr)
        return Launched(number, lr, step.tokens, Reading(start, loss, norm))

    def _settle(self, step: Launched) -> StepMetrics:
        """Wait for the step's numbers. The ranks share them, so all reach the same verdict."""
        seconds, share, norm = step.reading.take()
        loss, requests = host_sum(self.mesh, share / self.mesh.tp, self.stop_requested.is_set())
        self.stopping = requests > 0
        self.course.observe(step.number, loss)
        require_finite(step.number, grad_norm=norm)
        if notice := self.forecast.notice(seconds):
            announce(notice)
        flops = self.flops_per_token * step.tokens / seconds / self.mesh.world
        return {
            "step": step.number,
            "loss": loss,
            "grad_norm": norm,
            "lr": step.lr,
            "tokens_per_s": step.tokens / seconds,
            "tflops_per_rank": flops / 1e12,
            "utilisation": flops / self.peak_rate,
            "memory_gib": host_max(self.mesh, peak_memory(self.mesh.device))[0] / 2**30,
        }

    def _pause(self, step: Launched) -> bool:
        """Settle the step at once if it is to be validated or saved, and do that."""

        def due(every: int | None) -> bool:
            return step.number == self.length.steps or bool(every and step.number % every == 0)

        validates = self.valid is not None and due(self.config.train.validate_every)
        saves = due(self.config.checkpoint.every) or self.course.is_before_decay(step.number)
        if not (validates or saves or self.stopping):
            return False
        # Logged before the save, so that a checkpoint's steps are all in the metrics.
        metrics, notes = self._settle(step), Notes()
        if validates:
            notes = self._validate_and_log(metrics)
        else:
            self.log(metrics)
        is_best = notes.valid_loss is not None and notes.valid_loss < self.course.best_loss
        if saves or is_best or self.stopping:
            self.course.save(step.number, self.engine, notes)
        return True

    def _validate_and_log(self, metrics: StepMetrics) -> Notes:
        """A signal cuts the validation short, and leaves it to the job that resumes."""
        assert self.valid is not None
        score, at_once = self.engine.evaluate_all, self.engine.evaluated_at_once
        try:
            loss = mean_loss(
                score, self.valid, self.plan.micro_batch, self.mesh, self.stop_requested, at_once
            )
        except Interrupted:
            self.stopping = True
            self.log(metrics)
            return Notes(unvalidated=metrics)
        self.stopping = host_sum(self.mesh, self.stop_requested.is_set())[0] > 0
        require_finite(int(metrics["step"]), valid_loss=loss)
        self.log(metrics | {"valid_loss": loss})
        return Notes(valid_loss=loss)
