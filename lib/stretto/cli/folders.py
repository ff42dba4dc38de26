"""Ties `run_dir` to Hydra's output folder. Each is the other's default."""

import re
from dataclasses import dataclass
from pathlib import Path

from omegaconf import OmegaConf

from stretto.cli.layers import Layered, current
from stretto.cli.text import escaped
from stretto.errors import StrettoError

RUN, SWEEP, SUBDIR = "hydra.run.dir", "hydra.sweep.dir", "hydra.sweep.subdir"
_READS_HYDRAS_FOLDER = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.)")


@dataclass
class Folders:
    root: str  # Hydra's files go to root/subdir
    subdir: str
    run_dir: str | None  # None for a command whose run_dir is an input
    chosen: bool  # whether the user named `root` to Hydra

    @classmethod
    def of(cls, job: Layered, trains: bool, name: str | None = None, shared: bool = False) -> "Folders":
        """`name` is that of a sweep's job, and `shared` says that the jobs' run_dirs would be the same."""
        config, in_sweep = job.config, name is not None
        derived = trains and bool(_READS_HYDRAS_FOLDER.search(str(job.written("run_dir"))))
        key = SWEEP if in_sweep and (job.layer_of(SWEEP) >= 0 or job.layer_of(RUN) < 0) else RUN
        chosen = derived or job.layer_of(key) >= 0
        with current(config):
            root = _folder(job, key) if chosen else _folder(job, "run_dir") if trains else "."
            own = str(config.hydra.sweep.subdir) if in_sweep and job.layer_of(SUBDIR) >= 0 else None
        inside_run_dir = own or (name if name and shared else "")
        subdir = (own or name or "") if chosen else inside_run_dir
        folders = cls(root, subdir, None, chosen or (own is not None and not trains))
        if not trains:
            return folders
        if derived:
            folders._set_output(job, in_sweep)
            with current(config):
                folders.run_dir = _folder(job, "run_dir")
        elif chosen and job.layer_of("run_dir") >= job.layer_of(key):
            with current(config):
                folders.run_dir = _joined(_folder(job, "run_dir"), inside_run_dir)
        else:
            folders.run_dir = _joined(root, subdir)
        return folders

    @property
    def output(self) -> Path:
        return Path(self.root, self.subdir).absolute()

    def apply(self, job: Layered, in_sweep: bool = False) -> None:
        config = job.config
        self._set_output(job, in_sweep)
        with current(config):
            if self.run_dir not in (
                None,
                OmegaConf.select(config, "run_dir", throw_on_resolution_failure=False),
            ):
                config.run_dir = escaped(self.run_dir)
            if config.hydra.job.chdir and config.run_dir:
                config.run_dir = escaped(str(Path(config.run_dir).absolute()))

    def _set_output(self, job: Layered, in_sweep: bool) -> None:
        hydra = job.config.hydra
        hydra.runtime.output_dir = escaped(str(self.output))
        if in_sweep:
            hydra.sweep.dir, hydra.sweep.subdir = escaped(self.root), escaped(self.subdir)
        else:
            hydra.run.dir = escaped(self.root)


def at_home(folder: str) -> str:
    """A shell expands ~ after few keys, and nothing does in a file."""
    return str(Path(folder).expanduser()) if folder.startswith("~/") else folder


def _folder(job: Layered, key: str) -> str:
    if not (folder := OmegaConf.select(job.config, key, throw_on_missing=True)):
        raise StrettoError(f"{key} is empty, as after an unset shell variable. Give it a folder.")
    return at_home(folder)


def _joined(folder: str, subdir: str) -> str:
    return str(Path(folder, subdir)) if subdir else folder
