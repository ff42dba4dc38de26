"""Whole steps on one device: Stretto beside transformers and torchtitan, each in a fresh process.

A GPU runs bf16 at full size; a CPU runs fp32, scaled down. The optional peers are liger-kernel, torchao
and torchtitan==0.2.2. Further arguments, such as train.recompute=cheap, go to stretto.train.
"""

import argparse
import math
import re
import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

import torch

from benchmarks.one_device import cases
from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Result
from benchmarks.one_device.contenders import COMPILED, SAME_PRODUCTS, STRETTO, Contender, contenders, measure


@dataclass
class Record:
    """A contender's rounds. The first starts with no compiled kernels, and the others find its."""

    contender: Contender
    results: list[Result] = field(default_factory=list)
    first_steps: list[float] = field(default_factory=list)
    absence: str | None = None

    @property
    def rate(self) -> float:
        return median(result.tokens_per_s for result in self.results)


def race(case: Case, args: argparse.Namespace, wide: bool) -> list[Record]:
    """The contenders take turns, so that a machine's drift touches all alike."""
    records = [
        Record(contender)
        for contender in contenders(case, tuple(args.overrides))
        if re.search(args.contenders, contender.name) and not (wide and contender.fp8)
    ]
    rounds = args.rounds or (1 if case.gpu else 3)
    preloaded = wide and not case.gpu  # a process that has touched CUDA cannot fork
    with tempfile.TemporaryDirectory() as caches:

        def run(i: int, case: Case) -> Result | None:
            outcome = measure(records[i].contender, case, Path(caches, str(i)), args.log, preloaded)
            if isinstance(outcome, str):
                records[i].absence = outcome
                return None
            records[i].first_steps.append(outcome[1])
            return outcome[0]

        for _ in range(rounds):
            for i, record in enumerate(records):
                if not record.absence and (result := run(i, case)):
                    record.results.append(result)
        for i, record in enumerate(records):
            if rounds == 1 and not wide and record.contender.ours and not record.absence:
                run(i, replace(case, warmup=1, steps=1))
    return records


def headline_table(case: Case, args: argparse.Namespace) -> None:
    print(f"\n## {case}\n")
    print("| Set-up | Tokens/s | Default Stretto / this | Peak GiB | First step, s: cold / warm |")
    print("|---|--:|--:|--:|--:|")
    ours: dict[bool, float] = {}  # tokens/s, without and with fp8
    for record in race(case, args, wide=False):
        contender = record.contender
        if record.absence:
            print(f"| {contender.name} | {record.absence} | | | |")
            continue
        if contender.ours:
            ours.setdefault(contender.fp8, record.rate)
        gain = f"{ours[contender.fp8] / record.rate:.2f}" if contender.fp8 in ours else ""
        memory = max(result.memory_gib for result in record.results)
        first = " / ".join(f"{seconds:.1f}" for seconds in record.first_steps[:2])
        print(f"| {contender.name} | {record.rate:,.0f} | {gain} | {memory:.1f} | {first} |", flush=True)


def _fastest(rates: dict[str, float]) -> tuple[float, str]:
    return max(((rate, name) for name, rate in rates.items()), default=(math.nan, "none"))


def wide_table(rows: list[Case], args: argparse.Namespace) -> None:
    print("\n## Other shapes and tasks, in tokens/s\n")
    ratios = "Best / best | Default / best | Default / eager | Without oneDNN / eager"
    print(f"| Model | Task | Best Stretto | Best peer | {ratios} |\n|---|---|--:|--:|--:|--:|--:|--:|")
    notes: set[str] = set()
    for case in rows:
        records = race(case, args, wide=True)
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


def main() -> None:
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
    args = parser.parse_args()
    args.log.parent.mkdir(parents=True, exist_ok=True)

    def chosen(every: list[Case]) -> list[Case]:
        return [case for case in every if re.search(args.cases, f"{case.name}, {case.task}")]

    gpu = args.device == "cuda"
    where = torch.cuda.get_device_name() if gpu else f"{torch.get_num_threads()} CPU threads, in fp32"
    print(f"On {where}, with torch {torch.__version__}. Speed-ups compare equal precisions.")
    print(f"Memory is {'that of tensors' if gpu else 'the whole process'}. The first step includes imports.")
    for case in chosen(cases.headline(args.device)):
        headline_table(case, args)
    if rows := chosen(cases.wide(args.device)):
        wide_table(rows, args)


if __name__ == "__main__":
    main()
