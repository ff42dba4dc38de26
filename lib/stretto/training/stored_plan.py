"""`plan.json`: the layout that a run has, so that a resume on the same hardware keeps it."""

import json
import math
from dataclasses import asdict
from pathlib import Path
from typing import Any, NamedTuple

from stretto.config import SETTINGS, TrainConfig
from stretto.data import split_into_micro_batches
from stretto.planning.hardware import Hardware
from stretto.planning.layout import Layout, asked_keys
from stretto.planning.precision import precision_on
from stretto.planning.rates import Rates
from stretto.planning.search import Choice
from stretto.training.run_folder import PLAN, write_json

SAME_MEMORY = 0.05  # what a driver or a process takes of it varies by less than this share


class StoredPlan(NamedTuple):
    overrides: dict[str, Any] | None = None  # that ask for its layout
    rates: Rates | None = None  # that it was made for


def store_plan(config: TrainConfig, choice: Choice) -> None:
    plan = choice.plan
    write_json(Path(config.run_dir, SETTINGS), asdict(config))
    stored = {
        "slices": plan.slices,
        "layout": plan.layout._asdict(),
        "conditions": _conditions(config, plan.hardware),
        "memory": plan.hardware.memory,
        "rates": asdict(choice.rates),
    }
    write_json(Path(config.run_dir, PLAN), stored)


def stored_plan(config: TrainConfig, hardware: Hardware) -> StoredPlan:
    """Empty if the run's plan was made for other hardware, or for other keys."""
    path = Path(config.run_dir, PLAN)
    if not path.exists():
        return StoredPlan()
    stored = json.loads(path.read_bytes())
    if "conditions" not in stored:
        return StoredPlan(_of_first_releases(stored, config, hardware))
    has_same_memory = math.isclose(stored["memory"], hardware.memory, rel_tol=SAME_MEMORY)
    if not has_same_memory or stored["conditions"] != _conditions(config, hardware):
        return StoredPlan()
    return StoredPlan(Layout(**stored["layout"]).overrides(), Rates.from_json(stored["rates"]))


def _conditions(config: TrainConfig, hardware: Hardware) -> dict[str, Any]:
    return asked_keys(config) | {
        "train.global_batch": config.train.global_batch,
        "train.sparse_embedding": config.train.sparse_embedding,
        "parallel.offload": config.parallel.offload,
        "parallel.wire": config.parallel.wire,
        "precision": precision_on(hardware, config.train),
        "device": hardware.device,
        "capability": list(hardware.capability or ()),
        "ranks": hardware.ranks,
        "ranks_per_node": hardware.per_node,
    }


def _of_first_releases(
    stored: dict[str, Any], config: TrainConfig, hardware: Hardware
) -> dict[str, Any] | None:
    """They stored no rates, and not which keys were given. The layout stands unless a key contradicts it."""
    before, train = stored["layout"], config.train
    # Some stored the limit on a micro-batch's rows, and not the size that it led to.
    rows, asked_rows = (
        split_into_micro_batches(train.global_batch, limit, before["replicas"])[0]
        for limit in (before["micro_batch"], train.micro_batch)
    )
    now = {
        "device": hardware.device,
        "replicas": hardware.ranks / before["tp"],
        "offload": config.parallel.offload,
        "wire": config.parallel.wire,
        "precision": precision_on(hardware, train),
        "slices": config.parallel.slices,
    }
    layout = Layout(
        1, before["tp"], before["replicas"], before["zero"], before["recompute"], rows, stored["slices"], 1
    )
    asked, overrides = asked_keys(config) | {"train.micro_batch": asked_rows}, layout.overrides()
    is_same = all(before[key] == value for key, value in now.items())
    is_same &= all(asked[key] in ("auto", value) for key, value in overrides.items())
    return overrides if is_same and not (train.sparse_embedding and layout.zero) else None
