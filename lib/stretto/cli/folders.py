"""Ties `run_dir` to Hydra's output folder. Each is the other's default."""

import re
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

from stretto.cli.text import escaped
from stretto.errors import StrettoError

_READS_HYDRAS_FOLDER = re.compile(r"\$\{hydra[:.](runtime\.output_dir|run\.dir|sweep\.)")


def place(
    config: DictConfig, trains: bool, keep_run_dir: bool, name: str | None = None, shared: bool = False
) -> bool:
    """Write a job's folders into its config, and return whether the user named one to Hydra.

    `keep_run_dir` says that `run_dir` counts even beside a folder named to Hydra.
    `name` is None outside a sweep. `shared` says that the sweep's jobs would have the same `run_dir`.
    """
    hydra, in_sweep = config.hydra, name is not None
    written: Any = OmegaConf.to_container(config)
    named = written["hydra"]["run"]["dir"] != "${run_dir}"  # the defaults are in configs/hydra/output
    named |= in_sweep and written["hydra"]["sweep"]["dir"] != "${hydra.run.dir}"
    derived = trains and bool(_READS_HYDRAS_FOLDER.search(written["run_dir"]))
    if not named and (derived or not trains):
        hydra.run.dir = "outputs/${now:%Y-%m-%d}/${now:%H-%M-%S}" if derived else "."
    root = _folder(config, "hydra.sweep.dir" if in_sweep else "hydra.run.dir")
    inside: str = (hydra.sweep.subdir or (name if name and shared else "")) if in_sweep else ""
    subdir = inside or (name if name and named else "")
    hydra.runtime.output_dir = escaped(str(Path(root, subdir).absolute()))
    hydra.run.dir = escaped(root)
    if in_sweep:
        hydra.sweep.dir, hydra.sweep.subdir = escaped(root), escaped(subdir)
    expose(config)
    if trains and not derived:
        # hydra.run.dir=. is the usual way to ask Hydra for no folder of its own.
        keep_run_dir |= root == written["hydra"]["run"]["dir"] == "."
        base, last = (_folder(config, "run_dir"), inside) if keep_run_dir else (root, subdir)
        if last or base != config.run_dir:  # otherwise it stays as the user wrote it
            config.run_dir = escaped(str(Path(base, last)))
    if hydra.job.chdir and config.run_dir:
        config.run_dir = escaped(str(Path(config.run_dir).absolute()))
    return named


def expose(config: DictConfig) -> DictConfig:
    """Let `${hydra:...}` read from `config`, as it will once the job runs."""
    HydraConfig.instance().set_config(config)
    OmegaConf.set_readonly(config.hydra, False)
    return config


def at_home(folder: str) -> str:
    """A shell expands ~ after few keys, and nothing does in a file."""
    return str(Path(folder).expanduser()) if folder.startswith("~/") else folder


def _folder(config: DictConfig, key: str) -> str:
    if not (folder := OmegaConf.select(config, key, throw_on_missing=True)):
        raise StrettoError("The run's folder has an empty name. Set run_dir or hydra.run.dir.")
    return at_home(folder)
