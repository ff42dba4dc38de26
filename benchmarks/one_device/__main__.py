"""Whole steps on one device: Stretto beside transformers and torchtitan, each in a fresh process.

A GPU runs bf16 at full size; a CPU runs fp32, scaled down. The optional peers are liger-kernel, torchao,
torchtitan==0.2.2 and flash-attn. Further arguments, such as train.recompute=cheap, go to stretto.train.
"""

import argparse
import re
import tempfile
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.one_device import cases
from benchmarks.one_device.cases import Case
from benchmarks.one_device.contenders import contenders, measure


def headline_table(case: Case, args: argparse.Namespace) -> None:
    print(f"\n## {case}\n")
    print("| Set-up | Tokens/s | Stretto's speed-up | Peak GiB | First step, s |\n|---|--:|--:|--:|--:|")
    ours: dict[bool, float] = {}  # tokens/s, without and with fp8
    for contender in contenders(case, tuple(args.overrides)):
        if not re.search(args.contenders, contender.name):
            continue
        with tempfile.TemporaryDirectory() as cache:
            outcome = measure(contender, case, Path(cache), args.log)
            if isinstance(outcome, str):
                print(f"| {contender.name} | {outcome} | | | |", flush=True)
                continue
            result, seconds = outcome
            first = f"{seconds:.1f}"
            if contender.ours:
                ours[contender.fp8] = result.tokens_per_s
            if contender.ours and case.gpu:  # once more, now that its kernels are cached
                warm = measure(contender, replace(case, warmup=1, steps=1), Path(cache), args.log)
                first += f" cold, {warm if isinstance(warm, str) else f'{warm[1]:.1f}'} warm"
        rate = result.tokens_per_s
        gain = f"{ours[contender.fp8] / rate:.2f}" if contender.fp8 in ours and not contender.ours else ""
        print(f"| {contender.name} | {rate:,.0f} | {gain} | {result.memory_gib:.1f} | {first} |", flush=True)


def wide_table(rows: list[Case], args: argparse.Namespace) -> None:
    print("\n## Other shapes and tasks, in tokens/s\n")
    print("| Model | Task | Stretto | Best peer | Speed-up | Best peer's set-up |\n|---|---|--:|--:|--:|---|")
    notes: dict[str, None] = {}
    for case in rows:
        rates = {}
        for contender in contenders(case, tuple(args.overrides)):
            if contender.fp8 or not re.search(args.contenders, contender.name):
                continue
            if contender.options.get("compiled") and not (case.gpu or args.compile_wide):
                notes[f"{contender.name}: skipped on a CPU without --compile-wide"] = None
                continue
            with tempfile.TemporaryDirectory() as cache:  # a process that has touched CUDA cannot fork
                outcome = measure(contender, case, Path(cache), args.log, preloaded=not case.gpu)
            if isinstance(outcome, str):
                where = f" on {case.name}, {case.task}" if outcome.startswith("failed") else ""
                notes[f"{contender.name}{where}: {outcome}"] = None
            else:
                rates[contender.name] = outcome[0].tokens_per_s
        ours = rates.pop("Stretto", float("nan"))
        name, best = max(rates.items(), key=lambda item: item[1], default=("none", float("nan")))
        model = case if case.task == "training" else ""
        print(
            f"| {model} | {case.task} | {ours:,.0f} | {best:,.0f} | {ours / best:.2f} | {name} |", flush=True
        )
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
    parser.add_argument(
        "--compile-wide", action="store_true", help="compile peers in the last table on a CPU too"
    )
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
