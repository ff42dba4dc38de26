"""Compute lies between each exchange's start and its wait."""

import time
from unittest import mock

import pytest
import torch

from stretto.comm.links import Link
from tests.nn.cases import batch, build, check_loss
from tests.overlap.events import Operations, recorded


def passes(group, name, rows, slices, **options):
    """The events of the forward pass and of the backward pass."""
    model, _ = build(group, name, slices=slices, **options)
    with recorded() as events, Operations(events):
        loss = model.loss(*batch(model.config, rows, 12))
        middle = len(events)
        loss.backward()
    return events[:middle], events[middle:]


def hidden(events):
    """For each trip, whether anything was computed while it travelled."""
    starts = [(place, number) for place, (kind, number) in enumerate(events) if kind == "start"]
    return [("compute", None) in events[place : events.index(("wait", number))] for place, number in starts]


@pytest.mark.parametrize("slices", [2, 3])
@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_all_but_the_first_and_last_exchange_are_hidden(ranks, name, rows, slices):
    for forward, backward in ranks.run(2, passes, name, rows, slices):
        rest = [True] * (len(hidden(forward)) - 2)
        assert hidden(forward) == [False, *rest, True]  # the head hides the last
        assert hidden(backward) == [False, *rest, False]


def test_one_slice_hides_nothing(ranks):
    forward, backward = ranks.run(2, passes, "gpt2", 2, 1)[0]
    assert hidden(forward) == hidden(backward) == [False] * 5


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}, {"recompute": "cheap"}], ids=str)
@pytest.mark.parametrize(("name", "per_block"), [("gpt2", 2), ("gptj", 1), ("neox", 1)])
def test_block_j_makes_half_the_exchanges_and_recomputation_none(ranks, name, per_block, options):
    forward, backward = ranks.run(2, passes, name, 2, 2, **options)[0]
    assert len(hidden(forward)) == len(hidden(backward)) == 2 * (2 * per_block + 1)  # 1 is the embedding's


def test_lora_adds_no_collective(ranks):
    forward, backward = ranks.run(2, passes, "gpt2", 2, 2, lora=2)[0]
    assert (len(hidden(forward)), len(hidden(backward))) == (10, 8)  # a frozen embedding needs no gradient
    assert [kind for kind, _ in backward].count("all_reduce") == 1


def check_late_rank(group, compiled):
    start = Link.start

    def late(*arguments):
        time.sleep(0.02 * (group.rank() == 1))
        return start(*arguments)

    model, weights = build(group, "gptj", slices=2, dtype=torch.float32, compiled=compiled)
    with mock.patch.object(Link, "start", late):
        check_loss(model, weights, *batch(model.config), tolerance=1e-4)


@pytest.mark.parametrize("compiled", [False, "aot_eager"])
def test_a_late_rank_changes_nothing(ranks, compiled):
    ranks.run(2, check_late_rank, compiled)


def names_in_a_trace(group):
    model, _ = build(group, "gpt2", slices=2)
    with torch.profiler.profile() as trace:
        model.loss(*batch(model.config)).backward()
    return {event.name for event in trace.events()}


def test_a_trace_names_slices_and_exchanges(ranks):
    wanted = {"slice 1: compute", "slice 0 exchange: wait", "slice 1 exchange, backward: start"}
    assert wanted <= ranks.run(2, names_in_a_trace)[0]
