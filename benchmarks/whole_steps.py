"""Whole `stretto.train` steps over a shaped link, head and optimizer included. Needs root.

slices:  TP 2 across the link, which is set so that wire time is `--ratio` times compute time.
engines: two replicas across the link, each TP 2 on its own side of it, at every ZeRO stage.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import torch.distributed as dist

from benchmarks.links import namespaces
from benchmarks.links.shaped import ShapedLink
from benchmarks.overlap.results import Timing
from benchmarks.overlap.workload import Workload
from benchmarks.tables import table
from benchmarks.training import train
from stretto.runtime.faults import leave

# None of them is a shape of benchmarks.overlap.
SHAPES = {
    "tiny": Workload("sequential", batch=8, dtype="fp32", tp=2, tokens=512, layers=2, hidden=128, heads=4),
    "deep": Workload("sequential", batch=6, dtype="fp32", tp=2, tokens=768, layers=8, hidden=256, heads=4),
    "long": Workload("sequential", batch=1, dtype="fp32", tp=2, tokens=1024, layers=3, hidden=384, heads=6),
    "wide": Workload("j", batch=2, dtype="fp32", tp=2, tokens=384, layers=2, hidden=1024, heads=16),
}
RANKS = {"slices": 2, "engines": 4}
VOCABULARY = 4096
TEXT = argparse.__file__  # any long text; the built-in one would bring a validation run with it
WARM_UP = 2  # steps


def job(shape: Workload, replicas: int = 1) -> str:
    return (
        f"model=gpt2-124m model.vocab_size={VOCABULARY} model.block={shape.config.block} "
        f"model.hidden_size={shape.hidden} model.layers={shape.layers} model.heads={shape.heads} "
        f"data.train={TEXT} data.format=text "
        f"data.seq_len={shape.length} train.micro_batch={shape.batch} "
        f"train.global_batch={shape.batch * replicas} parallel.tp={shape.tp} parallel.pp=1"
    )


def race(jobs: Sequence[str], tokens: int, steps: int, rounds: int) -> list[Timing]:
    """Each job's step times, from `rounds` runs taken in turns."""
    timings = [Timing([]) for _ in jobs]
    for _ in range(rounds):
        for overrides, timing in zip(jobs, timings, strict=True):
            records = train(f"{overrides} train.steps={WARM_UP + steps}")
            timing.seconds += [tokens / record["tokens_per_s"] for record in records[WARM_UP:]]
    return timings


def compare_slices(link: ShapedLink, options: argparse.Namespace) -> str:
    rows, settings = [], ["1", *options.slices, "auto"]
    for name in options.shapes:
        shape = SHAPES[name]
        jobs = [f"{job(shape)} parallel.slices={slices}" for slices in settings]
        link.set_rate(None)
        (compute,) = race(jobs[:1], shape.tokens, options.steps, 1)
        rate = shape.ring_bytes / (options.ratio * compute.median)
        link.set_rate(rate)
        *fixed, auto = timings = race(jobs, shape.tokens, options.steps, options.rounds)
        gains = (fixed[0].median / auto.median, auto.median / min(timing.median for timing in fixed))
        rows.append(
            [f"{name}: {shape}", f"{rate / 1e6:.0f}", compute, *timings, *(f"{g:.2f}" for g in gains)]
        )
    header = ["shape", "MB/s", "compute ms", *(f"slices={slices} ms" for slices in settings)]
    return table([*header, "one slice / auto", "auto / best fixed"], rows)


def compare_engines(link: ShapedLink, options: argparse.Namespace) -> str:
    shape, stages = SHAPES[options.engine_shape], range(4)
    link.set_rate(options.engine_rate * 1e6)
    jobs = [f"{job(shape, replicas=2)} parallel.slices=2 parallel.zero={stage}" for stage in stages]
    timings = race(jobs, 2 * shape.tokens, options.steps, options.rounds)
    fastest = min(timing.median for timing in timings)
    rows = [[stage, timing, f"{timing.median / fastest:.2f}"] for stage, timing in enumerate(timings)]
    title = f"{shape} on each of two replicas, {options.engine_rate:g} MB/s between them"
    return f"{title}\n\n{table(['parallel.zero', 'ms', 'against the fastest'], rows)}"


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=RANKS, default=list(RANKS))
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--slices", nargs="+", default=["2", "4"], help="besides 1 and auto")
    parser.add_argument("--ratio", type=float, default=1.0)
    parser.add_argument("--engine-shape", choices=SHAPES, default="deep")
    parser.add_argument("--engine-rate", type=float, default=125.0, help="MB/s")
    parser.add_argument("--steps", type=int, default=5, help="timed steps in each run")
    parser.add_argument("--rounds", type=int, default=1, help="runs of each job")
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if "RANK" not in os.environ:
        for part in options.parts:
            with namespaces.joined_namespaces() as names:
                command = ["-m", "benchmarks.whole_steps", *arguments, "--parts", part]
                namespaces.run_ranks(names, command, RANKS[part])
        return
    link = ShapedLink()
    text = (compare_slices if options.parts == ["slices"] else compare_engines)(link, options)
    if dist.get_rank() == 0:
        print(f"{text}\n", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
    leave()
