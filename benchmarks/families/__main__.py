"""A model of each newer family, with random weights.

steps:    whole training steps on one device, beside transformers with the same matmul kernels.
overlap:  whole steps at TP 2 across a shaped link whose wire time equals the compute. Needs root.
check:    stretto.check on each model.

Further arguments, such as train.compile=false, go to Stretto.
"""

import argparse
import os
import sys
from pathlib import Path

import torch

from benchmarks.families import overlap, steps
from benchmarks.families.models import MODELS
from benchmarks.links import namespaces
from stretto import check
from stretto.runtime.faults import leave

OVERLAPPED = ["qwen3_5", "gemma4", "gemma3"]


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.families",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("overrides", nargs="*")
    add("--parts", nargs="+", choices=["steps", "overlap", "check"], default=["steps", "overlap"])
    add("--families", nargs="+", choices=MODELS, help=f"all; for overlap, {' '.join(OVERLAPPED)}")
    add("--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu")
    add("--rounds", type=int, help="runs of each job, taken in turns (2 for steps on a CPU, else 1)")
    add("--steps", type=int, help="timed steps in each run (4 on a CPU, 10 on a GPU)")
    add("--rows", nargs="+", type=int, default=[1], help="in a step, which is one micro-batch")
    add("--slices", nargs="+", type=int, default=[2], help="besides 1, for overlap")
    add("--log", type=Path, default=Path("runs/families.log"), help="for the output of the steps' jobs")
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if "RANK" in os.environ and options.parts == ["overlap"]:
        overlap.report([MODELS[name] for name in options.families or OVERLAPPED], options)
        leave()
    models = [MODELS[name] for name in options.families or MODELS]
    if "check" in options.parts:
        for case in (model.case(options.device) for model in models):
            print(f"\n### {case}\n", flush=True)
            check.command([*case.overrides, *options.overrides])
    if "steps" in options.parts:
        steps.report(models, options)
    if "overlap" in options.parts:
        with namespaces.joined_namespaces() as names:
            namespaces.run_ranks(names, ["-m", "benchmarks.families", *arguments, "--parts", "overlap"])


if __name__ == "__main__":
    main(sys.argv[1:])
