"""What to change in a job that does not fit its devices."""

import itertools
from collections.abc import Collection
from typing import Any

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.planning.estimate import fits
from stretto.planning.facts import ModelFacts
from stretto.planning.overrides import overridden
from stretto.planning.pipeline import has_room
from stretto.planning.plan import Plan, is_staged, outline
from stretto.planning.rates import Rates

RANKS_IN_A_NODE = 8  # no advice takes tensor parallelism further


def remedy(
    config: TrainConfig, model: ModelFacts, plan: Plan, fixed: Collection[str] = ()
) -> dict[str, Any] | None:
    """The overrides of the nearest job that fits the same hardware, if any. They leave `fixed` keys alone."""
    assert config.data.seq_len
    hardware, models = plan.hardware, {plan.tp: model}
    for overrides in _changes(config, model, plan, fixed):
        other = overridden(config, overrides)
        tp = other.parallel.tp
        try:
            if tp not in models:
                models[tp] = ModelFacts.of(model.blueprint, tp)
            other_plan = outline(other, models[tp], hardware)
            if is_staged(other):
                has_fit = has_room(other, models[tp], other_plan, Rates.assumed(hardware.device))
            else:
                has_fit = fits(models[tp], other_plan, config.data.seq_len)
        except StrettoError:
            continue  # a job that would be refused is no remedy
        if has_fit:
            return dict(sorted(overrides.items()))
    return None


def _changes(
    config: TrainConfig, model: ModelFacts, plan: Plan, fixed: Collection[str]
) -> list[dict[str, Any]]:
    """All overrides that may save memory, from those that cost the least speed."""
    ranks, most = plan.hardware.ranks, config.train.micro_batch
    recomputations = ["full", "slice"] if "recompute" in model.options else ["slice"]
    # Later choices cost less speed, so they vary first. Each list starts with the job's present value.
    choices: dict[str, list[Any]] = {
        "parallel.offload": [plan.offload, not plan.offload],
        "parallel.zero": [*range(plan.zero, 4), min(plan.zero, 1)],
        "parallel.tp": [plan.tp, *(tp for tp in range(plan.tp, RANKS_IN_A_NODE + 1) if ranks % tp == 0)],
        "parallel.pp": [plan.pp, *(pp for pp in range(plan.pp, len(model.parts) + 1) if ranks % pp == 0)],
        "train.recompute": [plan.recompute, *recomputations],
        "parallel.slices": [config.parallel.slices, "auto"],
        "train.micro_batch": [most >> halvings for halvings in range(most.bit_length())],
    }
    allowed = (values[:1] if key in fixed else dict.fromkeys(values) for key, values in choices.items())
    jobs = (dict(zip(choices, values, strict=True)) for values in itertools.product(*allowed))
    changes = [{key: new for key, new in job.items() if new != choices[key][0]} for job in jobs]
    # Either kind of recomputation costs a second forward pass, which is more than any layout does.
    changes.sort(key=lambda change: (change.get("parallel.offload", False), "train.recompute" in change))
    return [change for change in changes if _is_worth_trying(config, plan, change)]


def _is_worth_trying(config: TrainConfig, plan: Plan, change: dict[str, Any]) -> bool:
    other = overridden(config, change)
    if not is_staged(other):
        # Without stages, slices save no memory, and there is no reason to leave DeepSpeed.
        lowers_zero = change.get("parallel.zero", plan.zero) < plan.zero
        drops_offload = plan.offload and not other.parallel.offload
        return not (lowers_zero or drops_offload or "parallel.slices" in change)
    if other.parallel.pp > 1 and change.get("train.recompute") == "full":
        return False  # recomputing slices takes as long there, and saves more
    return other.parallel.slices != "auto" or "train.micro_batch" not in change  # auto lowers it itself
