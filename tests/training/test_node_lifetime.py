"""No autograd node outlives its pass.

A node runs on the stream that it was made on. An AccumulateGrad node left over from a warm-up pass would be
used again in a capture, and would draw the default stream into it, which CUDA refuses.
"""

import contextlib
import gc
import time
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch import Tensor

from tests.ranks import DEVICE
from tests.training.engine_tools import GPT2, batch_of, make_engine, rows_of


class Mark:
    """Lives as long as the node in whose metadata it is."""

    def __init__(self, name):
        self.name = name


@contextlib.contextmanager
def marked_nodes():
    """Yields the marks of the nodes that are alive, and the names of all. Cycles are not collected."""
    alive, names, backward = weakref.WeakSet(), set(), Tensor.backward

    def mark_and_run(loss):
        waiting, seen = [loss.grad_fn], set()
        while waiting:
            if (node := waiting.pop()) is not None and node not in seen:
                seen.add(node)
                alive.add(node.metadata.setdefault("mark", Mark(node.name())))
                names.add(node.name())
                waiting += [following for following, _ in node.next_functions]
        backward(loss)

    gc.disable()
    try:
        with mock.patch.object(Tensor, "backward", mark_and_run):
            yield alive, names
    finally:
        gc.enable()


def survivors(group, tp, **options):
    """The nodes that are left after each of two steps, the first of which compiles."""
    # The model and shapes are those of the other test with inductor, so that one finds the other's kernels.
    engine, left = make_engine(group, tp, 1, replace(GPT2, block="parallel_one_norm"), **options), []
    with marked_nodes() as (alive, names):
        for _ in range(2):
            engine.accumulate([batch_of(rows_of(0))] * 2, 1.0)
            # On a CPU, an exchange's thread holds its result until it next gets a core.
            deadline = time.monotonic() + 5
            while group is not None and alive and time.monotonic() < deadline:
                time.sleep(0.01)
            left.append(sorted(mark.name for mark in alive))
    engine.release()
    assert "torch::autograd::AccumulateGrad" in names
    assert ("CompiledFunctionBackward" in names) == ("compiled" in options)
    return left


def test_no_node_outlives_a_pass_that_inductor_compiles():
    torch.compiler.reset()
    assert survivors(None, 1, compiled=True) == [[], []]


@pytest.mark.parametrize("recompute", ["none", "cheap", "full"])
def test_no_node_outlives_a_pass_with_exchanges_and_replicas(ranks, recompute):
    assert ranks.run(4, survivors, 2, recompute=recompute) == [[[], []]] * 4


def test_a_node_that_is_kept_is_found():
    weight = torch.ones(1, device=DEVICE, requires_grad=True)
    with marked_nodes() as (alive, _):
        kept = weight * 2
        kept.sum().backward()
    assert {mark.name for mark in alive} == {"MulBackward0", "torch::autograd::AccumulateGrad"}
