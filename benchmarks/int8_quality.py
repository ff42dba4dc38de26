"""What the int8 wire costs in quality, against the exact wire, both in bf16. Starts its own ranks.

gradients: a pretrained model's gradient error against fp32, on English and on Python.
training:  validation loss on the installed Python's own sources, with paired seeds.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torch import Tensor

from benchmarks.tables import table
from benchmarks.training import train
from stretto.data import load_tokenizer
from stretto.hf import GPT
from stretto.nn import shards
from stretto.training.faults import leave

WIRES = ("exact", "int8")
COLOURS = {"exact": "#0072B2", "int8": "#D55E00"}
JOB = (
    "model=tiny model.hidden_size=128 model.layers=4 model.heads=4 model.ffn_size=384 optim.lr=2e-3 "
    "optim.warmup=30 data.seq_len=128 train.global_batch=16 train.micro_batch=16 train.precision=bf16 "
    "parallel.slices=2 checkpoint.every=0"
)
Runs = dict[str, list[list[dict[str, float]]]]  # by wire, then by seed: a run's metrics


def sources() -> list[str]:
    """The top-level modules of the standard library."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return [file.read_text(encoding="utf-8") for file in files]


def texts(count: int) -> list[str]:
    """English and Python in turn, each from the middle of a long text, away from licences and imports."""
    english, code = (sorted(kind, key=len, reverse=True) for kind in (topics.values(), sources()))
    longest = [text for pair in zip(english, code, strict=False) for text in pair][:count]
    return [text[len(text) // 2 :][:10_000] for text in longest]


def gradients(model: GPT, ids: Tensor) -> list[Tensor]:
    """This rank's gradients, leaving out those that another rank counts."""
    model.zero_grad()
    model.loss(ids, ids).backward()
    return [shard.parameter.grad for shard in shards(model) if shard.owner]


def distance(found: list[Tensor], expected: list[Tensor]) -> float:
    """Relative, by the norm over the whole model."""
    pairs = zip(found, expected, strict=True)
    squares = torch.tensor([[(a - b).square().sum(), b.square().sum()] for a, b in pairs]).sum(0)
    dist.all_reduce(squares)
    return (squares[0] / squares[1]).sqrt().item()


def gradient_errors(options: argparse.Namespace) -> str:
    tokenizer = load_tokenizer(options.model)
    reference, model = (
        GPT.from_pretrained(options.model, group=dist.group.WORLD, dtype=dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    errors: dict[str, list[float]] = {wire: [] for wire in WIRES}
    for text in texts(options.texts):
        ids = torch.tensor(tokenizer.encode(text)[: options.length], dtype=torch.int64)[None]
        expected = gradients(reference, ids)
        for wire in WIRES:
            model.decoder.wire = wire
            errors[wire].append(distance(gradients(model, ids), expected))
    exact, int8 = (statistics.mean(errors[wire]) for wire in WIRES)
    rows = [[wire, *(f"{f(errors[wire]):.4f}" for f in (statistics.mean, min, max))] for wire in WIRES]
    return (
        f"{options.model} in bf16 at TP {options.tp}, {options.texts} texts of {options.length} tokens: "
        f"int8's mean gradient error against fp32 is {int8 / exact:.2f}x the exact wire's.\n\n"
        + table(["wire", "mean", "least", "most"], rows)
    )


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
    for seed, pair in enumerate(zip(runs["exact"], runs["int8"], strict=True)):
        curves = [{r["step"]: r["valid_loss"] for r in records if "valid_loss" in r} for records in pair]
        for wire, curve, line in zip(WIRES, curves, ("-", "--"), strict=True):
            label = None if seed else wire
            losses.plot(
                list(curve), list(curve.values()), line, color=COLOURS[wire], linewidth=1, label=label
            )
        exact, int8 = curves
        gaps.plot(
            list(exact), [100 * (int8[step] / exact[step] - 1) for step in exact], ".-", label=f"seed {seed}"
        )
    gaps.axhline(0, color="0.6", linewidth=0.8, zorder=0)
    for axes, label in ((losses, "Validation loss"), (gaps, "int8 against exact, %")):
        axes.set(xlabel="Step", ylabel=label)
        axes.legend(frameon=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=150)


def training_losses(options: argparse.Namespace) -> str:
    runs: Runs = {wire: [] for wire in WIRES}
    with tempfile.TemporaryDirectory() as folder:
        job = (
            f"{JOB} {write_corpus(Path(folder))} device=cpu parallel.tp={options.tp} "
            f"train.steps={options.steps} train.validate_every={max(options.steps // 8, 1)}"
        )
        for seed in range(options.seeds):
            for wire in WIRES:
                runs[wire].append(train(f"{job} train.seed={seed} parallel.wire={wire}"))
    if dist.get_rank() == 0:
        options.out.parent.mkdir(parents=True, exist_ok=True)
        options.out.write_text(json.dumps(runs) + "\n")
        plot(runs, options.out.with_suffix(".png"))
    exact, int8 = ([records[-1]["valid_loss"] for records in runs[wire]] for wire in WIRES)
    finals = [
        *zip(range(options.seeds), exact, int8, strict=True),
        ("mean", *map(statistics.mean, (exact, int8))),
    ]
    rows = [[seed, f"{a:.4f}", f"{b:.4f}", f"{b / a - 1:+.2%}"] for seed, a, b in finals]
    title = f"Validation loss after {options.steps} steps at TP {options.tp}"
    return f"{title}\n\n{table(['seed', 'exact', 'int8', 'difference'], rows)}"


PARTS = {"gradients": gradient_errors, "training": training_losses}


def parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--tp", type=int, default=2)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--texts", type=int, default=16)
    parser.add_argument("--length", type=int, default=256, help="tokens of each text")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument(
        "--out", type=Path, default=Path("runs/benchmarks/int8.json"), help="and its plot, as .png"
    )
    return parser.parse_args(arguments)


def main(arguments: list[str]) -> None:
    options = parse(arguments)
    if "RANK" not in os.environ:
        launch = f"-m torch.distributed.run --standalone --nproc-per-node {options.tp} -m --"
        sys.exit(subprocess.call([sys.executable, *launch.split(), "benchmarks.int8_quality", *arguments]))
    dist.init_process_group("gloo")
    options.tp = dist.get_world_size()
    for part in options.parts:
        text = PARTS[part](options)
        if dist.get_rank() == 0:
            print(f"{text}\n", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1:])
    leave()
