"""The command line, and the cases that it selects."""

import argparse
import itertools
import os
import re
from pathlib import Path

import torch

from benchmarks.overlap.contenders import LIBRARIES
from benchmarks.overlap.race import Speed
from benchmarks.overlap.workload import BLOCKS, DTYPES, Workload

CPU = {
    "contenders": "stretto:1 stretto:2 stretto:4 stretto:2:custom stretto:2:int8 "
    "domino autotp dtensor dtensor:compiled megatron",
    "blocks": ["sequential", "j"],
    "size": {"tokens": 1024, "layers": 4, "hidden": 768, "heads": 12},  # as wide as GPT-2
}
GPU = {
    "contenders": "stretto:1:graph stretto:2:graph stretto:4:graph "
    "stretto:2:custom:graph stretto:2:int8:graph "
    "domino domino:graph autotp:graph dtensor dtensor:compiled:graph megatron:compiled:graph",
    "blocks": ["llama", "sequential", "j"],
    "size": {"tokens": 16384, "layers": 8, "hidden": 4096, "heads": 32},  # as wide as Llama 3 8B
}
RATIOS = [0.5, 1, 2, 3]
# (block, batch, TP): rates in GB/s, from NVLink down to PCIe. The sequential rows are there for Domino.
MODELLED_ROWS = {
    ("llama", 4, 8): [370, 50, 25],
    ("llama", 4, 4): [370, 100, 50, 25],
    ("llama", 4, 2): [25],
    ("llama", 1, 4): [50],
    ("j", 4, 4): [50],
    ("sequential", 4, 8): [50, 25],
    ("sequential", 4, 4): [50, 25],
}


def _contender(name: str) -> str:
    library, *options = name.split(":")
    if library not in LIBRARIES:
        raise argparse.ArgumentTypeError(f"{library!r} is none of {', '.join(LIBRARIES)}")
    known = "|".join(filter(None, [LIBRARIES[library][1], "graph" if torch.cuda.is_available() else ""]))
    if not all(option and re.fullmatch(known, option) for option in options):
        raise argparse.ArgumentTypeError(f"{name!r}: the options of {library} here are: {known or 'none'}")
    return name


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.overlap")
    add = parser.add_argument
    add(
        "--link",
        choices=["shaped", "modelled", "real"],
        default="real" if "RANK" in os.environ else "shaped",
        help="shaped: two CPU cores, needs root; modelled: one GPU; real: the default under torchrun",
    )
    add("--contenders", nargs="+", type=_contender, help=f"on CPUs: {CPU['contenders']}")
    add("--blocks", nargs="+", choices=BLOCKS)
    add("--batches", nargs="+", type=int, help="rows that the tokens are cut into (4 and 1)")
    add("--micro-batches", nargs="+", type=int, default=[1], help="in a step, each of --tokens (1)")
    add("--dtypes", nargs="+", choices=DTYPES, default=["bf16"])
    add("--tp", nargs="+", type=int, help="modelled link only; elsewhere it is the number of ranks")
    speed = parser.add_mutually_exclusive_group().add_argument
    speed("--ratios", nargs="+", type=float, help="wire time over compute time (0.5 1 2 3)")
    speed("--rates", nargs="+", type=float, help="GB/s")
    for size, default in CPU["size"].items():
        add(f"--{size}", type=int, help=f"{default} on CPUs, {GPU['size'][size]} on GPUs")
    add("--repeats", type=int, default=3, help="rounds in each case (3)")
    add("--no-check", action="store_true", help="skip the comparison with a dense model")
    add("--out", type=Path, default=Path("runs/benchmarks/overlap.json"), help="the plot goes beside it")
    options = parser.parse_args(arguments)
    if options.link == "real" and "RANK" not in os.environ:
        parser.error("start a real link with torchrun --nproc-per-node N -m benchmarks.overlap")
    if options.link == "real" and (options.ratios or options.rates):
        parser.error("a real link has its own speed: leave out --ratios and --rates")
    if options.link != "modelled" and options.tp:
        parser.error("--tp needs --link modelled")
    options.defaults = GPU if options.link != "shaped" and torch.cuda.is_available() else CPU
    options.contenders = options.contenders or options.defaults["contenders"].split()
    return options


def cases(options: argparse.Namespace) -> dict[Workload, list[Speed]]:
    """The modelled link has a table of cases. Selecting any, or another link, gives all combinations."""
    defaults = options.defaults
    size = {key: getattr(options, key) or default for key, default in defaults["size"].items()}
    if options.link == "modelled" and not (options.blocks or options.batches or options.tp):
        rows = MODELLED_ROWS
    else:
        tps = options.tp or [int(os.environ.get("WORLD_SIZE", 2))]
        rows = dict.fromkeys(
            itertools.product(options.blocks or defaults["blocks"], options.batches or [4, 1], tps)
        )
    return {
        Workload(block, batch, dtype, tp, **size, micro_batches=count): _speeds(options, rates)
        for dtype in options.dtypes
        for count in options.micro_batches
        for (block, batch, tp), rates in rows.items()
    }


def _speeds(options: argparse.Namespace, rates: list[int] | None) -> list[Speed]:
    if options.link == "real":
        return [Speed()]
    if options.rates or (rates and not options.ratios):
        return [Speed(rate=rate * 1e9) for rate in options.rates or rates]
    return [Speed(ratio=ratio) for ratio in options.ratios or RATIOS]
