"""What all commands do around their own work.

Hydra reads the flags, composes, prints, sweeps and launches. `@hydra.main` itself cannot be used: it has no
place for another config loader, and it turns an error into an exit that would wait for the other ranks.
"""

import argparse
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from hydra._internal.utils import get_args_parser
from hydra.core.global_hydra import GlobalHydra
from hydra.core.hydra_config import HydraConfig

from stretto.cli.compose import Composer
from stretto.cli.help import help_page
from stretto.cli.mistakes import explained
from stretto.cli.outputs import own_logging
from stretto.cli.running import Runner, is_dry_run
from stretto.cli.schedule import Schedule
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
    work: Callable[..., Any]
    shown: tuple[str, ...] = ("",)  # the help lists the keys that start with one of these
    together: bool = False  # the ranks join one world for all jobs
    owns_run_dir: bool = False  # `work` also gets a function to call once it has the right to write there

    def main(self) -> None:
        """Run as the process's program. After an error it exits, with a message."""
        try:
            self(None)
        except (Exception, KeyboardInterrupt) as error:
            abort(error)
        if "WORLD_SIZE" in os.environ:
            leave()

    def __call__(self, arguments: Sequence[str] | None) -> None:
        parser, flags, composer = self._read(arguments)
        with ExitStack() as stack:
            stack.enter_context(own_logging())
            GlobalHydra.instance().initialize(composer.hydra)
            stack.callback(GlobalHydra.instance().clear)
            stack.callback(setattr, HydraConfig.instance(), "cfg", None)
            with explained(self.schema):
                if self._print(parser, flags, composer):
                    return
            self._run(flags, composer)

    def configs(self, arguments: Sequence[str]) -> list[Any]:
        """The checked config of each job that these arguments would run."""
        _, flags, composer = self._read(arguments)
        return [job.typed for job in self._schedule(flags, composer).jobs.values()]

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
        return parser, flags, Composer(self.schema, flags.config_name, *folders, job=self.name)

    def _print(self, parser: argparse.ArgumentParser, flags: argparse.Namespace, composer: Composer) -> bool:
        """Print what the flags ask for, if they ask for anything but a run."""
        hydra, name = composer.hydra, composer.name
        if flags.help:
            groups = hydra.format_config_groups(lambda group: group.split("/")[0] not in ("hydra", "model"))
            print(help_page(parser.format_usage(), self.description, groups, self.schema, self.shown))
        elif flags.hydra_help:
            hydra.hydra_help(name, parser, flags)
        elif flags.shell_completion:
            hydra.shell_completion(name, flags.overrides)
        elif flags.cfg:
            hydra.show_cfg(name, composer.as_typed(flags.overrides), flags.cfg, flags.package, flags.resolve)
        elif flags.info:
            hydra.show_info(flags.info, name, composer.as_typed(flags.overrides))
        else:
            return False
        return True

    def _schedule(self, flags: argparse.Namespace, composer: Composer) -> Schedule:
        with explained(self.schema):
            return Schedule(composer, composer.as_typed(flags.overrides), flags.multirun)

    def _run(self, flags: argparse.Namespace, composer: Composer) -> None:
        schedule = self._schedule(flags, composer)
        first = next((job.typed for job in schedule.known if not is_dry_run(job.typed)), None)
        with ExitStack() as stack:
            if self.together and first is not None and schedule.launches_here:
                from stretto.runtime.launch import joined

                stack.enter_context(joined(first.device, first.parallel.timeout))
                if composer.used_now and (now := _of_first_rank(composer.now)) is not composer.now:
                    composer.now = now
                    schedule = self._schedule(flags, composer)
            runner = Runner(schedule, self.work, self.owns_run_dir, self.together)
            runner.run(composer.as_typed(flags.overrides))


def _of_first_rank(value: Any) -> Any:
    import torch.distributed as dist

    values = [value]
    if dist.is_initialized():
        dist.broadcast_object_list(values, src=0)
    return values[0]
