"""Schedules are replayed by code of their own, under the strictest rules that a link can have."""

import itertools
import random
from collections import Counter
from xml.etree import ElementTree

import pytest

from stretto.overlap.pipeline import Kind, Stage, Work, Workload, cut_stages, forward_only, schedule
from stretto.overlap.pipeline.drawing import drawing
from stretto.overlap.pipeline.scheduler import INBOX
from tests.pipeline.tools import random_budgets, random_workload

F, L, R, B, W = Kind


def programs(actions, ranks):
    """Each rank's operations. A transfer names only the other rank, and what it is meant to carry."""
    found = [[] for _ in range(max(ranks) + 1)]
    for kind, unit, stage, *_ in actions:
        found[ranks[stage]].append(("run", kind, unit, stage))
        to = stage + {F: 1, B: -1}.get(kind, 0)
        if 0 <= to < len(ranks) and ranks[to] != ranks[stage]:
            found[ranks[stage]].append(("send", ranks[to], (kind, unit, stage)))
            found[ranks[to]].append(("receive", ranks[stage], (kind, unit, stage)))
    return found


def needs(kind, unit, stage, workload):
    """The actions whose results must be on this rank."""
    chain, last = next(chain for chain in workload.chains if unit in chain), len(workload.ranks) - 1
    if kind is F:
        return [(F, unit, stage - 1)] * (stage > 0) + [(F, unit - 1, stage)] * (unit > chain[0])
    if kind is B:
        return [
            (R if workload.work[unit][stage].recompute else F, unit, stage),
            (L, unit, stage) if stage == last else (B, unit, stage + 1),
            *[(B, unit + 1, stage)] * (unit < chain[-1]),
        ]
    return [(B if kind is W else F, unit, stage)]


def replay(actions, workload):
    """Every transfer blocks both of its ranks until they meet. Returns each rank's peak of memory."""
    left = [program[::-1] for program in programs(actions, workload.ranks)]
    has, used, peaks = [set() for _ in left], [0.0] * len(left), [0.0] * len(left)
    unread, runnable = Counter(), list(range(len(left)))
    while runnable:
        rank = runnable.pop()
        while left[rank] and left[rank][-1][0] == "run":
            _, kind, unit, stage = left[rank].pop()
            assert has[rank].issuperset(needs(kind, unit, stage, workload))
            assert (kind, unit, stage) not in has[rank]
            has[rank].add((kind, unit, stage))
            work = workload.work[unit][stage]
            made = {F: work.kept, R: work.recomputed, B: work.factors}.get(kind, 0)
            used[rank] += made - {B: work.kept + work.recomputed, W: work.factors}.get(kind, 0)
            peaks[rank] = max(peaks[rank], used[rank])
            unread[kind, stage] -= 1
            if 0 <= (to := stage + {F: 1, B: -1}.get(kind, 0)) < len(workload.ranks):
                unread[kind, to] += workload.ranks[to] == rank
        if not left[rank]:
            continue
        verb, other, message = left[rank][-1]
        if left[other] and left[other][-1][:2] == ({"send": "receive", "receive": "send"}[verb], rank):
            assert left[other].pop()[2] == left[rank].pop()[2]
            kind, _, stage = message
            has[other if verb == "send" else rank].add(message)
            unread[kind, to := stage + (1 if kind is F else -1)] += 1
            assert unread[kind, to] <= INBOX
            runnable += [rank, other]
    assert not any(left), "deadlock"
    return peaks, used


