"""The predicted time of a step, and what it is spent on."""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from stretto.overlap.pipeline import Kind, Stage, Timeline
from stretto.planning.facts import ModelFacts
from stretto.planning.passes import Passes
from stretto.planning.rates import Rates
from stretto.planning.replicas import Replicas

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
    needed = (np.cumsum(forward) - forward) / forward.sum()
    ready = np.cumsum(backward[::-1])[::-1] / backward.sum()

    def waits(within: Callable[[float], float], traffic: float, length: float) -> float:
        """Of a pass of this `length`. `within` gives the wait if the traffic has so much time beside it."""
        # Within a node the exchanges use the same link. It has only so much room, and they get less of it.
        taken = 0.0 if replicas.route.is_far else min(passes.on_link, length)
        alone = within(length)
        delay = replicas.delay_of_exchanges(max(traffic - alone, 0.0), taken / length)
        return max(within(length - taken), alone + delay)

    reducing = waits(
        lambda end: replicas.after_backward(ready * end, end), replicas.reducing(), last.backward
    )
    gathering = waits(lambda end: replicas.in_forward(needed * end), replicas.gathering(), first.forward)
    # From ZeRO stage 2 on gradients travel in every micro-batch, and at stage 3 weights too.
    count = plan.micro_batches
    for_replicas = reducing * (count if plan.zero >= 2 else 1) + gathering * (count if plan.zero == 3 else 1)
    return StepTime(passes.compute, max(seconds - passes.compute, 0.0), 0.0, for_replicas, replicas.update())


def least_without_stages(model: ModelFacts, plan: "Plan", seq_len: int, rates: Rates) -> float:
    """A floor on those seconds, which takes no simulation."""
    passes = Passes(model, plan, seq_len, rates)
    replicas = Replicas(model, plan, seq_len, rates, range(len(model.parts)))
    sending = replicas.reducing() * (plan.micro_batches if plan.zero >= 2 else 1)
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
    on_link = float(costs.exchange[:, 0] @ costs.units.slices) * (len(costs.model.parts) - 2)
    usage = min(on_link / float(costs.durations.forward.sum()), 1)  # by the exchanges of forward actions
    for rank, (needed, ready) in enumerate(_moments(costs, stages, timeline)):
        parts = [part for stage in stages if stage.rank == rank for part in stage.parts]
        replicas = Replicas(costs.model, plan, costs.seq_len, costs.rates, parts)
        wait = replicas.in_forward(needed)
        first = max(first, wait + replicas.delay_of_exchanges(max(replicas.gathering() - wait, 0.0), usage))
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
