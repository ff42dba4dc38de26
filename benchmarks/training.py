"""`stretto.train` as a function, so that one set of ranks can run many jobs in turns."""

import contextlib
import json
import sys
import tempfile
from pathlib import Path
from typing import TextIO

import torch.distributed as dist

from stretto.comm.mesh import gather
from stretto.train import command


def train(overrides: str, output: TextIO | None = None) -> list[dict[str, float]]:
    """Run a fresh job on all ranks of this machine's world, and return the lines of its metrics.jsonl."""
    # It prints to `output` or to standard error. Standard output is kept for the benchmark's tables.
    with tempfile.TemporaryDirectory() as own, contextlib.redirect_stdout(output or sys.stderr):
        folder = Path(gather(own, dist.group.WORLD)[0])
        quiet = ["log.tensorboard=false", "log.sample_tokens=0"]
        command([*overrides.split(), *quiet, f"run_dir={folder}"])
        dist.barrier()
        records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        dist.barrier()
    return records
