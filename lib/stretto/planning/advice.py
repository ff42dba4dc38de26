"""What would make a job fit its devices. Each piece of advice is a job for which a layout was found."""

import bisect
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.planning.adaptation import choose_modules
from stretto.planning.blueprint import Blueprint
from stretto.planning.frugal import Frugal
from stretto.planning.hardware import Hardware
from stretto.planning.host_memory import host_memory
from stretto.planning.layout import asked_keys
from stretto.planning.overrides import overridden
from stretto.planning.plan import model_options
from stretto.planning.ranking import rank
from stretto.planning.rates import Rates
from stretto.planning.search import last_resort, planning_rates
from stretto.planning.space import Space

MORE_RANKS = (2, 4, 8, 16, 32, 64)  # times as many
LORA_RANK = 16
SHORTEST_ROW = 128


class Advice(NamedTuple):
    overrides: dict[str, Any]
    ranks: int


def advise(
    config: TrainConfig, blueprint: Blueprint, hardware: Hardware, rates: Rates | None = None
) -> list[Advice]:
    """Other keys for the same job, and more ranks. What changes the job comes last, if no keys help."""
    space, rates = Space(config, blueprint, hardware), rates or Rates.assumed(hardware.device)
    keys, ranks = other_keys(space, rates), hardware.ranks
    more = next((n * ranks for n in MORE_RANKS if _helps(space, rates, {}, n * ranks)), None)
    found = [Advice(keys, ranks)] if keys else []
    found += [Advice({}, more)] if more else []
    other_jobs = () if keys else (_lora(space, rates), _shorter(space, rates))
    return found + [Advice(overrides, ranks) for overrides in other_jobs if overrides]


def has_room(space: Space, rates: Rates) -> bool:
    """If so, the layout that is chosen fits."""
    found, on_host = Frugal(space, planning_rates(space, rates)).fitting(), space.hardware.host_memory
    if found and found.plan.offload and on_host:
        return sum(host_memory(found.model, found.plan).values()) <= on_host
    return found is not None


def other_keys(space: Space, rates: Rates, fixed: Collection[str] = ()) -> dict[str, Any] | None:
    """Few overrides with which the same job fits the same devices. They leave the `fixed` keys alone."""
    asked = asked_keys(space.config)
    freed = {key: "auto" for key, value in asked.items() if value != "auto" and key != "train.micro_batch"}
    # Offload is slow and never chosen, and it rules pipelines out.
    for offload in (False, True):
        changes = freed | ({"parallel.offload": offload} if offload != space.config.parallel.offload else {})
        changes = {key: value for key, value in changes.items() if key not in fixed}
        if not space.is_open:
            changes |= _for_own_class(space, rates, changes, fixed)
        if changes and _helps(space, rates, changes):
            for key in list(changes):
                others = {name: value for name, value in changes.items() if name != key}
                changes = others if others and _helps(space, rates, others) else changes
            return changes
    return None


def _for_own_class(
    space: Space, rates: Rates, changes: dict[str, Any], fixed: Collection[str]
) -> dict[str, Any]:
    """The keys of the layout that it would get if it were the built-in model, as far as it accepts them."""
    try:
        trusted = space.having(changes, trusted=True)
        best = next(iter(rank(trusted, rates)), None) or last_resort(trusted, rates)
        space.blueprint.build_on_meta(best.plan.tp, **model_options(trusted.config, best.model, best.plan))
    except StrettoError:
        return {}
    left_alone = {*fixed, "parallel.slices", "parallel.stages"}  # a pipeline chooses these for any class
    return {key: value for key, value in best.layout.overrides().items() if key not in left_alone}


def _helps(space: Space, rates: Rates, overrides: dict[str, Any], ranks: int | None = None) -> bool:
    try:
        return has_room(space.having(overrides, ranks), rates)
    except StrettoError:  # a job that would be refused is no advice
        return False


def _lora(space: Space, rates: Rates) -> dict[str, Any] | None:
    blueprint, overrides = space.blueprint, {"lora.rank": LORA_RANK}
    if blueprint.lora:
        return None
    try:
        config = overridden(space.config, overrides)
        adapted = replace(blueprint, lora=choose_modules(config, blueprint.architecture, blueprint.base()))
        return overrides if has_room(Space(config, adapted, space.hardware), rates) else None
    except StrettoError:
        return None


def _shorter(space: Space, rates: Rates) -> dict[str, Any] | None:
    """The longest half, quarter and so on of a row that fits."""
    lengths = [
        space.seq_len >> halvings for halvings in range(1, (space.seq_len // SHORTEST_ROW).bit_length())
    ]
    place = bisect.bisect(lengths, False, key=lambda length: _helps(space, rates, {"data.seq_len": length}))
    return {"data.seq_len": lengths[place]} if place < len(lengths) else None
