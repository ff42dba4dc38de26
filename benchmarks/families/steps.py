"""Whole steps on one device: `stretto.train` beside a plain loop on transformers' model."""

import argparse
from collections.abc import Sequence
from dataclasses import replace

import torch

from benchmarks.families.models import Model
from benchmarks.one_device.contenders import Contender
from benchmarks.one_device.race import race
from benchmarks.tables import row, table


def report(models: Sequence[Model], options: argparse.Namespace) -> None:
    """Each row is printed as it ends. On a CPU both sides multiply with MKL, as transformers must."""
    gpu = options.device == "cuda"
    contenders = [
        Contender("Stretto", "ours:run", {"overrides": tuple(options.overrides), "onednn": False}),
        Contender("transformers", "hf:loop", {"attention": "sdpa"}),  # the others know no windows
    ]
    options.log.parent.mkdir(parents=True, exist_ok=True)
    where = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"On {where}, in {'bf16' if gpu else 'fp32'}, with torch {torch.__version__}.\n")
    print(table(["Model", "Stretto, tokens/s", "transformers", "Stretto / transformers", "Peak GiB"], []))
    failed = False
    for case in (model.case(options.device, rows) for model in models for rows in options.rows):
        case = replace(case, steps=options.steps or case.steps)
        rounds = options.rounds or (1 if gpu else 2)
        ours, theirs = records = list(race(case, contenders, rounds, options.log, preloaded=not gpu))
        rates = [record.absence or f"{record.rate:,.0f}" for record in records]
        gain = "" if ours.absence or theirs.absence else f"{ours.rate / theirs.rate:.2f}"
        memory = " / ".join("-" if record.absence else f"{record.memory_gib:.1f}" for record in records)
        print(row([case, *rates, gain, memory]), flush=True)
        failed |= bool(ours.absence)
    print()
    if failed:
        raise SystemExit(f"Stretto failed. See {options.log}.")
