"""The memory of Llama-8B on long rows: the dry run's estimates, and how near they are to measured peaks.

A measured job runs on eight CPU ranks in bf16, with its widths, vocabulary and row divided by `--scale`.
Weights and activations then all shrink by the square of that. Its devices' memory and rates shrink to match,
so it is planned like the real job. The figures are scaled back up.

The estimate beside them is for a CPU. A GPU's differs in terms that no run here measures. Flash attention's
backward makes the keys' and values' gradients for every query head, which is 4 GiB at 256k tokens. Compiled
steps keep neither the gate's activation nor, under cheap recomputation, a second copy of their input. The
head's chunks have 4,096 rows, and are scaled down here too.
"""

import argparse
import math
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

from benchmarks.live_bytes import measure_step
from benchmarks.replicas import on_replicas
from benchmarks.tables import row, table
from stretto.cli.compose import Composer
from stretto.comm.mesh import Mesh, gather
from stretto.config import TrainConfig
from stretto.data import load_tokenizer
from stretto.ops import cross_entropy
from stretto.planning.blueprint import Blueprint
from stretto.planning.estimate import memory_by_rank
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.overrides import overridden
from stretto.planning.rates import LinkSpeed, Rates
from stretto.planning.search import Choice, choose_plan

RANKS = 8


class Job(NamedTuple):
    tokens: int  # in a row
    gib: int  # of each GPU
    overrides: str
    rows: int = 1  # in a step

    @property
    def cells(self) -> list[str]:
        return [f"{self.rows} x {self.tokens // 1024}k", f"{RANKS} x {self.gib} GiB", f"`{self.overrides}`"]

    def config(self) -> TrainConfig:
        size = f"data.seq_len={self.tokens} model.max_positions={self.tokens} train.global_batch={self.rows}"
        layout = "parallel.tp=1 parallel.pp=1 train.recompute=none"  # unless the job says otherwise
        return Composer(TrainConfig).load(f"model=llama-8b {size} {layout} {self.overrides}".split())


SLICE = "train.recompute=slice"
TO_FIT = [
    Job(tokens, gib, f"{layout} {SLICE}")
    for tokens, gib in ((2**15, 24), (2**18, 80))
    for layout in ("parallel.pp=8", "parallel.pp=4 parallel.tp=2", "parallel.tp=8")
]
TO_MEASURE = [
    Job(2**15, 24, f"parallel.pp=8 {SLICE}"),
    Job(2**18, 80, f"parallel.pp=8 {SLICE}"),
    Job(2**13, 80, "parallel.pp=8", rows=8),
    Job(2**15, 80, "parallel.pp=8", rows=2),
    Job(2**15, 80, "parallel.pp=8 train.recompute=cheap", rows=2),
    Job(2**15, 80, "parallel.pp=8 train.recompute=full", rows=2),
    Job(2**15, 80, "parallel.pp=4 parallel.tp=2"),
    Job(2**16, 40, f"parallel.pp=4 parallel.tp=2 parallel.slices=32 {SLICE}"),
    Job(2**15, 80, "parallel.pp=4", rows=2),
    Job(2**15, 40, f"parallel.tp=8 parallel.slices=8 {SLICE}"),
    Job(2**15, 40, "parallel.pp=8 lora.rank=64"),
    Job(2**16, 24, f"parallel.pp=8 lora.rank=64 {SLICE}"),
    Job(2**15, 24, f"parallel.pp=8 model.tied=true {SLICE}"),
]


def chosen(config: TrainConfig, hardware: Hardware, rates: Rates | None = None) -> Choice:
    return choose_plan(config, Blueprint.of(config, load_tokenizer(None)), hardware, rates)


def dry_run(job: Job) -> list[object]:
    choice = chosen(job.config(), Hardware.described(RANKS, job.gib))
    return [*job.cells, choice.plan.slices, f"{choice.best.memory / GIB:.1f}", "yes" if choice.fits else "no"]


