"""`stretto.check`: every check that this machine and this job allow."""

import contextlib
from dataclasses import replace
from datetime import timedelta

from stretto.checking import checks, machine
from stretto.checking.checker import START_UP, Checker, Row
from stretto.checking.isolation import Failed, Workers
from stretto.checking.job import Job
from stretto.checking.report import report
from stretto.comm.mesh import Mesh, gather, on_first_rank
from stretto.config import TrainConfig
from stretto.hf import Pretrained
from stretto.hf import config as hf_config
from stretto.planning.adaptation import choose_modules
from stretto.planning.blueprint import Blueprint, position_limit, tokenizer_of
from stretto.planning.hardware import Hardware
from stretto.planning.overrides import overridden
from stretto.runtime.progress import announce
from stretto.training.dry_run import ASSUMED_SEQ_LEN


def survey(config: TrainConfig) -> list[Row]:
    """Print the report. This process never starts CUDA, so it outlives whatever the GPU does."""
    parallel = config.parallel
    with (
        Mesh(parallel.least_tp, "cpu", timedelta(seconds=parallel.timeout), parallel.least_pp) as mesh,
        contextlib.closing(Workers(config, mesh.control)) as workers,
    ):
        config, blueprint = describe(config)
        machines, job = gather(machine.software(), mesh.control), None
        try:
            hardware, devices = zip(*workers.start(), strict=True)
        except Failed as failed:
            rows = [Row(START_UP, "FAILED", str(failed))]
        else:
            machines = [software | each for software, each in zip(machines, devices, strict=True)]
            weakest = replace(Hardware.weakest(list(hardware)), node_size=Hardware.survey(mesh).node_size)
            job = on_first_rank(mesh, lambda: Job.of(config, blueprint, weakest))
            checker = Checker(job, workers, progress=True)
            checker.run((*checks.KERNELS, *checks.TRANSFERS))
            checker.climb(checks.LADDER, checks.INGREDIENTS)
            rows = checker.rows
        announce(report(machines, job, rows))
    return rows


def describe(config: TrainConfig) -> tuple[TrainConfig, Blueprint]:
    """The job's model and row length, without reading weights or data."""
    length = config.data.seq_len or min(ASSUMED_SEQ_LEN, position_limit(config.model))
    config = overridden(config, {"data.seq_len": length})
    return config, _blueprint(config)


def _blueprint(config: TrainConfig) -> Blueprint:
    if not config.model.pretrained:
        return Blueprint.of(config, tokenizer_of(config))
    # Training would also read the tokenizer, and some weights to choose rows for LoRA.
    base = Pretrained(config.model.pretrained)
    shape = hf_config.overridden(base.family, base.config, config.model.given(), "model.")
    return Blueprint(shape, lora=choose_modules(config, shape, base) if config.lora.rank else None)
