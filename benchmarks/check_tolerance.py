"""Honest bf16 rounding never fails `stretto.check`: the worst ratio of error to limit, over many seeds.

python -m benchmarks.check_tolerance --seeds 20 [--presets tiny llama-8b] [KEY=VALUE ...]
"""

import argparse
import itertools
import sys
import time
from collections import defaultdict
from contextlib import nullcontext

import torch

from benchmarks.tables import table
from stretto.checking import checks, steps
from stretto.checking.bench import Bench
from stretto.checking.job import Budget, Job
from stretto.checking.reference import Reference
from stretto.checking.survey import describe
from stretto.checking.tolerance import Difference, worst
from stretto.cli.compose import Composer
from stretto.comm.mesh import Mesh
from stretto.config import TrainConfig
from stretto.planning.hardware import GIB, Hardware
from stretto.runtime.launch import choose_device
from stretto.runtime.modes import DispatchMode

PRESETS = ("tiny", "gpt2-124m", "llama-1b", "gptj-6b", "llama-8b")
# Few tokens keep a CPU's sweep affordable, and they are the harder case: less noise averages out.
CPU_BUDGET = Budget(2 * GIB, 2**32, 64)


class OtherRounding(DispatchMode):
    """On a CPU the fast step often rounds just as the plain one does. This makes its errors independent."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if (
            op in (torch.ops.aten.mm.default, torch.ops.aten.addmm.default)
            and args[0].dtype == torch.bfloat16
        ):
            exact = op(*(x.float() for x in args), **(kwargs or {}))
            return exact.mul_(torch.rand_like(exact).sub_(0.5).mul_(2**-9).add_(1)).bfloat16()
        return op(*args, **(kwargs or {}))


def step_with_other_rounding(bench):
    Reference.of(bench)  # which the step then finds
    is_eager_cpu = bench.device.type == "cpu" and not bench.job.plan.compilation
    with OtherRounding() if is_eager_cpu else nullcontext():
        return list(steps.step(bench))


WHOLE_STEP = checks.Check("whole step", step_with_other_rounding)  # with all of the job's fast paths


def job_of(preset, overrides, device, budget=CPU_BUDGET):
    defaults = ["train.precision=bf16", "data.seq_len=1024" if device.type == "cuda" else "data.seq_len=64"]
    config = Composer(TrainConfig).load([f"model={preset}", *defaults, "train.global_batch=2", *overrides])
    return Job.of(*describe(config), Hardware.of(device, 1), None if device.type == "cuda" else budget)


def differences(job, device, seed, chosen=(*checks.KERNELS, WHOLE_STEP)):
    """By the name of their check."""
    bench = Bench(job, Mesh(1, device), seed)
    return {
        check.name: [each for each in bench.run(check.run) if isinstance(each, Difference)]
        for check in chosen
        if not check.switch(job.plan).off_because
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--presets", nargs="+", default=PRESETS)
    parser.add_argument("--seconds", type=float, default=300, help="of CPU time, after which a preset stops")
    parser.add_argument("overrides", nargs="*")
    options, device = parser.parse_intermixed_args(), choose_device("auto")
    rows, failed = [], False
    for preset in options.presets:
        job, found = job_of(preset, options.overrides, device), defaultdict(list)
        end = time.process_time() + options.seconds
        for seeds in itertools.count(1):
            for name, each in differences(job, device, seeds).items():
                found[name] += each
            if seeds == options.seeds or time.process_time() > end:
                break
        for name, each in found.items():
            nearest, widest = worst(*each), max(d.limit for d in each if "worst row" not in d.what)
            rows.append((preset, seeds, name, f"{nearest.ratio:.2f}", nearest.what, f"{widest:.1%}"))
            failed |= nearest.ratio > 1
        print(f"{preset}: {seeds} seeds", file=sys.stderr, flush=True)
    print(
        table(
            ("preset", "seeds", "check", "worst error / limit", "in", "widest limit of a whole tensor"), rows
        )
    )
    print(f"\nThe worst ratio is {max(float(row[3]) for row in rows):.2f}; above 1 fails.")
    sys.exit(failed)


if __name__ == "__main__":
    main()
