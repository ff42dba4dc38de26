"""Whole steps on one device: Stretto beside transformers and torchtitan, each in a fresh process.

A GPU runs bf16 at full size; a CPU runs fp32, scaled down. The optional peers are liger-kernel, torchao
and torchtitan==0.2.2. Further arguments, such as train.recompute=cheap, go to stretto.train.
"""

import argparse
import math
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.one_device import cases
from benchmarks.one_device.cases import Case
from benchmarks.one_device.contenders import COMPILED, SAME_PRODUCTS, STRETTO, Contender, contenders
from benchmarks.one_device.race import Record, race

# The speed-up to reach on an H100, by case, against each contender whose name matches.
TARGETS = {
    "GPT-2": {"transformers(, compiled)?": 1.55},
    "Llama": {"torchtitan": 1.15, "torchtitan, fp8": 1.3},
}


def records_of(case: Case, args: argparse.Namespace, wide: bool) -> Iterator[Record]:
    chosen = [
        contender
        for contender in contenders(case, tuple(args.overrides))
        if re.search(args.contenders, contender.name) and not (wide and contender.fp8)
    ]
    rounds = args.rounds or (1 if case.gpu else 3)
    preloaded = wide and not case.gpu  # a process that has touched CUDA cannot fork
    return race(case, chosen, rounds, args.log, preloaded, warm_start=args.warm_start and not wide)


def _verdict(case: Case, peer: Contender, gain: float | None) -> str:
    for pattern, target in TARGETS.get(case.name, {}).items():
        if case.gpu and re.fullmatch(pattern, peer.name):
            return (
                f"{target:.2f}, {'not measured' if gain is None else 'met' if gain >= target else 'missed'}"
            )
    return ""


def headline_row(case: Case, record: Record, ours: float | None) -> str:
    """`ours` is default Stretto's rate in the same precision, if that has run."""
    contender = record.contender
    if record.absence:
        return f"| {contender.name} | {record.absence} | | {_verdict(case, contender, None)} | | |"
    gain = ours / record.rate if ours else None
    cells = [contender.name, f"{record.rate:,.0f}", f"{gain:.2f}" if gain else ""]
    cells += [_verdict(case, contender, gain), f"{record.memory_gib:.1f}"]
    cells.append(" / ".join(f"{seconds:.1f}" for seconds in record.first_steps[:2]))
    return f"| {' | '.join(cells)} |"


def headline_table(case: Case, args: argparse.Namespace) -> list[Record]:
    print(f"\n### {case}\n")
    print("| Set-up | Tokens/s | Default Stretto / this | Target | Peak GiB | First step, s: cold / warm |")
    print("|---|--:|--:|---|--:|--:|")
    records, ours = [], {}  # tokens/s, without and with fp8
    for record in records_of(case, args, wide=False):
        if record.contender.ours and not record.absence:
            ours.setdefault(record.contender.fp8, record.rate)
        print(headline_row(case, record, ours.get(record.contender.fp8)), flush=True)
        records.append(record)
    return records


def _fastest(rates: dict[str, float]) -> tuple[float, str]:
    return max(((rate, name) for name, rate in rates.items()), default=(math.nan, "none"))


def wide_table(rows: list[Case], args: argparse.Namespace) -> None:
    print("\n### Other shapes and tasks, in tokens/s\n")
    ratios = "Best / best | Default / best | Default / eager | Without oneDNN / eager"
    print(f"| Model | Task | Best Stretto | Best peer | {ratios} |\n|---|---|--:|--:|--:|--:|--:|--:|")
    notes: set[str] = set()
    for case in rows:
        records = list(records_of(case, args, wide=True))
        for record in (record for record in records if record.absence):
            where = f" on {case.name}, {case.task}" if str(record.absence).startswith("failed") else ""
            notes.add(f"{record.contender.name}{where}: {record.absence}")
        rates = {record.contender.name: record.rate for record in records if not record.absence}
        own = {name: rates.pop(name) for name in (STRETTO, COMPILED, SAME_PRODUCTS) if name in rates}
        (ours, our_name), (best, name) = (_fastest(side) for side in (own, rates))
        default, same = (own.get(kind, math.nan) for kind in (STRETTO, SAME_PRODUCTS))
        eager = rates.get("transformers", math.nan)
        gains = ours / best, default / best, default / eager, same / eager
        cells = [case if case.task == "training" else "", case.task, f"{ours:,.0f} ({our_name})"]
        cells += [f"{best:,.0f} ({name})", *(f"{ratio:.2f}" for ratio in gains)]
        print(f"| {' | '.join(map(str, cells))} |", flush=True)
    print("".join(f"\n- {note}" for note in sorted(notes)))


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*")
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument(
        "--cases", default="", help="a regular expression for 'NAME, TASK', such as 'Llama|prompt'"
    )
    parser.add_argument("--contenders", default="", help="a regular expression for the set-ups")
    parser.add_argument("--rounds", type=int, help="medians are taken; 1 on a GPU and 3 on a CPU by default")
    parser.add_argument(
        "--log", type=Path, default=Path("runs/one_device.log"), help="for the contenders' output"
    )
    parser.add_argument(
        "--no-warm-start",
        dest="warm_start",
        action="store_false",
        help="after a single round, do not start Stretto again to time its first step with cached kernels",
    )
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    args = parse(arguments)
    args.log.parent.mkdir(parents=True, exist_ok=True)

    def chosen(every: list[Case]) -> list[Case]:
        return [case for case in every if re.search(args.cases, f"{case.name}, {case.task}")]

    gpu = args.device == "cuda"
    where = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads, in fp32"
    print(f"On {where}, with torch {torch.__version__}. Speed-ups compare equal precisions.")
    print(f"Memory is {'that of tensors' if gpu else 'the whole process'}. The first step includes imports.")
    records = [
        record for case in chosen(cases.headline(args.device)) for record in headline_table(case, args)
    ]
    if rows := chosen(cases.wide(args.device)):
        wide_table(rows, args)
    if any(record.contender.ours and str(record.absence).startswith("failed") for record in records):
        raise SystemExit(f"Stretto failed. See {args.log}.")


if __name__ == "__main__":
    main(sys.argv[1:])