def scaled_down(config: TrainConfig, scale: int) -> TrainConfig:
    """Heads get fewer before they get narrower, because a CPU is slow on narrow ones."""
    shape = Blueprint.of(config, load_tokenizer(None)).architecture
    assert shape.kv_heads and shape.ffn_size and config.data.seq_len
    kv_heads = max(config.parallel.least_tp, shape.kv_heads // scale)
    sizes = {
        "model.hidden_size": shape.hidden_size // scale,
        "model.ffn_size": shape.ffn_size // scale,
        "model.vocab_size": shape.vocab_size // scale,
        "model.heads": kv_heads * shape.heads // shape.kv_heads,
        "model.kv_heads": kv_heads,
        "data.seq_len": config.data.seq_len // scale,
        "lora.rank": config.lora.rank and math.ceil(config.lora.rank / scale),
    }
    return overridden(config, sizes | {"train.precision": "bf16"})


def scaled_rates(scale: int) -> Rates:
    """At which the small job's actions take as long as the real job's on a GPU, whose host goes ahead."""
    rates = Rates.assumed("cuda")
    return replace(
        rates,
        tokens=tuple(tokens // scale for tokens in rates.tokens),
        matmul=tuple(rate / scale**3 for rate in rates.matmul),
        attention=rates.attention / scale**3,
        stream=rates.stream / scale**2,
        update=rates.update / scale**2,
        host=0.0,
        bus=LinkSpeed(rates.bus.rate / scale**2, rates.bus.latency),
    )


def estimates_and_peaks(job: Job, scale: int, ranks: int) -> list[tuple[float, float]]:
    """For each rank, in bytes of the real job. Every rank calls it."""
    config = scaled_down(job.config(), scale)
    with (
        mock.patch.object(cross_entropy.cpu, "CHUNK_ROWS", cross_entropy.CUDA_ROWS // scale),
        Mesh(config.parallel.least_tp, "cpu", pp=config.parallel.least_pp) as mesh,
    ):
        choice = chosen(config, Hardware("cpu", ranks, job.gib * GIB / scale**2), scaled_rates(scale))
        facts, plan = choice.model, choice.plan
        needs = memory_by_rank(facts, plan, job.tokens // scale)[mesh.pp_rank]
        estimate = sum((needs | {"checkpoint": 0}).values())  # on a GPU that is in the host's memory
        peak = measure_step(config, facts, plan, mesh).peak
        return gather((estimate * scale**2, peak * scale**2), mesh.control)


def print_measurements(world: Mesh, jobs: list[Job], scale: int) -> None:
    for job in jobs:
        estimates, peaks = zip(*estimates_and_peaks(job, scale, RANKS), strict=True)
        errors = [estimate / peak - 1 for estimate, peak in zip(estimates, peaks, strict=True)]
        fullest = [
            f"{max(estimates) / GIB:.1f}",
            f"{max(peaks) / GIB:.1f}",
            f"{max(estimates) / max(peaks) - 1:+.1%}",
        ]
        if world.rank == 0:
            print(row([*job.cells, *fullest, f"{min(errors):+.1%} to {max(errors):+.1%}"]), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=32)
    parser.add_argument("--jobs", type=int, nargs="*", help="the measured jobs to run, counted from 0")
    args = parser.parse_args()
    described = ["Rows", "GPUs", "Overrides"]
    print("The dry run's estimate for the fullest GPU, with all weights trained.\n")
    print(table([*described, "Slices", "GiB", "Fits"], map(dry_run, TO_FIT)))
    if jobs := TO_MEASURE if args.jobs is None else [TO_MEASURE[number] for number in args.jobs]:
        print(f"\nGiB on the fullest rank, from runs at 1/{args.scale} of the size.\n")
        print(table([*described, "Estimate", "Measured", "Error", "Error on each rank"], []), flush=True)
        on_replicas(RANKS, "cpu", print_measurements, jobs, args.scale)


if __name__ == "__main__":
    main()
