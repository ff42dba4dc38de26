"""Stretto: training through the `stretto.train` command, the rest through the public model."""

import json
import runpy
import statistics
import sys
import threading
import time
from itertools import islice
from pathlib import Path
from unittest import mock

import torch

from benchmarks.one_device import data
from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Clock, Result
from stretto.data import Batch, Loader, load_tokenizer, prepare


def run(
    case: Case, folder: Path, overrides: tuple[str, ...] = (), compiled: bool = False, onednn: bool = True
) -> Result:
    torch.backends.mkldnn.enabled = onednn
    if case.task in ("training", "chat"):
        return train(case, folder, (*overrides, "train.compile=true") if compiled else overrides)
    return infer(case, compiled or case.gpu)


def train(case: Case, folder: Path, overrides: tuple[str, ...]) -> Result:
    source = data.write_files(case, folder)
    sys.argv[1:] = [
        *case.overrides,
        *(f"data.{key}={getattr(source, key) or 'null'}" for key in ("train", "tokenizer", "cache_dir")),
        f"train.steps={case.warmup + case.steps}",
        f"lora.rank={case.lora_rank}",
        f"run_dir={folder / 'run'}",
        "train.recompute=none",  # as the peers
        "train.seed=0",
        "log.sample_tokens=0",
        *overrides,
    ]
    metrics, first_line_at = folder / "run" / "metrics.jsonl", []

    def watch() -> None:
        while not (metrics.exists() and metrics.stat().st_size):
            time.sleep(0.02)
        first_line_at.append(time.time())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    # The last step's checkpoint is not timed, and for Llama it would be 15 GB.
    with mock.patch("stretto.training.checkpoint.Checkpoints.save"):
        runpy.run_module("stretto.train", run_name="__main__")
    records = [json.loads(line) for line in metrics.read_text().splitlines()][case.warmup :]
    watcher.join()
    # Weighted by each step's real tokens, this is all tokens over all seconds, as for the peers.
    rows = prepare(source, load_tokenizer(source.tokenizer), progress=False)
    steps = Loader(rows, case.rows, case.rows, seed=0, replica=0, replicas=1).steps(case.warmup)
    tokens = [step.tokens for step in islice(steps, len(records))]
    rate = statistics.harmonic_mean([record["tokens_per_s"] for record in records], tokens)
    return Result(rate, records[-1]["memory_gib"], first_line_at[0])


@torch.no_grad()
def infer(case: Case, compiled: bool) -> Result:
    from stretto.comm.mesh import Mesh
    from stretto.hf import GPT
    from stretto.training.validation import scoring

    dtype = torch.bfloat16 if case.gpu else torch.float32
    model, clock = GPT(case.config, device=case.device, dtype=dtype, compiled=compiled).eval(), Clock(case)
    batches = data.batches(case)
    prompts = batches.tolist()
    offsets = torch.arange(case.rows + 1) * case.length
    with scoring(
        model, Mesh(1, case.device), graphs=True
    ) as score:  # as `stretto.evaluate train.compile=true` has it
        for step, ids in enumerate(batches):
            if case.task == "evaluation":
                score(Batch(ids, ids, offsets))
            else:
                list(model.generate(prompts[step], max_new_tokens=1))
            clock.tick(ids.numel())
    return clock.result()
