"""torchtitan 0.2.2's own trainer, compiled and without recomputation. Its head is always untied."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torchtitan.config import JobConfig
from torchtitan.models.llama3 import TransformerModelArgs, get_train_spec
from torchtitan.protocols.train_spec import register_train_spec
from torchtitan.train import Trainer

from benchmarks.one_device import data
from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Clock, Result


def run(case: Case, folder: Path, fp8: bool = False) -> Result:
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1", MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
    _register(case)
    clock = Clock(case)

    class Timed(Trainer):
        def train_step(self, batches: Any) -> None:
            super().train_step(batches)
            clock.tick(case.rows * case.length)

    trainer = Timed(_job(case, folder, fp8))
    trainer.train()
    trainer.close()
    torch.distributed.destroy_process_group()
    return clock.result()


def _register(case: Case) -> None:
    """Its Llama in the case's shape, fed from memory."""
    config = case.config
    shape = TransformerModelArgs(
        dim=config.hidden_size,
        n_layers=config.layers,
        n_heads=config.heads,
        n_kv_heads=config.kv_heads,
        vocab_size=config.vocab_size,
        rope_theta=config.rope_base,
        multiple_of=config.ffn_size,  # it derives the width and rounds that up, here from well below
        ffn_dim_multiplier=0.1,
    )
    batches = [({"input": ids}, ids.roll(-1, 1)) for ids in data.batches(case)]
    spec = replace(
        get_train_spec(),
        model_args={"case": shape},
        build_tokenizer_fn=None,
        build_dataloader_fn=lambda **_: batches,
        state_dict_adapter=None,
    )
    register_train_spec("benchmark", spec)


def _job(case: Case, folder: Path, fp8: bool) -> JobConfig:
    job = JobConfig()
    job.job.dump_folder = str(folder)
    job.model.name, job.model.flavor = "benchmark", "case"
    job.training.local_batch_size, job.training.seq_len = case.rows, case.length
    job.training.steps = case.warmup + case.steps
    job.lr_scheduler.warmup_steps = case.warmup
    job.metrics.log_freq = job.training.steps + 1  # logging waits for the device and resets its peak memory
    job.activation_checkpoint.mode = "none"
    job.compile.enable = True
    if fp8:
        job.model.converters = ["quantize.linear.float8"]
        job.quantize.linear.float8.filter_fqns = ["output", "auto_filter_small_kn"]
    return job
