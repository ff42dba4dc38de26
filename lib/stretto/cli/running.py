"""Has Hydra run the jobs, on every rank at once."""

import io
import logging
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path
from typing import Any

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.hydra import Hydra
from hydra.core.utils import JobReturn, JobRuntime
from hydra.experimental.callback import Callback
from hydra.types import RunMode
from omegaconf import DictConfig, open_dict

from stretto.cli.jobs import Job, Jobs
from stretto.cli.mistakes import explained
from stretto.cli.text import escaped
from stretto.config import SETTINGS
from stretto.errors import StrettoError
from stretto.runtime.progress import is_first_rank


class Runner(ConfigLoaderImpl):
    """The loader that Hydra runs from. Only rank 0 writes Hydra's files, and only if the job has a folder."""

    def __init__(self, jobs: Jobs, work: Callable[[Any], Any], owns_run_dir: bool) -> None:
        super().__init__(jobs.composer.get_search_path())
        self.jobs, self.composer, self.work, self.owns_run_dir = jobs, jobs.composer, work, owns_run_dir

    def run(self) -> None:
        hydra = Hydra(JobRuntime().get("name"), self)
        start = hydra.multirun if self.jobs.is_sweep else hydra.run
        with tempfile.TemporaryDirectory() as self._scratch, explained(self.composer.schema):
            try:
                start(self.composer.name, self._task, list(self.jobs.overrides))
                return
            except Ended as ended:
                failure = ended.__cause__
            except OSError as error:
                failure = StrettoError(
                    f"The run's folder cannot be written ({error}). Choose another run_dir or hydra.run.dir."
                )
        if failure:
            raise failure

    def load_configuration(  # type: ignore[override]
        self, config_name: str | None, overrides: list[str], run_mode: RunMode, **_: Any
    ) -> DictConfig:
        if run_mode == RunMode.MULTIRUN:  # what the sweeper starts from, and saves as multirun.yaml
            roots = {job.config.hydra.sweep.dir for job in self.jobs.known if self._has_folder(job)}
            writes = len(roots) == 1 and is_first_rank()
            config = self.composer.compose(overrides, run_mode)
            config.hydra.mode = run_mode
            config.hydra.sweep.dir = escaped(roots.pop() if writes else self._scratch)
        else:
            self._next = self.jobs.one(overrides)  # Hydra loads a job just before it runs it
            config, writes = self._next.config, self._has_folder(self._next) and is_first_rank()
            if not self._has_folder(self._next):  # Hydra always makes its folder, so name one that exists
                config.hydra.run.dir, config.hydra.sweep.dir, config.hydra.sweep.subdir = ".", ".", ""
        if not writes:
            _write_nothing(config.hydra)
        if not is_first_rank() and config.hydra.hydra_logging.get("root"):
            config.hydra.hydra_logging.root.level = "WARNING"  # one rank announces a sweep's jobs
        with open_dict(config.hydra):
            users = dict(config.hydra.callbacks.items_ex(resolve=False))
            config.hydra.callbacks = {"stretto": {"_target_": f"{__name__}.Supervisor"}, **users}
        return config

    def _has_folder(self, job: Job) -> bool:
        if self.composer.trains:
            return self.owns_run_dir and not job.typed.dry_run
        # A run keeps the record of its training.
        return job.named_folder and not Path(job.config.hydra.runtime.output_dir, SETTINGS).exists()

    def _task(self, config: DictConfig) -> Any:
        with explained(self.composer.schema):  # read again, as a callback may have changed it
            typed = self.composer.typed(config) if self._has_folder(self._next) else self._next.typed
        return self.work(typed)


class Ended(BaseException):
    """Leaves Hydra, which catches every Exception of a job or a callback, and goes on with the next job."""


class Supervisor(Callback):
    """Ends a sweep at its first failure or signal. Hydra calls it after the user's callbacks."""

    def on_job_end(self, config: DictConfig, job_return: JobReturn, **kwargs: Any) -> None:
        if config.hydra.mode == RunMode.MULTIRUN:
            self.on_run_end(config, job_return=job_return)

    def on_run_end(self, config: DictConfig, **kwargs: Any) -> None:
        try:
            with redirect_stderr(io.StringIO()):  # Hydra would print the command line before the error
                result = kwargs["job_return"].return_value
        except Exception as error:
            raise Ended from error
        if result is False:
            raise Ended


def _write_nothing(hydra: DictConfig) -> None:
    hydra.output_subdir = None
    for handlers in (log.get("handlers") or {} for log in (hydra.job_logging, hydra.hydra_logging)):
        for name in [name for name in handlers if "filename" in handlers[name]]:
            handlers[name] = {"class": "logging.NullHandler"}


@contextmanager
def own_logging() -> Iterator[None]:
    """Let Hydra configure the root logger for the duration of a command."""
    root = logging.getLogger()
    level, handlers = root.level, list(root.handlers)
    for name in ("httpx", "httpx2"):  # they report each request to the hub as INFO
        logging.getLogger(name).setLevel(logging.WARNING)
    root.addFilter(_is_not_compiler_call)
    try:
        yield
    finally:
        for handler in set(root.handlers) - set(handlers):
            handler.close()
        root.setLevel(level)
        root.handlers = handlers
        root.removeFilter(_is_not_compiler_call)


def _is_not_compiler_call(record: logging.LogRecord) -> bool:
    """DeepSpeed probes for libraries through distutils, which tells the root logger of each command."""
    return record.levelno > logging.INFO or "distutils" not in record.pathname
