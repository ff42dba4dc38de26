"""Chooses a job's layout: the fastest that fits, among those that its keys leave open."""

from dataclasses import dataclass, replace
from typing import Any

from stretto.config import TrainConfig
from stretto.planning.blueprint import Blueprint
from stretto.planning.candidate import Candidate, Option
from stretto.planning.facts import ModelFacts
from stretto.planning.frugal import Frugal
from stretto.planning.hardware import Hardware
from stretto.planning.layout import asked_keys
from stretto.planning.plan import Plan
from stretto.planning.ranking import rank
from stretto.planning.rates import Rates
from stretto.planning.space import Space
from stretto.runtime.heap import without_collections


@dataclass(frozen=True)
class Choice:
    model: ModelFacts
    plan: Plan
    rates: Rates
    best: Option
    runners_up: tuple[Option, ...]  # the best of other meshes, fastest first
    chosen: tuple[str, ...]  # the keys that the job left open
    notes: tuple[str, ...]

    @property
    def fits(self) -> bool:
        return self.best.memory <= self.plan.hardware.usable


def choose_plan(
    config: TrainConfig, blueprint: Blueprint, hardware: Hardware, rates: Rates | None = None
) -> Choice:
    """For these `rates`, or typical ones. If no layout fits, it is the one that comes nearest."""
    return choose_in(Space(config, blueprint, hardware), rates or Rates.assumed(hardware.device))


@without_collections()
def choose_in(space: Space, rates: Rates, kept: dict[str, Any] | None = None) -> Choice:
    """`kept` are the overrides of an earlier choice, which stands if it still fits."""
    config, notes = space.config, []
    if not space.is_open and space.hardware.ranks > 1:
        notes.append("your own class gets tensor parallelism, a pipeline or recomputation only if you ask")
    laid_out_for = planning_rates(space, rates)
    found = rank(space.having(kept) if kept else space, laid_out_for)
    if kept and not (found and found[0].layout.overrides() == kept):
        return choose_in(space, rates)
    if kept:
        notes.append("kept from the run so far")
    elif laid_out_for is not rates and (len(space.meshes) > 1 or space.meshes[0][1] > 1):
        notes.append("for typical rates, so that runs with a given parallel.slices agree bit for bit on CPUs")
    best, *others = found or [last_resort(space, laid_out_for)]
    plan, option = best.finish()
    runners_up = [each.option for each in others]
    if laid_out_for is not rates:
        option, *runners_up = (
            each._replace(time=candidate.time_at(rates))
            for candidate, each in zip([best, *others], [option, *runners_up], strict=True)
        )
    chosen = [key for key, value in asked_keys(config).items() if value == "auto"]
    if plan.micro_batch < space.simplest(plan.tp, plan.pp).micro_batch:
        chosen.append("train.micro_batch")
    runners_up.sort(key=lambda each: each.time.seconds)
    return Choice(best.model, plan, rates, option, tuple(runners_up), tuple(chosen), tuple(notes))


def last_resort(space: Space, rates: Rates) -> Candidate:
    """For where ranking found nothing that fits, which it may also do by giving up."""
    frugal = Frugal(space, rates)
    return frugal.fitting() or frugal.nearest()


def planning_rates(space: Space, rates: Rates) -> Rates:
    """Measured rates differ from run to run, and with them the rounding. A CPU's runs can do without that."""
    if space.hardware.device == "cpu" and space.config.parallel.slices != "auto":
        return replace(Rates.assumed("cpu"), targets=rates.targets, window=rates.window)
    return rates
