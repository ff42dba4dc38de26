"""Running a part's commands into NAME.md and NAME.log, and joining the parts into one report."""

import os
import re
import shlex
import sys
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from importlib.util import find_spec
from pathlib import Path

from benchmarks.gpu_report.processes import run_for
from benchmarks.tables import table

ROOT = Path(__file__).parents[2]
PART_SECONDS = 455  # with the start and the grace after an interrupt, under eight minutes
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "WANDB_MODE": "disabled"}


@dataclass(frozen=True)
class Command:
    """Its standard output goes into the report; that and its standard error go into the log."""

    title: str
    arguments: list[str]  # for Python
    seconds: float
    needs: tuple[str, ...] = ()  # packages
    skip: str | None = None  # why it cannot run here
    environment: dict[str, str] = field(default_factory=dict)
    lines: str | None = None  # unless the output is Markdown, a pattern for the lines to quote


@dataclass(frozen=True)
class Part:
    title: str
    commands: list[Command]
    seconds: float = PART_SECONDS


def run_part(name: str, part: Part, machine: str, out: Path) -> bool:
    """Returns whether nothing failed. NAME.md is rewritten after each command, so it holds what is done."""
    out.mkdir(parents=True, exist_ok=True)
    end, log = time.monotonic() + part.seconds, out / f"{name}.log"
    heading = f"## {part.title}\n\n{datetime.now(UTC):%Y-%m-%d %H:%M} UTC. {machine}"
    rows = [[command.title, "not reached", ""] for command in part.commands]
    sections: list[str] = []

    def write() -> None:
        summary = table(["Command", "Outcome", "Seconds"], rows)
        (out / f"{name}.md").write_text("\n\n".join([heading, summary, *sections]) + "\n", "utf-8")

    write()
    for command, row in zip(part.commands, rows, strict=True):
        start = time.monotonic()
        missing = [package for package in command.needs if find_spec(package) is None]
        if skip := command.skip or (missing and f"needs {', '.join(missing)} installed"):
            row[1] = f"skipped: {skip}"
        elif start < end:
            with tempfile.NamedTemporaryFile() as output:
                try:
                    row[1] = "did not end"  # which stays if this process is killed
                    write()
                    row[1] = _run(command, min(command.seconds, end - start), Path(output.name), log)
                finally:
                    row[2] = f"{time.monotonic() - start:.0f}"
                    sections.append(_section(command, Path(output.name), log))
                    write()
        print(f"{name}: {command.title}: {row[1]}", flush=True)
    write()
    return all(outcome.startswith(("passed", "skipped")) for _, outcome, _ in rows)


def _run(command: Command, seconds: float, output: Path, log: Path) -> str:
    paths = [str(ROOT / "lib"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "PYTHONUNBUFFERED": "1", **OFFLINE}
    with output.open("ab") as stdout, log.open("a") as stderr:
        print(f"\n===== {_shown(command)}", file=stderr, flush=True)
        status = run_for(
            seconds,
            [sys.executable, *command.arguments],
            cwd=ROOT,
            env=os.environ | environment | command.environment,
            stdout=stdout,
            stderr=stderr,
        )
    if status is None:
        return f"stopped at its limit of {seconds:.0f} s; see {log.name}"
    return f"failed with status {status}; see {log.name}" if status else "passed"


def _section(command: Command, output: Path, log: Path) -> str:
    text = output.read_text("utf-8", "replace")
    with log.open("a", encoding="utf-8") as file:
        file.write(text)
    if command.lines is not None:
        text = "\n".join(f"    {line}" for line in text.splitlines() if re.search(command.lines, line))
    return f"### {command.title}\n\n`{_shown(command)}`\n\n{text}".rstrip()


def _shown(command: Command) -> str:
    variables = [f"{name}={value}" for name, value in command.environment.items()]
    return shlex.join([*variables, "python", *command.arguments])


def merge(names: Iterable[str], out: Path) -> Path:
    """Write report.md from the parts that are in `out`, whenever and wherever they ran."""
    pages = {name: out / f"{name}.md" for name in names}
    absent = [name for name, page in pages.items() if not page.exists()]
    texts = ["# GPU report\n", *([f"Not run: {', '.join(absent)}.\n"] if absent else [])]
    texts += [page.read_text("utf-8") for page in pages.values() if page.exists()]
    out.mkdir(parents=True, exist_ok=True)
    (out / "report.md").write_text("\n".join(texts), "utf-8")
    return out / "report.md"
