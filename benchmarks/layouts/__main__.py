"""Whole training steps in every layout, on a scale model of eight cards or on two real cores.

    sudo python -m benchmarks.layouts
    sudo python -m benchmarks.layouts --cases 8x8k:rows=64:link=2.5 --contenders peers stretto:parallel.pp=8
    sudo python -m benchmarks.layouts --cases 8x8k:gib=24 --contenders ours
    sudo python -m benchmarks.layouts --grid --steps 1 --no-memory
    python -m benchmarks.layouts --report

It needs root, iproute2 and the machine to itself. Each result is added to a file as it comes, and the
tables show all that the file holds. With gib, Stretto plans for cards of that size, and joins the table of
the same case without it.
"""

import argparse
import os
import sys
from dataclasses import fields
from pathlib import Path

import torch.distributed as dist

from benchmarks.layouts import contenders
from benchmarks.layouts.cases import CASES, Case, parse_case
from benchmarks.layouts.grid import GRID
from benchmarks.layouts.race import Race
from benchmarks.layouts.report import report
from benchmarks.layouts.results import faults, read_results
from benchmarks.links import namespaces
from benchmarks.links.switch import switched_namespaces
from stretto.runtime.faults import leave


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.layouts",
        description=__doc__,
        epilog=contenders.__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    keys = ", ".join(key.name for key in fields(Case))
    parser.add_argument(
        "--cases",
        nargs="+",
        help=f"of {', '.join(CASES)}; each may be followed by :KEY=VALUE, for {keys}",
    )
    parser.add_argument("--contenders", nargs="+", help="see below; by default peers and ours")
    parser.add_argument("--grid", action="store_true", help="judge the planner: its cases and contenders")
    parser.add_argument("--steps", type=int, default=2, help="timed steps of each contender")
    parser.add_argument("--count-host", action="store_true", help="give no credit for the host's time")
    parser.add_argument("--no-memory", action="store_true", help="skip the last step, which measures memory")
    parser.add_argument("--results", type=Path, default=Path("runs/layouts.jsonl"))
    parser.add_argument("--missing", action="store_true", help="run only what the file does not hold")
    parser.add_argument("--report", action="store_true", help="run nothing, and print the tables")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args(arguments)
    options.cases = options.cases or list(GRID if options.grid else contenders.BEST_PEERS)
    options.contenders = options.contenders or (["grid"] if options.grid else ["peers", "ours"])
    try:
        for name in options.cases:
            parse_case(name)
            contenders.chosen(name, options.contenders)
    except ValueError as error:
        parser.error(str(error))
    if options.steps < 1:
        parser.error("--steps must be at least 1.")
    if options.report and not options.results.exists():
        parser.error(
            f"{options.results} does not exist. Run some cases first, or name the file with --results."
        )
    return options


def launch(options: argparse.Namespace, arguments: list[str]) -> None:
    """Start the ranks once for all the cases that share a machine."""
    machines: dict[tuple[bool, int, int], list[str]] = {}
    for name in options.cases:
        case = parse_case(name)
        machines.setdefault((case.is_scaled, case.ranks, case.nodes), []).append(name)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    for (scaled, ranks, nodes), cases in machines.items():
        # The ranks inherit this. Where they share cores, Gloo's socket thread would otherwise preempt the
        # holder of a lock and then spin on it, which makes a message milliseconds late.
        os.sched_setscheduler(0, os.SCHED_BATCH if scaled else os.SCHED_OTHER, os.sched_param(0))
        with switched_namespaces(ranks, nodes) if scaled else namespaces.joined_namespaces() as names:
            command = ["-m", "benchmarks.layouts", *arguments, "--as-rank", "--cases", *cases]
            namespaces.run_ranks(names, command, ranks, nodes, DS_ACCELERATOR="cpu")


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if options.as_rank:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # standard output is kept for the tables
        race = Race(options, parse_case(options.cases[0]).is_scaled)
        for name in options.cases:
            race.run(name)
        dist.barrier()
        leave()
    if not options.report:
        launch(options, arguments)
    results = read_results(options.results)
    print(report(results))
    if found := faults(results):
        sys.exit("\n".join(found))


if __name__ == "__main__":
    main(sys.argv[1:])
