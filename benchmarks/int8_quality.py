"""What the int8 wire costs in quality, against the exact wire, both in bf16. Starts its own ranks.

gradients: a pretrained model's gradient error against fp32, on English and on Python.
training:  validation loss on the installed Python's own sources, with paired seeds.
"""

import argparse
import os
import statistics
import subprocess
import sys
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from torch import Tensor

from benchmarks import quality
from benchmarks.tables import table
from stretto.data import load_tokenizer
from stretto.hf import GPT
from stretto.nn import shards
from stretto.runtime.faults import leave

WIRES = ("exact", "int8")


def texts(count: int) -> list[str]:
    """English and Python in turn, each from the middle of a long text, away from licences and imports."""
    english, code = (sorted(kind, key=len, reverse=True) for kind in (topics.values(), quality.sources()))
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


def training_losses(options: argparse.Namespace) -> str:
    job = f"{quality.SMALL} train.precision=bf16 parallel.tp={options.tp} parallel.slices=2"
    return quality.compare(job, "parallel.wire", WIRES, options)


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
    quality.add_options(parser, "int8", steps=400)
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
