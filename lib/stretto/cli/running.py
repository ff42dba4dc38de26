"""Has Hydra run the jobs of a schedule, on every rank at once."""

import copy
import itertools
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.utils import JobRuntime
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf, open_dict

from stretto.cli import outputs
from stretto.cli.mistakes import explained
from stretto.cli.schedule import Job, Schedule
from stretto.cli.text import escaped
from stretto.config import SETTINGS
from stretto.errors import StrettoError
from stretto.runtime.progress import is_first_rank


class Ended(BaseException):
    """Leaves Hydra, which catches every Exception of a job or a callback, and goes on with the next job."""


class Supervisor(Callback):
    """Ends a sweep at its first failure or signal. Hydra calls it after the user's callbacks."""

    def on_job_start(self, config: DictConfig, *, task_function: Any, **kwargs: Any) -> None:
        self.runner: Runner = task_function

    def on_job_end(self, config: DictConfig, job_return: Any, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:
            self.on_run_end(config)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        if self.runner.ended:
            raise Ended


class Runner:
    """Hydra's task function, and the loader from which it gets the configs that `schedule` has checked."""

    def __init__(
        self, schedule: Schedule, work: Callable[..., bool | None], owns_run_dir: bool, together: bool
    ) -> None:
        self.schedule, self.composer = schedule, schedule.composer
        self.work, self.owns_run_dir, self.together = work, owns_run_dir, together
        self.ended = False
        self.error: Exception | None = None
        self._job: Job
        self._turns: Iterator[int] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["composer"], name)  # the rest of a config loader

    def run(self, overrides: list[str]) -> None:
        hydra = Hydra(JobRuntime().get("name"), self)  # type: ignore[arg-type]
        start = hydra.run if self.schedule.sweep is None else hydra.multirun
        folders = [job.folders.output for job in self.schedule.jobs.values() if self._has_folder(job)]
        with ExitStack() as stack:
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stretto-")))
            stack.enter_context(outputs.without_empty(folders))
            stack.enter_context(explained(self.composer.schema))
            try:
                start(self.composer.name, self, overrides)
            except Ended:
                pass
            except OSError as error:
                raise _unwritable(error) from None
        if self.error is not None:
            raise self.error

    def __call__(self, config: DictConfig) -> None:
        try:
            self.ended = self._work(config) is False
        except Exception as error:
            self.ended, self.error = True, error
            raise  # for the user's callbacks to see

    def _work(self, config: DictConfig) -> bool | None:
        job = self._job
        with explained(self.composer.schema):  # read again, as a callback may have changed it
            typed = self.composer.typed(config) if self._has_folder(job) else job.typed
        if self.together and not is_dry_run(typed):
            from stretto.runtime.launch import in_turn

            self._turns = self._turns or in_turn(itertools.count())
            next(self._turns)
        if self.owns_run_dir:
            return self.work(typed, self._keep_record)
        if not (job.folders.output / SETTINGS).exists():  # a run keeps the record of its training
            self._keep_record()
        return self.work(typed)

    def _keep_record(self) -> None:
        try:
            outputs.release_record(self._job.config.hydra.output_subdir)
        except OSError as error:
            raise _unwritable(error) from None

    def _has_folder(self, job: Job) -> bool:
        if self.composer.trains:
            return self.owns_run_dir and not is_dry_run(job.typed)
        return job.folders.chosen

    def load_configuration(self, *_: Any, **__: Any) -> DictConfig:
        if self.schedule.sweep is None:
            return self._hand_over(self.schedule.jobs[()])
        config = _supervised(self.schedule.sweep)
        roots = {job.folders.root for job in self.schedule.jobs.values() if self._has_folder(job)}
        if len(roots) == 1 and is_first_rank():
            config.hydra.sweep.dir = escaped(roots.pop())
        else:  # the sweeper always writes multirun.yaml
            config.hydra.sweep.dir = escaped(str(self._scratch))
            outputs.write_nothing(config.hydra)
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        return self._hand_over(self.schedule.job(sweep_overrides))

    def _hand_over(self, job: Job) -> DictConfig:
        self._job, config = job, _supervised(job.config)
        if not self._has_folder(job):
            outputs.stay_in_place(config.hydra)
        if self._has_folder(job) and is_first_rank():
            outputs.hold_record(config.hydra, Path(tempfile.mkdtemp(dir=self._scratch)))
        else:
            outputs.write_nothing(config.hydra)
        return config


def is_dry_run(config: Any) -> bool:
    return getattr(config, "dry_run", False)


def _supervised(config: DictConfig) -> DictConfig:
    config = copy.deepcopy(config)
    users: Any = OmegaConf.to_container(config.hydra.callbacks)
    with open_dict(config.hydra):
        config.hydra.callbacks = {"stretto": {"_target_": f"{__name__}.{Supervisor.__name__}"}, **users}
        if not is_first_rank() and config.hydra.hydra_logging.get("root"):
            config.hydra.hydra_logging.root.level = "WARNING"  # one rank announces a sweep's jobs
    return config


def _unwritable(error: OSError) -> StrettoError:
    return StrettoError(
        f"The run's folder cannot be written ({error}). Choose another run_dir or hydra.run.dir."
    )