def random_route(draw, most):
    ranks = draw.choice([1, 2, 3, 4, 8, 16, 32, 64])
    per_rank = draw.randint(1, max(min(4, most // ranks), 1))
    parts = draw.randint(ranks + 1, 3 * ranks * per_rank + 1)
    return cut_stages([draw.uniform(0.1, 1) for _ in range(parts)], [0] * parts, ranks, per_rank)


@pytest.mark.parametrize("seed", range(120))
def test_every_schedule_ends_without_tags_or_buffers_and_within_its_budget(seed):
    draw = random.Random(seed)
    ranks = [stage.rank for stage in random_route(draw, 64)]
    joins = draw.choice([0, 0.5, 0.9, 1])
    continues = [False, *(draw.random() < joins for _ in range(draw.choice([0, 1, 3, 12, 40])))]
    workload = random_workload(draw, ranks, continues, draw.random() < 0.5, draw.random() < 0.8)
    budgets = random_budgets(draw, workload)
    timeline = schedule(workload, budgets, draw.choice([0, 0.5]))

    peaks, at_end = replay(timeline.actions, workload)
    assert all(peak <= budget + 1e-6 for peak, budget in zip(peaks, budgets, strict=True))
    assert peaks == pytest.approx(timeline.peaks)
    assert at_end == pytest.approx([0] * len(peaks), abs=1e-6)
    counts = Counter(action.kind for action in timeline.actions)
    works = list(itertools.chain(*workload.work))
    assert counts[F] == counts[B] == len(works)
    assert (counts[L], counts[W]) == (len(continues), sum(work.weights > 0 for work in works))
    replay(forward_only(len(continues), len(ranks)), workload)


def test_the_replay_notices_a_receive_that_is_out_of_order(monkeypatch):
    workload = uniform([0, 1], rows=2, slices=1)
    actions = schedule(workload, [9, 9]).actions
    first, second = programs(actions, workload.ranks)
    places = [i for i, operation in enumerate(second) if operation[0] == "receive"]
    second[places[0]], second[places[1]] = second[places[1]], second[places[0]]
    monkeypatch.setitem(globals(), "programs", lambda *_: [first, second])
    with pytest.raises(AssertionError):
        replay(actions, workload)


def uniform(ranks, rows, slices, wire=0.0):
    units = rows * slices
    chains = [range(first, first + slices) for first in range(0, units, slices)]
    return Workload(
        ranks, chains, [[Work(1, 1, 1, 1, 1)] * len(ranks)] * units, [0.0] * units, [wire] * units
    )


def test_too_small_a_budget_is_refused():
    with pytest.raises(ValueError, match="short of one chain"):
        schedule(uniform([0, 1], rows=1, slices=4), [4, 3.9])


@pytest.mark.parametrize(("rows", "slices"), [(8, 8), (16, 1), (4, 8)])
def test_with_equal_stages_only_the_last_ranks_first_wait_is_lost(rows, slices):
    workload = uniform([*range(8), *reversed(range(8))], rows, slices)
    assert schedule(workload, [1000] * 8).seconds == 7 + 6 * rows * slices


def test_transfers_hide_behind_compute():
    workload = uniform([0, 1, 2, 3, 3, 2, 1, 0], rows=8, slices=4, wire=0.5)
    assert min(schedule(workload, [40] * 4, patience).bubble for patience in (0, 0.5)) < 0.06


def loads(costs, stages):
    totals = Counter()
    for rank, parts in stages:
        totals[rank] += sum(costs[part] for part in parts)
    return totals


@pytest.mark.parametrize("seed", range(20))
def test_cuts_are_near_the_best_of_all(seed):
    draw = random.Random(seed)
    layers = draw.randint(2, 7)
    costs = [0.01, *[draw.uniform(0.3, 1.5), 1] * layers, draw.uniform(0.5, 4)]
    stages = cut_stages(costs, [0] * len(costs), 3, 2)
    assert [part for stage in stages for part in stage.parts] == list(range(len(costs)))
    assert stages[0].rank == stages[-1].rank == 0
    assert len(loads(costs, stages)) == 3

    def slowest(cuts):
        spans = itertools.starmap(range, itertools.pairwise([0, *cuts, len(costs)]))
        return max(loads(costs, zip([0, 1, 2, 1, 0], spans, strict=True)).values())

    best = min(map(slowest, itertools.combinations_with_replacement(range(1, len(costs)), 4)))
    assert max(loads(costs, stages).values()) <= 1.1 * best


@pytest.mark.parametrize(("layers", "head", "ranks", "per_rank"), [(12, 15, 25, 1), (24, 30, 49, 2)])
def test_every_rank_gets_a_part_however_large_the_head(layers, head, ranks, per_rank):
    costs = [0, *[1, 2.2] * layers, head]
    stages = cut_stages(costs, [0] * len(costs), ranks, per_rank)
    assert [part for stage in stages for part in stage.parts] == list(range(len(costs)))
    assert {stage.rank for stage in stages} == set(range(ranks))


def test_cuts_leave_each_rank_room():
    """Llama-8B on eight ranks: the embedding takes no time, but as much memory as the head."""
    costs, sizes = [0, *[81, 176] * 32, 525], [525, *[42, 176] * 32, 525]
    assert max(loads(sizes, cut_stages(costs, sizes, 8, 2)).values()) > 1400
    assert max(loads(sizes, cut_stages(costs, sizes, 8, 2, room=1100)).values()) <= 1100


def test_the_drawing_has_a_box_for_each_action():
    actions = schedule(uniform([0, 1, 1, 0], rows=2, slices=2), [9, 9]).actions
    stages = [Stage(rank, range(i, i + 1)) for i, rank in enumerate([0, 1, 1, 0])]
    titles = [
        title.text for title in ElementTree.fromstring(drawing(actions, stages, "")).findall(".//{*}title")
    ]
    assert len(set(titles)) == len(actions)
    assert "input gradient: unit 3, stage 2" in titles
