"""The jobs that a command line asks for."""

import itertools
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.types import RunMode
from omegaconf import DictConfig

from stretto.cli.compose import Composer, keys_of
from stretto.cli.folders import place
from stretto.cli.text import as_typed
from stretto.errors import StrettoError


class Job(NamedTuple):
    config: DictConfig  # as Hydra runs and records it
    typed: Any
    named_folder: bool  # the user set hydra.run.dir or hydra.sweep.dir


class Jobs:
    """A sweep is listed here as well as by Hydra, because a job's folder depends on the other jobs'."""

    def __init__(self, composer: Composer, overrides: Sequence[str], multirun: bool) -> None:
        self.composer, self.overrides = composer, overrides
        self._axes: list[str] = []  # the swept keys
        self._numbers: dict[tuple[str, ...], int] = {}
        self._shared = False
        self._parser = OverridesParser.create(composer)
        swept = any(each.is_sweep_override() for each in self._parser.parse_overrides(list(overrides)))
        mode = RunMode.MULTIRUN if multirun or swept else RunMode.RUN
        self._hydra = composer.compose(overrides, mode).hydra
        self.is_sweep = multirun or self._hydra.mode == RunMode.MULTIRUN
        self.known = self._list()

    def _list(self) -> list[Job]:
        """Every job, checked. For a sweeper that chooses its jobs as it goes, one that stands for them."""
        if not self.is_sweep:
            return [self.one(self.overrides)]
        sweeper = self._hydra.sweeper
        is_grid = sweeper._target_.endswith(".BasicSweeper")
        several_ranks = int(os.environ.get("WORLD_SIZE", 1)) > 1
        if not self._hydra.launcher._target_.endswith(".BasicLauncher") or (several_ranks and not is_grid):
            raise StrettoError(
                "A sweep's jobs run in turn, on ranks that must all get the same jobs. Set "
                "hydra/launcher=basic, and start a sweeper plugin with python -m."
            )
        lines = [*(f"{key}={value}" for key, value in (sweeper.get("params") or {}).items()), *self.overrides]
        last = {each.get_key_element(): each for each in self._parser.parse_overrides(lines)}
        self._axes = [key for key, each in last.items() if each.is_sweep_override()]
        fixed = [each.input_line or "" for each in last.values() if not each.is_sweep_override()]
        grid = [key for key in self._axes if is_grid and last[key].is_discrete_sweep()]
        values = [[f"{key}={value}" for value in last[key].sweep_string_iterator()] for key in grid]
        points = [[*fixed, *point] for point in itertools.product(*values)]
        for shared in (not is_grid, True):  # first without a folder for each job inside run_dir
            self._shared = shared
            jobs = [self.one(point) for point in points]
            if not is_grid:
                self._numbers.clear()
            if not self.composer.trains or len({job.typed.run_dir for job in jobs}) == len(jobs):
                return jobs
        raise StrettoError(
            "Several jobs of this sweep would train in one folder. Set hydra.sweep.subdir to a name that "
            "differs between them, as in 'hydra.sweep.subdir=${hydra.job.num}'."
        )

    def one(self, overrides: Sequence[str]) -> Job:
        composer, name = self.composer, None
        by_key = {each.partition("=")[0]: each for each in overrides}
        point = tuple(by_key[key] for key in self._axes if key in by_key)
        # The sweeper has written its values anew, so their text needs the same care as a user's.
        texts = dict(zip(point, as_typed(point, composer.schema), strict=True))
        config = composer.compose([texts.get(each, each) for each in overrides])
        if self.is_sweep:
            config.hydra.mode = RunMode.MULTIRUN
            config.hydra.job.id = config.hydra.job.num = self._numbers.setdefault(point, len(self._numbers))
            name = "_".join(point).replace("/", "-")  # no number, so that a larger sweep resumes it
        named = place(config, composer.trains, "run_dir" in keys_of(overrides), name, self._shared)
        return Job(config, composer.typed(config), named)
