"""What the manual has from the code: the key lists, and a schedule. `python -m tests.commands.manual`"""

import pkgutil
import textwrap
from importlib import import_module
from pathlib import Path

import stretto
from stretto import train
from stretto.cli.help import describe_keys, keys
from stretto.overlap.pipeline import Stage, Work, Workload, schedule
from stretto.overlap.pipeline.drawing import drawing

MANUAL = Path(__file__).parents[2] / "docs/configuration.md"
START = "### `stretto.train`\n"

_NAMES = [found.name for found in pkgutil.iter_modules(stretto.__path__) if not found.ispkg]
_MODULES = [import_module(f"stretto.{name}") for name in _NAMES]
COMMANDS = [module.command for module in _MODULES if hasattr(module, "command")]


def section(command):
    """The keys that train lacks or explains otherwise, and the names of the rest."""
    trains, all_keys = list(keys(train.command.schema)), list(keys(command.schema))
    shared = [] if command is train.command else [key.name for key in all_keys if key in trains]
    own = tuple(key.name for key in all_keys if key.name not in shared)
    parts = [f"### `stretto.{command.name}`"]
    if own:
        page = describe_keys(command.schema, ("",) if command is train.command else own)
        lines = textwrap.dedent(page.partition("\n")[2]).strip()
        parts.append(f"```text\n{lines}\n```")
    if len(shared) == len(trains):
        parts.append("It takes every key of `stretto.train`.")
    elif shared:
        data = [key.name for key in trains if key.name.startswith("data.")]
        names = [f"`{name}`" for name in shared if not (name in data and set(data) <= set(shared))]
        names += ["the `data` keys"] * (set(data) <= set(shared))
        parts.append(textwrap.fill(f"It also takes {', '.join(names)}.", 150))
    return "\n\n".join(parts) + "\n"


def key_lists():
    return "\n".join(map(section, sorted(COMMANDS, key=lambda command: command is not train.command)))


def picture():
    ranks = [0, 1, 2, 3, 3, 2, 1, 0]
    stage, last = Work(forward=1, backward=1, kept=1, weights=1, factors=1), Work(0.4, 0.4, 1, 0.4, 1)
    workload = Workload(ranks, [range(4), range(4, 8)], [[*[stage] * 7, last]] * 8, [1.8] * 8, [0.1] * 8)
    timeline = schedule(workload, [16] * 4)
    stages = [Stage(rank, range(i, i + 1)) for i, rank in enumerate(ranks)]
    return drawing(timeline.actions, stages, f"Two rows of four slices, with {timeline.bubble:.0%} idle")


if __name__ == "__main__":
    MANUAL.write_text(MANUAL.read_text().partition(START)[0] + key_lists())
    MANUAL.with_name("pipeline.svg").write_text(picture())
