"""Whole steps at TP 2, blocking and in slices, on a shaped link whose wire time equals the compute."""

import argparse
from collections.abc import Sequence

import torch.distributed as dist

from benchmarks.families.models import Model
from benchmarks.links.shaped import ShapedLink
from benchmarks.one_device.cases import Case
from benchmarks.tables import row, table
from benchmarks.whole_steps import TEXT, race

TARGET = 1.35


def report(models: Sequence[Model], options: argparse.Namespace) -> None:
    """Both ranks call it."""
    link = ShapedLink()

    def show(line: str) -> None:
        if dist.get_rank() == 0:
            print(line, flush=True)

    columns = ["Model", "Link, MB/s", "Compute, ms", "Blocking", *(f"{n} slices" for n in options.slices)]
    show(table([*columns, "Gain", f"Target of {TARGET}"], []))
    for model in models:
        for rows in options.rows:
            show(row(_compare(link, model.case("cpu", rows), options)))
    dist.destroy_process_group()


def ring_bytes(case: Case) -> int:
    """What each of two ranks sends in fp32: in each pass, the embedding and each sublayer all-reduce."""
    config = case.config
    sublayers = sum(3 if layer.embedding_size else 2 for layer in config.all_layers())
    return 2 * (1 + sublayers) * case.rows * case.length * config.hidden_size * 4


def _compare(link: ShapedLink, case: Case, options: argparse.Namespace) -> list[object]:
    """Compute is the blocking step on the unshaped link."""
    job = f"data.train={TEXT} data.format=text parallel.tp=2 parallel.pp=1 train.recompute=none"
    job = " ".join([*case.overrides, job, *options.overrides])
    jobs = [f"{job} parallel.slices={slices}" for slices in (1, *options.slices)]
    tokens, steps = case.rows * case.length, options.steps or case.steps
    link.set_rate(None)
    (compute,) = race(jobs[:1], tokens, steps, 1)
    rate = ring_bytes(case) / compute.median
    link.set_rate(rate)
    blocking, *sliced = race(jobs, tokens, steps, options.rounds or 1)
    gain = blocking.median / min(timing.median for timing in sliced)
    verdict = "met" if gain >= TARGET else "missed"
    return [case, f"{rate / 1e6:.0f}", compute, blocking, *sliced, f"{gain:.2f}", verdict]
