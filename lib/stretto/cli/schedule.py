"""Composes and checks every job of a command line before the first one starts."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hydra._internal.core_plugins.basic_launcher import BasicLauncherConf
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper, BasicSweeperConf
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from stretto.cli.compose import Composer
from stretto.cli.folders import SUBDIR, Folders
from stretto.cli.layers import Layered
from stretto.errors import StrettoError


@dataclass
class Job:
    config: DictConfig  # as Hydra runs and records it
    typed: Any
    folders: Folders


class Schedule:
    """`sweep` is the config that Hydra's sweeper starts from, or None for a single job."""

    def __init__(self, composer: Composer, overrides: Sequence[str], multirun: bool) -> None:
        self.composer, self.sweep = composer, None
        self.jobs: dict[tuple[str, ...], Job] = {}
        self._example: list[Job] = []  # stands for the jobs of a sweeper that chooses them as it goes
        self._parser = OverridesParser.create(composer)
        swept = any(each.is_sweep_override() for each in self._parser.parse_overrides(list(overrides)))
        first = composer.compose(overrides, RunMode.MULTIRUN if multirun or swept else RunMode.RUN)
        if multirun or first.config.hydra.mode == RunMode.MULTIRUN:
            self.sweep = first.config
            self.sweep.hydra.mode = RunMode.MULTIRUN
            self._add_sweep(first.config.hydra)
        else:
            if swept:
                first = composer.compose(overrides, RunMode.RUN)  # for Hydra to refuse
            self.jobs[()] = self._settle(first, Folders.of(first, composer.trains))

    @property
    def known(self) -> list[Job]:
        return self._example or list(self.jobs.values())

    @property
    def launches_here(self) -> bool:
        return self.sweep is None or self.sweep.hydra.launcher._target_ == BasicLauncherConf._target_

    @property
    def uses_plugins(self) -> bool:
        return bool(self._example) or not self.launches_here

    def job(self, overrides: Sequence[str]) -> Job:
        """A job of the sweep. A sweeper plugin asks for new ones."""
        if (key := tuple(overrides)) not in self.jobs:
            job = self._compose(key, len(self.jobs))
            self.jobs[key] = self._settle(job, Folders.of(job, self.composer.trains, self._name(key), True))
        return self.jobs[key]

    def _add_sweep(self, hydra: DictConfig) -> None:
        parameters = [f"{key}={value}" for key, value in (hydra.sweeper.get("params") or {}).items()]
        arguments: Any = OmegaConf.to_container(hydra.overrides)
        self._hydra_overrides = arguments["hydra"]
        parsed = self._parser.parse_overrides([*parameters, *arguments["task"]])
        last = {each.get_key_element(): each for each in parsed}
        axes = [each for each in parsed if each.is_sweep_override()]
        self._axes = [axis.get_key_element() for axis in axes if last[axis.get_key_element()] is axis]
        is_grid = hydra.sweeper._target_ == BasicSweeperConf._target_
        if not (is_grid and self.launches_here) and int(os.environ.get("WORLD_SIZE", 1)) > 1:
            raise StrettoError(
                "Each rank would get other jobs from a sweeper or launcher plugin. Start this sweep with "
                "python -m, or set hydra/sweeper=basic and hydra/launcher=basic."
            )
        if not is_grid:
            fixed = [each.input_line or "" for each in last.values() if not each.is_sweep_override()]
            self._example = [self.job(fixed)]
            self.jobs.clear()
            return
        (points,) = BasicSweeper.split_arguments(parsed, max_batch_size=None)
        jobs = {tuple(point): self._compose(point, number) for number, point in enumerate(points)}

        def folders(shared: bool) -> list[Folders]:
            return [Folders.of(jobs[key], self.composer.trains, self._name(key), shared) for key in jobs]

        def collide(places: list[Folders]) -> bool:
            return self.composer.trains and len({place.run_dir for place in places}) < len(places)

        if collide(places := folders(shared=False)) and collide(places := folders(shared=True)):
            raise StrettoError(
                f"Several jobs of this sweep would train in one folder. Set {SUBDIR} to a name that differs "
                f"between them, as in '{SUBDIR}=${{hydra.job.num}}'."
            )
        self.jobs = {key: self._settle(jobs[key], place) for key, place in zip(jobs, places, strict=True)}

    def _is_axis(self, override: str) -> bool:
        return override.partition("=")[0] in self._axes

    def _name(self, overrides: Sequence[str]) -> str:
        """By its values and not its number, so that a sweep with more values still resumes each job."""
        by_key = {each.partition("=")[0]: each for each in overrides}
        return "_".join(by_key[axis] for axis in self._axes if axis in by_key).replace("/", "-")

    def _compose(self, overrides: Sequence[str], number: int) -> Layered:
        as_typed = [self.composer.as_typed([each])[0] if self._is_axis(each) else each for each in overrides]
        job = self.composer.compose([*self._hydra_overrides, *as_typed])
        job.config.hydra.job.id = job.config.hydra.job.num = number
        job.config.hydra.mode = RunMode.MULTIRUN
        return job

    def _settle(self, job: Layered, folders: Folders) -> Job:
        folders.apply(job, in_sweep=self.sweep is not None)
        return Job(job.config, self.composer.typed(job.config), folders)
