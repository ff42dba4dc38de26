"""The predicted time of a step, and what it is spent on."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.overlap.pipeline import Kind, Stage, Timeline
from stretto.planning.facts import ModelFacts
from stretto.planning.passes import Passes
from stretto.planning.rates import Rates
from stretto.planning.replicas import GRADIENT, Replicas

if TYPE_CHECKING:
    from stretto.planning.plan import Plan
    from stretto.planning.workload import Costs


class StepTime(NamedTuple):
    """Seconds, which add up."""

    compute: float  # of an average rank, with recomputation and with the host's work where that is the limit
    exchanges: float  # of tensor parallelism, as far as they are not hidden
    bubble: float  # in which a rank of a pipeline waits for the others
    replicas: float  # their traffic, as far as it is not hidden
    update: float

    @property
    def seconds(self) -> float:
        return sum(self)


def time_without_stages(model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> StepTime:
    passes = Passes(model, plan, seq_len, rates)
    seconds, first, last = passes.step()
    replicas = Replicas(model, plan, seq_len, rates, range(len(model.parts)))
    forward, _, backward, weights = (each.sum(0) for each in passes.durations)
    forward[-1], backward = forward[-1] + backward[-1] + weights[-1], np.append((backward + weights)[:-1], 0)
    # Within a node, replicas get the link only while no exchange is using it.
    taken = 0.0 if replicas.route.is_far else passes.on_link
    in_forward, in_backward = max(first.forward - taken, 0), max(last.backward - taken, 0)
    needed = (np.cumsum(forward) - forward) / forward.sum() * in_forward
    ready = np.cumsum(backward[::-1])[::-1] / backward.sum() * in_backward
    # From ZeRO stage 2 on gradients travel in every micro-batch, and at stage 3 weights too.
    waits = replicas.after_backward(ready, in_backward) * (plan.micro_batches if plan.zero >= 2 else 1)
    waits += replicas.in_forward(needed) * (plan.micro_batches if plan.zero == 3 else 1)
    return StepTime(passes.compute, max(seconds - passes.compute, 0.0), 0.0, waits, replicas.update())


def least_without_stages(model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> float:
    """A floor on those seconds, which takes no simulation."""
    passes = Passes(model, plan, seq_len, rates)
    replicas = Replicas(model, plan, seq_len, rates, range(len(model.parts)))
    sending = replicas.route.seconds(GRADIENT * float(replicas.reduced.sum()), 0)
    sending *= plan.micro_batches if plan.zero >= 2 else 1
    return max(passes.compute, 2 * plan.micro_batches * passes.on_link, sending) + replicas.update()


def time_in_stages(
    costs: "Costs", stages: Sequence[Stage], seconds: float, timeline: Timeline | None
) -> StepTime:
    """All passes take `seconds`. They begin and end as `timeline` does; without one, they hide no traffic."""
    plan = costs.plan
    compute, with_exchanges = (
        plan.micro_batches * float(each.total.sum()) / plan.pp for each in (costs.compute, costs.durations)
    )
    first = last = update = 0.0
    for rank, (needed, ready) in enumerate(_moments(costs, stages, timeline)):
        parts = [part for stage in stages if stage.rank == rank for part in stage.parts]
        replicas = Replicas(costs.model, plan, costs.seq_len, costs.rates, parts)
        first = max(first, replicas.in_forward(needed))
        last = max(last, replicas.after_backward(ready, timeline.seconds if timeline else 0.0))
        update = max(update, replicas.update())
    return StepTime(
        compute, with_exchanges - compute, max(seconds - with_exchanges, 0.0), first + last, update
    )


def _moments(
    costs: "Costs", stages: Sequence[Stage], timeline: Timeline | None
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each rank, when each of its parts is first read, and when its gradients are complete."""
    starts, ends, last_backward = [0.0] * len(stages), [0.0] * len(stages), [0.0] * costs.plan.pp
    for action in timeline.actions if timeline and costs.plan.replicas > 1 else ():
        ends[action.stage] = action.end
        if action.kind is Kind.FORWARD and action.unit == 0:
            starts[action.stage] = action.start
        elif action.kind is Kind.BACKWARD:
            last_backward[stages[action.stage].rank] = action.end
    moments = []
    for rank, turn in enumerate(last_backward):
        own = [place for place, stage in enumerate(stages) if stage.rank == rank for _ in stage.parts]
        needed, ready = np.array(starts)[own], np.array(ends)[own]
        # After its last backward, a rank finishes what is left one weight at a time, from the last.
        late = ready >= turn
        ready[late] = np.linspace(ready.max(), turn, late.sum(), endpoint=False)
        moments.append((needed, ready))
    return moments
