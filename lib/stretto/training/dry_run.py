"""`dry_run=true`: the summary of a job on a cluster that need not exist."""

import os
from contextlib import suppress
from dataclasses import asdict, replace
from typing import Any

from stretto.config import TrainConfig
from stretto.config.cluster import TFLOPS, ClusterConfig, usual_node
from stretto.errors import StrettoError
from stretto.hf import Pretrained, files
from stretto.hf.config import overridden
from stretto.models.config import GPTConfig
from stretto.planning.adaptation import choose_modules
from stretto.planning.blueprint import position_limit
from stretto.planning.hardware import Hardware
from stretto.planning.length import Length, asked_length, with_length
from stretto.planning.measuring import measure_device
from stretto.planning.plan import model_options
from stretto.planning.rates import Rates
from stretto.planning.search import choose_in
from stretto.planning.space import Space
from stretto.planning.summary import summary
from stretto.runtime.launch import choose_device
from stretto.runtime.progress import announce
from stretto.training.checkpoint import read_newest_manifest
from stretto.training.going_back import planned_start
from stretto.training.inputs import Inputs
from stretto.training.run_folder import DifferentRun
from stretto.training.stored_plan import StoredPlan, stored_plan

ASSUMED_SEQ_LEN = 2048


def dry_run(config: TrainConfig) -> None:
    """It reads no weights and leaves `run_dir` alone. It reads the data only for what depends on it."""
    hardware = _hardware(config)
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
    bare = _bare_base(config)
    if bare:
        details["shape"] = f"from the config.json of {config.model.pretrained}, which has no tokenizer"
    inputs, length = Inputs(_as_new_model(config, bare) if bare else config, stored), None
    steps, _ = asked_length(config, stored)
    if steps is None or inputs.config.data.seq_len is None:
        try:
            if bare and config.data.train:
                raise StrettoError("there is no tokenizer. Set data.tokenizer, or give train.steps.")
            length = Length.of(config, len(inputs.rows()), done, stored)
            steps, details["data"] = length.steps, inputs.rows().summary()
        except StrettoError as error:
            details["data"] = f"not read: {error}"
            if inputs.config.data.seq_len is None:
                inputs.set_seq_len(min(ASSUMED_SEQ_LEN, position_limit(config.model)))
                details["data"] += f"\nassuming data.seq_len={inputs.config.data.seq_len}"
    blueprint = inputs.blueprint()
    if bare and config.lora.rank:  # by its own family's names, although another may have the same shape
        blueprint = replace(blueprint, lora=choose_modules(config, blueprint.architecture, bare))
    config = with_length(inputs.config, steps, stored=stored) if steps else inputs.config
    space, is_described = (
        Space(config, blueprint, hardware),
        replace(config.cluster, ranks=None) != ClusterConfig(),
    )
    kept, measured = stored_plan(config, hardware) if stored and not is_described else StoredPlan()
    rates = measured or _rates(config, blueprint.architecture, hardware)
    if not measured:
        details["assumed"] = _assumed(config, hardware, rates)
    if length:
        rates = rates.for_rows(inputs.rows())
    choice = choose_in(space, rates, kept)
    # The model refuses here what it would refuse in a real run.
    blueprint.build_on_meta(choice.plan.tp, **model_options(config, choice.model, choice.plan))
    return summary(config, choice, details, length)


def _bare_base(config: TrainConfig) -> Pretrained | None:
    """The pretrained model, if all that there is of it is its config.json."""
    model = config.model
    if not model.pretrained or config.data.tokenizer or model._target_:
        return None
    base = Pretrained(model.pretrained)
    return None if base.adapter or files.has_tokenizer(base.folder) else base


def _as_new_model(config: TrainConfig, base: Pretrained) -> TrainConfig:
    """The same job on a new model of that shape, without the `lora` keys that name parts of `base`."""
    shape = overridden(base.family, base.config, config.model.given(), "model.")
    model = replace(config.model, pretrained=None, **asdict(shape))
    return replace(config, model=model, lora=replace(config.lora, targets=None, also_train=None, tokens=None))


def _hardware(config: TrainConfig) -> Hardware:
    cluster, launched = config.cluster, os.environ.get
    ranks = cluster.ranks or int(launched("WORLD_SIZE", config.parallel.least_ranks))
    launched_here = None if cluster.ranks else int(launched("LOCAL_WORLD_SIZE", 0))
    per_node = cluster.gpus_per_node or launched_here or usual_node(ranks)
    if cluster.gpu_gib is not None:
        return Hardware.described(ranks, cluster.gpu_gib, per_node)
    if (config.device == "cuda" or cluster.tflops) and choose_device("auto").type != "cuda":
        raise StrettoError("There is no GPU here to plan for. Give its memory, as in cluster.gpu_gib=80.")
    return replace(Hardware.of(choose_device(config.device), ranks), node_size=per_node)


def _rates(config: TrainConfig, shape: GPTConfig, hardware: Hardware) -> Rates:
    """This machine's device is timed, unless another is described. A dry run joins no ranks to time links."""
    cluster = config.cluster
    if cluster.gpu_gib or cluster.tflops:
        rates = Rates.assumed(hardware.device, cluster.tflops)
    else:
        rates = measure_device(config, shape, hardware, choose_device(config.device))
    return rates.with_links(cluster.bus_gbs, cluster.network_gbs)


def _assumed(config: TrainConfig, hardware: Hardware, rates: Rates) -> str:
    """The keys that matter here and were not given."""
    cluster, has_network = config.cluster, hardware.nodes > 1
    values = {
        "gpus_per_node": has_network and cluster.ranks and hardware.per_node,
        "tflops": cluster.gpu_gib and TFLOPS,
        "bus_gbs": hardware.per_node > 1 and rates.bus.rate / 1e9,
        "network_gbs": has_network and rates.network.rate / 1e9,
    }
    return " ".join(
        f"cluster.{key}={value:g}" for key, value in values.items() if value and getattr(cluster, key) is None
    )
