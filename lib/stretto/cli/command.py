"""What all commands do around their own work.

Hydra reads the flags, composes, prints, sweeps and launches. `@hydra.main` itself cannot be used: it refuses
`--local_rank`, and has no place for the config loader that gives a pretrained model and a stored run their
own defaults. So the four things that it is made of come from `hydra._internal`, and the version is pinned.
"""

import argparse
import gc
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hydra._internal.hydra import Hydra
from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from stretto.cli.compose import Composer
from stretto.cli.help import help_page
from stretto.cli.jobs import Jobs
from stretto.cli.mistakes import explained
from stretto.cli.running import Runner, own_logging
from stretto.cli.text import as_typed
from stretto.errors import StrettoError
from stretto.runtime.faults import abort, leave


@dataclass(frozen=True)
class Command:
    """`work` gets each job's config, and returns False to stop a sweep, or a result for Hydra's sweeper.

    It imports what it needs, so that help comes fast.
    """

    name: str
    description: str | None
    schema: type
    work: Callable[[Any], Any]
    shown: tuple[str, ...] = ("",)  # the help lists the keys that start with one of these
    together: bool = False  # the ranks join one world for all jobs
    owns_run_dir: bool = False  # Hydra's files go to run_dir, beside the command's

    def main(self) -> None:
        """Run as the process's program. After an error it exits, with a message."""
        try:
            self(None)
        except (Exception, KeyboardInterrupt) as error:
            abort(error)
        if "WORLD_SIZE" in os.environ:
            leave()
        gc.freeze()  # or Python would end with several collections of all that torch has imported

    def __call__(self, arguments: Sequence[str] | None) -> None:
        parser, flags, composer = self._read(arguments)
        with ExitStack() as stack:
            stack.enter_context(own_logging())
            GlobalHydra.instance().initialize(hydra := Hydra(self.name, composer))
            stack.callback(GlobalHydra.instance().clear)
            stack.callback(setattr, HydraConfig.instance(), "cfg", None)
            with explained(self.schema):
                if self._print(hydra, parser, flags):
                    return
                jobs = Jobs(composer, flags.overrides, flags.multirun)
            turns: Iterator[Callable[[Any], Any]] = itertools.repeat(self.work)
            first = next((job.typed for job in jobs.known if not getattr(job.typed, "dry_run", False)), None)
            if self.together and first:
                from stretto.runtime.launch import in_turn, joined

                stack.enter_context(joined(first.device, first.parallel.timeout))
                if (now := _of_first_rank(composer.now)) != composer.now:
                    composer.now = now
                    jobs = Jobs(composer, flags.overrides, flags.multirun)
                turns = in_turn(turns)
            Runner(jobs, lambda config: next(turns)(config), self.owns_run_dir).run()

    def configs(self, arguments: Sequence[str]) -> list[Any]:
        """The checked config of each job that these arguments would run."""
        _, flags, composer = self._read(arguments)
        with explained(self.schema):
            return [job.typed for job in Jobs(composer, flags.overrides, flags.multirun).known]

    def _read(self, arguments: Sequence[str] | None) -> tuple[Any, argparse.Namespace, Composer]:
        parser = get_args_parser()
        parser.prog, parser.usage = f"python -m stretto.{self.name}", "%(prog)s [options] [KEY=VALUE ...]"
        parser.add_argument("--local_rank", "--local-rank", help="Ignored; launchers also set LOCAL_RANK")
        flags = parser.parse_intermixed_args(arguments)
        if sum(map(bool, (flags.run, flags.multirun, flags.cfg, flags.info, flags.shell_completion))) > 1:
            raise StrettoError("Give only one of --run, --multirun, --cfg, --info and --shell-completion.")
        if (flags.resolve or flags.package) and not flags.cfg:
            raise StrettoError("--resolve and --package say how to print a config. Add --cfg job.")
        if flags.experimental_rerun:
            raise StrettoError("To run a job again, give --config-dir RUN_DIR/.hydra --config-name config.")
        folders = filter(None, (flags.config_path, flags.config_dir))
        composer = Composer(self.schema, flags.config_name, *folders)
        flags.config_name, flags.overrides = composer.name, as_typed(flags.overrides, self.schema)
        return parser, flags, composer

    def _print(self, hydra: Hydra, parser: argparse.ArgumentParser, flags: argparse.Namespace) -> bool:
        """Print what the flags ask for, if they ask for anything but a run."""
        name = flags.config_name
        if flags.help:
            groups = hydra.format_config_groups(lambda group: group.split("/")[0] not in ("hydra", "model"))
            print(help_page(parser.format_usage(), self.description, groups, self.schema, self.shown))
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.shell_completion:
            hydra.shell_completion(name, flags.overrides)
        elif flags.cfg:
            hydra.show_cfg(name, flags.overrides, flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, name, flags.overrides)
        else:
            return False
        return True


def _of_first_rank(value: Any) -> Any:
    import torch.distributed as dist

    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values, src=0)
    return values[0]
