"""Which of its files Hydra may write, and when: its record of a job, and its logs."""

import logging
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, open_dict

from stretto.cli.text import escaped


def write_nothing(hydra: DictConfig) -> None:
    hydra.output_subdir = None
    for handlers, name in _file_handlers(hydra):
        handlers[name] = {"class": "logging.NullHandler"}


def stay_in_place(hydra: DictConfig) -> None:
    """Hydra always makes its output folder, so name one that exists."""
    hydra.run.dir, hydra.sweep.dir, hydra.sweep.subdir = ".", ".", ""


def hold_record(hydra: DictConfig, staging: Path) -> None:
    """Hydra writes before a job starts, when the folder may yet turn out to be another run's."""
    if hydra.output_subdir is not None:
        hydra.output_subdir = escaped(str(staging))
    for handlers, name in _file_handlers(hydra):
        with open_dict(handlers):
            handlers[name].delay = True  # no file until there is something to log


def release_record(subdir: str | None) -> None:
    """Move the running job's record, if one is held, to `subdir` of its output folder."""
    hydra = HydraConfig.get()
    if hydra.output_subdir is None or subdir is None:
        return
    staging, target = Path(hydra.output_subdir), Path(hydra.runtime.output_dir, subdir)
    record = yaml.safe_load((staging / "hydra.yaml").read_bytes())
    record["hydra"]["output_subdir"] = escaped(subdir)
    (staging / "hydra.yaml").write_text(yaml.safe_dump(record, sort_keys=False))
    target.mkdir(parents=True, exist_ok=True)
    for path in staging.iterdir():
        shutil.move(path, target / path.name, copy_function=shutil.copyfile)
    staging.rmdir()
    staging.symlink_to(target)  # a callback may have kept the path, to write there when the job ends


@dataclass
class Detour(Callback):
    """Has the sweeper write multirun.yaml to `folder`, after the user's callbacks have seen the real one."""

    folder: str

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        config.hydra.sweep.dir = escaped(self.folder)


def _file_handlers(hydra: DictConfig) -> list[tuple[Any, str]]:
    sections = (log.get("handlers") or {} for log in (hydra.job_logging, hydra.hydra_logging))
    return [(handlers, name) for handlers in sections for name in handlers if "filename" in handlers[name]]


@contextmanager
def without_empty(folders: Iterable[Path]) -> Iterator[None]:
    """Remove those of `folders` and their parents that are new and stay empty, as after a refusal."""
    new = {path for folder in folders for path in (folder, *folder.parents) if not _exists(path)}
    try:
        yield
    finally:
        for path in sorted(new, reverse=True):
            with suppress(OSError):
                path.rmdir()


def _exists(path: Path) -> bool:
    with suppress(OSError):
        return path.exists()
    return True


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
