"""Queued weight gradients even out the compute that exchanges hide behind."""

import itertools
import statistics
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from stretto.data import Batch
from stretto.nn import GPTConfig
from stretto.overlap.balance import fill_up
from tests.overlap.events import recorded
from tests.training.engine_tools import make_engine

WIDE = GPTConfig(
    8, 64, 4, 4, max_positions=4, tied=False
)  # where attention and the head cost next to nothing


@settings(max_examples=50, derandomize=True, deadline=None, database=None)
@given(st.lists(st.integers(0, 50), min_size=1, max_size=8), st.integers(0, 200))
def test_filling_up_raises_the_lowest_loads_to_one_level(loads, extra):
    added = fill_up(loads, extra)
    level = min(load + more for load, more in zip(loads, added, strict=True))
    assert sum(added) == pytest.approx(extra)
    assert added == pytest.approx([max(level - load, 0) for load in loads])


class Matmuls(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.events = events

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.overloadpacket.__name__ in ("mm", "addmm", "addmm_"):
            self.events.append(("matmul", args[-2].numel() * args[-1].shape[1]))
        return op(*args, **(kwargs or {}))


def turns(group, micro_batches, options):
    """The multiply-adds between each two starts of an exchange, and after the last."""
    engine, ids = make_engine(group, 4, 0, WIDE, slices=2, **options), torch.zeros(2, 4, dtype=torch.long)
    batches = [Batch(ids, ids, torch.tensor([0, 4, 8]))] * micro_batches
    engine.accumulate(batches, 1.0)
    with recorded() as events, Matmuls(events):
        engine.accumulate(batches, 1.0)
    starts = [i for i, (kind, _) in enumerate(events) if kind == "start"]
    between = (events[a:b] for a, b in itertools.pairwise([*starts, len(events)]))
    return [sum(size for kind, size in turn if kind == "matmul") for turn in between]


@pytest.mark.parametrize("options", [{}, {"compiled": "aot_eager"}], ids=str)
def test_the_next_forward_takes_over_weight_gradients(ranks, options):
    one, six = (ranks.run(4, turns, count, options)[0] for count in (1, 6))
    assert sum(six) == 6 * sum(one)
    forward = len(one) // 2
    assert sum(one[:forward]) / sum(one) == pytest.approx(1 / 3, abs=0.02)
    assert sum(six[2 * forward : 3 * forward]) / sum(one) == pytest.approx(1 / 2, abs=0.05)
    # Attention has half the compute of the feed-forward, until weight gradients fill its turns.
    attention = [i for i in range(1, forward - 1) if (i - 1) % 4 < 2]
    assert {one[i] for i in attention} == {max(one[:forward]) / 2}
    assert statistics.mean(six[2 * forward + i] for i in attention) >= 0.9 * max(one[:forward])


@pytest.mark.parametrize("options", [{}, {"recompute": "full"}], ids=str)
def test_every_exchange_of_a_backward_pass_has_compute_to_hide_behind(ranks, options):
    found = ranks.run(4, turns, 1, options)[0]
    backward = found[len(found) // 2 + 1 :]  # the first starts as the head ends
    assert min(backward) > 0.4 * statistics.mean(backward)


def longest_queue(group, layers, options):
    engine = make_engine(group, 4, 0, replace(WIDE, layers=layers), slices=2, recompute="full", **options)
    queue, ids, lengths = engine.gradients, torch.zeros(2, 4, dtype=torch.long), []
    work = queue.work
    queue.work = lambda amount: lengths.append(len(queue.tasks)) or work(amount)
    engine.accumulate([Batch(ids, ids, torch.tensor([0, 4, 8]))], 1.0)
    return max(lengths)


@pytest.mark.parametrize("options", [{}, {"lora": True}], ids=str)
def test_the_queue_does_not_grow_with_depth(ranks, options):
    """Or it would keep the activations that recomputation is there to free."""
    shallow, deep = (ranks.run(4, longest_queue, layers, options)[0] for layers in (3, 12))
    assert deep <= 1.25 * shallow
