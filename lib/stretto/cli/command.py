"""What all commands do around their own work."""

import argparse
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from stretto.cli.compose import Composer
from stretto.cli.help import describe_keys
from stretto.runtime.faults import abort, leave


@dataclass(frozen=True)
class Command:
    """`work` gets the configs of a sweep, or just one. It imports what it needs, so that help comes fast."""

    name: str
    description: str | None
    schema: type
    work: Callable[[list[Any]], None]
    shown: tuple[str, ...] = ("",)  # the help lists the keys that start with one of these

    def main(self) -> None:
        """Run as the process's program. After an error it exits, with a message."""
        try:
            self(None)
        except (Exception, KeyboardInterrupt) as error:
            abort(error)
        if "WORLD_SIZE" in os.environ:
            leave()

    def __call__(self, arguments: Sequence[str] | None) -> None:
        parser = self._parser()
        options = parser.parse_intermixed_args(arguments)
        if options.help:
            print(f"{parser.format_help()}\n{describe_keys(self.schema, self.shown)}")
            return
        composer = Composer(self.schema, options.config_name, options.config_dir)
        configs = (
            composer.sweep(options.overrides) if options.multirun else [composer.load(options.overrides)]
        )
        if options.cfg:
            print("---\n".join(map(composer.to_yaml, configs)), end="")
        else:
            self.work(configs)

    def _parser(self) -> argparse.ArgumentParser:
        """Hydra's own flags. `@hydra.main` would make a folder for each rank and refuse `--local_rank`."""
        parser = argparse.ArgumentParser(
            f"python -m stretto.{self.name}",
            usage="%(prog)s [options] [KEY=VALUE ...]",
            description=self.description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            add_help=False,
        )
        add = parser.add_argument
        add("overrides", nargs="*", help=argparse.SUPPRESS)
        add("-h", "--help", action="store_true", help="show this page")
        add("-m", "--multirun", action="store_true", help="run every combination of KEY=A,B values in turn")
        add("-cd", "--config-dir", metavar="DIR", help="a folder of your own configs and presets")
        add("-cn", "--config-name", metavar="NAME", help="the config to start from")
        add("-c", "--cfg", choices=["job"], help="print the config, and do not run")
        add("--local_rank", "--local-rank", help=argparse.SUPPRESS)  # from launchers that also set LOCAL_RANK
        return parser
