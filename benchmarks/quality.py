"""Training on the installed Python's own sources under two settings, with paired seeds."""

import argparse
import json
import statistics
import sysconfig
import tempfile
from pathlib import Path

import torch.distributed as dist
from matplotlib.figure import Figure

from benchmarks.tables import table
from benchmarks.training import train

SMALL = (
    "model=tiny model.hidden_size=128 model.layers=4 model.heads=4 model.ffn_size=384 optim.lr=2e-3 "
    "optim.warmup=30 data.seq_len=128 train.global_batch=16 train.micro_batch=16 device=cpu"
)
COLOURS = ("#0072B2", "#D55E00")
type Runs = dict[str, list[list[dict[str, float]]]]  # by setting, then by seed: a run's metrics


def sources() -> list[str]:
    """The top-level modules of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [file.read_text(encoding="utf-8") for file in files]


def write_corpus(folder: Path) -> str:
    """Hold out the start of every tenth module. Returns the overrides that name the files."""
    modules = sources()
    splits = {
        "train": [m for i, m in enumerate(modules) if i % 10],
        "valid": [m[:4000] for m in modules[::10]],
    }
    for split, records in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in records))
    return " ".join(f"data.{split}={folder / split}.jsonl" for split in splits)


def plot(runs: Runs, path: Path) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, gaps = figure.subplots(1, 2)
    for seed, pair in enumerate(zip(*runs.values(), strict=True)):
        curves = [{r["step"]: r["valid_loss"] for r in records if "valid_loss" in r} for records in pair]
        for name, curve, colour, line in zip(runs, curves, COLOURS, ("-", "--"), strict=True):
            label = None if seed else name
            losses.plot(list(curve), list(curve.values()), line, color=colour, linewidth=1, label=label)
        base, other = curves
        gaps.plot(
            list(base), [100 * (other[step] / base[step] - 1) for step in base], ".-", label=f"seed {seed}"
        )
    gaps.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    for axes, label in ((losses, "Validation loss"), (gaps, "{1} against {0}, %".format(*runs))):
        axes.set(xlabel="Step", ylabel=label)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def compare(job: str, key: str, values: tuple[str, str], options: argparse.Namespace) -> str:
    """A table of final validation losses with `key` at each value. The first is the baseline."""
    runs: Runs = {value: [] for value in values}
    with tempfile.TemporaryDirectory() as folder:
        job += (
            f" {write_corpus(Path(folder))} checkpoint.every=0 "
            f"train.steps={options.steps} train.validate_every={max(options.steps // 8, 1)}"
        )
        for seed in range(options.seeds):
            for value in values:
                runs[value].append(train(f"{job} train.seed={seed} {key}={value}"))
    if dist.get_rank() == 0:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(runs) + "\n")
        plot(runs, options.out.with_suffix(".png"))
    losses = [[records[-1]["valid_loss"] for records in seeds] for seeds in runs.values()]
    finals = [*zip(range(options.seeds), *losses, strict=True), ("mean", *map(statistics.mean, losses))]
    rows = [[seed, f"{a:.4f}", f"{b:.4f}", f"{b / a - 1:+.2%}"] for seed, a, b in finals]
    return f"Validation loss after {options.steps} steps\n\n{table(['seed', *values, 'difference'], rows)}"


def add_options(parser: argparse.ArgumentParser, name: str, steps: int) -> None:
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=steps)
    parser.add_argument(
        "--out", type=Path, default=Path(f"runs/benchmarks/{name}.json"), help="and its plot, as .png"
    )
