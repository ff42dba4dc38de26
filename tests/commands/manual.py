"""The key lists of docs/configuration.md. `python -m tests.commands.manual` writes them from `--help`."""

import pkgutil
import textwrap
from importlib import import_module
from pathlib import Path

import stretto
from stretto import train
from stretto.cli.help import describe_keys, keys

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


if __name__ == "__main__":
    MANUAL.write_text(MANUAL.read_text().partition(START)[0] + key_lists())
