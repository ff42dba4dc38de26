"""Has Hydra run the jobs of a schedule, on every rank at once."""

import copy
import itertools
import tempfile
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

from hydra._internal.hydra import Hydra
from hydra.core.config_loader import ConfigLoader
from hydra.core.hydra_config import HydraConfig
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

    def __init__(self, error: Exception | None = None) -> None:
        super().__init__(error)
        self.error = error


class Supervisor(Callback):
    """Ends a sweep at its first failure or signal. Hydra calls it after the user's callbacks."""

    def on_job_start(self, config: DictConfig, *, task_function: Any, **kwargs: Any) -> None:
        self.runner: Runner = task_function

    def on_job_end(self, config: DictConfig, job_return: Any, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:
            self.on_run_end(config)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        if self.runner.ended:
            raise self.runner.ended


class Runner:
    """Hydra's task function, and the loader from which it gets the configs that `schedule` has checked."""

    def __init__(
        self, schedule: Schedule, work: Callable[..., Any], owns_run_dir: bool, together: bool
    ) -> None:
        self.schedule, self.composer = schedule, schedule.composer
        self.work, self.owns_run_dir, self.together = work, owns_run_dir, together
        self.ended: Ended | None = None
        self._handed_over: dict[str, Job] = {}  # by the overrides that Hydra knows them by
        roots = {job.folders.root for job in schedule.known if self._has_folder(job)}
        in_one_folder = schedule.sweep is not None and len(roots) == 1
        self._sweep_dir = Path(roots.pop()).absolute() if in_one_folder else None
        self._turns: Iterator[int] | None = None

    def __getattr__(self, name: str) -> Any:
        """The rest of a config loader."""
        if name not in ConfigLoader.__abstractmethods__:
            raise AttributeError(name)
        return getattr(self.composer, name)

    def run(self, overrides: list[str]) -> None:
        hydra = Hydra(JobRuntime().get("name"), self)  # type: ignore[arg-type]
        start = hydra.run if self.schedule.sweep is None else hydra.multirun
        folders = [job.folders.output for job in self.schedule.known if self._has_folder(job)]
        failure = None
        with ExitStack() as stack:
            self._scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stretto-")))
            stack.enter_context(outputs.without_empty(folders))
            stack.enter_context(explained(self.composer.schema))
            try:
                start(self.composer.name, self, overrides)
            except Ended as ended:
                failure = ended.error
            except OSError as error:
                raise _unwritable(error) from None
        if failure is not None:
            raise failure

    def __call__(self, config: DictConfig) -> Any:
        try:
            result = self._work(self._handed_over[_overrides(HydraConfig.get())], config)
        except Exception as error:
            self.ended = Ended(error)
            raise  # for the user's callbacks to see
        self.ended = Ended() if result is False else None
        return result

    def _work(self, job: Job, config: DictConfig) -> Any:
        with explained(self.composer.schema):  # read again, as a callback may have changed it
            typed = self.composer.typed(config) if self._has_folder(job) else job.typed
        if self.together and not is_dry_run(typed):
            from stretto.runtime.launch import in_turn

            self._turns = self._turns or in_turn(itertools.count())
            next(self._turns)

        keep_record = partial(self._keep_record, job)
        if self.owns_run_dir:
            return self.work(typed, keep_record)
        if not (job.folders.output / SETTINGS).exists():  # a run keeps the record of its training
            keep_record()
        return self.work(typed)

    def _keep_record(self, job: Job) -> None:
        try:
            outputs.release_record(job.config.hydra.output_subdir)
            if self._sweep_dir and is_first_rank() and not self.schedule.uses_plugins:
                record: Any = copy.deepcopy(self.schedule.sweep)
                record.hydra.sweep.dir = escaped(str(self._sweep_dir))
                OmegaConf.save(record, self._sweep_dir / "multirun.yaml")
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
        config.hydra.sweep.dir = escaped(str(self._sweep_dir or self._scratch))
        if not (self._sweep_dir and is_first_rank()):
            outputs.write_nothing(config.hydra)
        if not self.schedule.uses_plugins:
            with open_dict(config.hydra):
                config.hydra.callbacks.stretto_detour = _target(outputs.Detour, folder=str(self._scratch))
        return config

    def load_sweep_config(self, master_config: DictConfig, sweep_overrides: list[str]) -> DictConfig:
        if self._sweep_dir and not self.schedule.uses_plugins:  # the detour is over
            master_config.hydra.sweep.dir = escaped(str(self._sweep_dir))
        return self._hand_over(self.schedule.job(sweep_overrides))

    def _hand_over(self, job: Job) -> DictConfig:
        self._handed_over[_overrides(job.config.hydra)] = job
        config = _supervised(job.config)
        if not self._has_folder(job):
            outputs.stay_in_place(config.hydra)
        if self._has_folder(job) and is_first_rank():
            outputs.hold_record(config.hydra, self._scratch / uuid.uuid4().hex)
        else:
            outputs.write_nothing(config.hydra)
        return config


def is_dry_run(config: Any) -> bool:
    return getattr(config, "dry_run", False)


def _overrides(hydra: Any) -> str:
    return str(OmegaConf.to_container(hydra.overrides.task))


def _target(kind: type, **arguments: str) -> dict[str, str]:
    return {"_target_": f"{kind.__module__}.{kind.__name__}", **escaped(arguments)}


def _supervised(config: DictConfig) -> DictConfig:
    config = copy.deepcopy(config)
    users: Any = OmegaConf.to_container(config.hydra.callbacks)
    with open_dict(config.hydra):
        config.hydra.callbacks = {"stretto": _target(Supervisor), **users}
        if not is_first_rank() and config.hydra.hydra_logging.get("root"):
            config.hydra.hydra_logging.root.level = "WARNING"  # one rank announces a sweep's jobs
    return config


def _unwritable(error: OSError) -> StrettoError:
    return StrettoError(
        f"The run's folder cannot be written ({error}). Choose another run_dir or hydra.run.dir."
    )
