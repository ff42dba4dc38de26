"""`dry_run=true`: the summary of a job on a cluster that need not exist."""

import os
from contextlib import suppress
from typing import Any

from stretto.comm.mesh import count_replicas
from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.planning.blueprint import position_limit
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.length import Length, asked_length, with_length
from stretto.planning.plan import make_plan, model_options
from stretto.planning.summary import summary
from stretto.runtime.launch import choose_device
from stretto.runtime.progress import announce
from stretto.training.checkpoint import read_newest_manifest
from stretto.training.going_back import planned_start
from stretto.training.inputs import Inputs
from stretto.training.run_folder import DifferentRun

ASSUMED_SEQ_LEN = 2048


def dry_run(config: TrainConfig) -> None:
    """It reads no weights and leaves `run_dir` alone. It reads the data only for what depends on it."""
    hardware = _hardware(config)
    count_replicas(hardware.ranks, config.parallel.tp, config.parallel.pp)  # before a model is cut by them
    saved, details = read_newest_manifest(config.run_dir), {}
    if saved and saved.info["config"]["data"]["train"] == config.data.train:
        start = planned_start(config, saved)
        done, stored = (start.step, start.info) if start else (0, saved.info)
        resumes = f"after step {done:,}" if done else "from the beginning"
        with suppress(DifferentRun):
            announce(_summary(config, hardware, done, stored, {"resumes": resumes}))
            return
    if saved:
        details["note"] = "run_dir holds a run with another model or other data; this plans a new one"
    announce(_summary(config, hardware, 0, None, details))


def _summary(
    config: TrainConfig, hardware: Hardware, done: int, stored: dict[str, Any] | None, details: dict[str, str]
) -> str:
    inputs, length, tp = Inputs(config, stored), None, config.parallel.tp
    steps, _ = asked_length(config, stored)
    if steps is None or inputs.config.data.seq_len is None:
        try:
            length = Length.of(config, len(inputs.rows()), done, stored)
            steps, details["data"] = length.steps, inputs.rows().summary()
        except StrettoError as error:
            details["data"] = f"not read: {error}"
            if inputs.config.data.seq_len is None:
                inputs.set_seq_len(min(ASSUMED_SEQ_LEN, position_limit(config.model)))
                details["data"] += f"\nassuming data.seq_len={inputs.config.data.seq_len}"
    blueprint = inputs.blueprint()
    config = with_length(inputs.config, steps, stored=stored) if steps else inputs.config
    model = ModelFacts.of(blueprint, tp)
    plan = make_plan(config, model, hardware)
    # The model refuses here what it would refuse in a real run.
    blueprint.build_on_meta(tp, **model_options(config, model, plan))
    return summary(config, model, plan, details, length)


def _hardware(config: TrainConfig) -> Hardware:
    cluster = config.cluster
    ranks = cluster.ranks or int(os.environ.get("WORLD_SIZE", config.parallel.pp * config.parallel.tp))
    if cluster.gpu_gib is not None:
        return Hardware.described(ranks, cluster.gpu_gib)
    if config.device == "cuda" and choose_device("auto").type != "cuda":
        raise StrettoError("There is no GPU here to plan for. Give its memory, as in cluster.gpu_gib=80.")
    return Hardware.of(choose_device(config.device), ranks)
