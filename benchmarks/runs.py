"""For the scripts that interrupt training: a small job, and ways to watch it and compare its results."""

import json
import sys
import time
from pathlib import Path

import torch

from stretto.training.checkpoint import read_weights

LAUNCH = Path(__file__).parents[1] / "launch"
ENVIRONMENT = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
JOB = [
    "device=cpu",
    "parallel.tp=2",
    "parallel.slices=2",  # auto may choose differently from run to run, which changes rounding
    "model.dropout=0.1",
    "data.seq_len=32",
    "train.global_batch=4",
    "checkpoint.every=3",
    "log.sample_tokens=0",
    "log.tensorboard=false",
]


def wait_until(condition, *jobs, seconds=300):
    """Poll until `condition()` gives something, while all the `jobs` run."""
    end = time.monotonic() + seconds
    while not (result := condition()):
        if time.monotonic() > end or any(job.poll() is not None for job in jobs):
            raise RuntimeError("The job ended or stalled before the awaited moment.")
        time.sleep(0.002)
    return result


def metrics(run_dir):
    """The whole lines of metrics.jsonl."""
    path = Path(run_dir, "metrics.jsonl")
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def same_result(run_dir, other):
    """Whether two runs logged the same steps with the same losses, and ended with bit-equal weights."""
    curves = [[(line["step"], line["loss"]) for line in metrics(folder)] for folder in (run_dir, other)]
    first, second = read_weights(run_dir), read_weights(other)
    names = [key.removeprefix("weights/") for key in first.index if key.startswith("weights/")]
    return curves[0] == curves[1] and all(torch.equal(first.read(name), second.read(name)) for name in names)
