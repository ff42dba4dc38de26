"""Graphed passes give the plain result. Without a GPU, a traced graph stands in for a CUDA graph."""

import contextlib
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

from stretto.data import Batch
from stretto.nn import GPTConfig
from stretto.runtime.capture import Recorder
from stretto.training import graphs
from stretto.training.engines import build_engine
from stretto.training.validation import scoring
from tests.nn import dense
from tests.nn.cases import batch, build
from tests.ranks import DEVICE, assert_near
from tests.training.engine_tools import OPTIM, awkward, make_model, mesh_of

CONFIG = GPTConfig(23, 16, 2, 2, ffn_size=24, max_positions=40)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same memory, with the host's decisions fixed."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host read a device value"
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self, result):
        new = {}
        for op, args, kwargs, old in self.calls:
            args, kwargs = tree_map(lambda x: new.get(id(x), x), (args, kwargs))
            pairs = zip(tree_leaves(old), tree_leaves(op(*args, **kwargs)), strict=True)
            new.update({id(before): after for before, after in pairs if torch.is_tensor(before)})
        return new[id(result)]


def on_tape(sums):
    def capture(recorder, work):
        before = [x.clone() for x in sums]
        with Tape() as tape:
            result = work()
        torch._foreach_copy_(sums, before)  # a capture computes nothing
        return lambda: tape.replay(result)

    return mock.patch.multiple(Recorder, capture=capture, has_room=lambda _: True)


def passes(group, graphed, wire):
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float64
    model, _ = build(group, CONFIG, slices=2, dtype=dtype, wire=wire)
    sums = {p: torch.zeros_like(p, dtype=torch.float64) for p in model.parameters()}

    def collect(parameter):
        sums[parameter] += parameter.grad
        parameter.grad = None

    for parameter in sums:
        parameter.register_post_accumulate_grad_hook(collect)
    run, losses = graphs.GraphedPasses(model), []
    with (
        on_tape(list(sums.values())) if DEVICE.type == "cpu" else contextlib.nullcontext(),
        mock.patch.object(graphs, "WARM_UP", graphs.WARM_UP if graphed else 99),
    ):
        for step in range(12):
            ids, rows = batch(CONFIG, 2, 40, seed=step)[0], 1 + step % 2
            labels = ids.masked_fill(torch.arange(40) % 2 == 1, -100)
            offsets = torch.tensor([0, *range(1 + step, 40 * rows, 7 + step), 40 * rows])
            losses.append(run(ids[:rows], labels[:rows], offsets, 1 / (step + 1)))
    return len(run.graphs), torch.stack(losses).cpu(), torch.cat([x.flatten() for x in sums.values()]).cpu()


# A tape cannot follow the threads that carry a CPU's exchanges.
@pytest.mark.parametrize(
    ("tp", "wire"), [(1, "exact"), (2, "exact"), (4, "int8")] if DEVICE.type == "cuda" else [(1, "exact")]
)
def test_a_graph_replays_on_new_tokens_documents_and_scales(ranks, tp, wire):
    (count, *graphed), (none, *plain) = (ranks.run(tp, passes, on, wire)[0] for on in (True, False))
    assert count >= 2 and none == 0
    for ours, expected in zip(graphed, plain, strict=True):
        assert_near(ours, expected, 0.02 if DEVICE.type == "cuda" else 1e-12)


def test_an_engine_replays_training_and_validation_of_one_shape_apart():
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    config = replace(CONFIG, vocab_size=128)

    def history(graphed):
        engine = build_engine(
            make_model(config), awkward, mesh_of(None, 1), OPTIM, dtype=dtype, graphs=graphed
        )
        found = []
        with on_tape(engine.grads) if DEVICE.type == "cpu" else contextlib.nullcontext():
            for step in range(5):
                ids = batch(config, 2, 40, seed=step)[0]
                rows = Batch(ids, ids, torch.tensor([0, 40, 80]))
                found += [
                    engine.accumulate([rows], 1 / (step + 70)),
                    engine.evaluate(rows),
                    engine.step(0.01),
                ]
        assert not graphed or len(engine.graphs.graphs) == 2
        return torch.stack(found)

    torch.testing.assert_close(
        history(True), history(False), rtol=0.02 if DEVICE.type == "cuda" else 1e-5, atol=0
    )


def test_evaluation_is_replayed_even_for_a_model_with_dropout():
    model, weights = build(None, replace(CONFIG, dropout=0.5), dtype=torch.bfloat16)
    with (
        mock.patch.object(graphs, "is_fused", lambda q: True),
        on_tape([torch.zeros(1)]) if DEVICE.type == "cpu" else contextlib.nullcontext(),
        mock.patch.object(model, "forward", wraps=model.forward) as passes,
        scoring(model.eval(), graphs=True) as score,
    ):
        for step in range(5):
            ids, offsets = batch(CONFIG, 2, 40, seed=step)[0], [0, 3 + step, 40, 80]
            expected = dense.loss(ids, ids, weights, CONFIG, offsets) * 77
            assert_near(score(Batch(ids, ids, torch.tensor(offsets))), expected, 0.02)
    assert passes.call_count == graphs.WARM_UP + 1


@contextlib.contextmanager
def stand_in_graphs():
    """Yields the set of graphs that are alive."""
    alive = weakref.WeakSet()

    class Graph:
        def __init__(self):
            alive.add(self)

        replay = pool = staticmethod(lambda: None)

    with (
        mock.patch.multiple(torch.cuda, CUDAGraph=Graph, graph=lambda *_, **__: contextlib.nullcontext()),
        mock.patch.object(Recorder, "has_room", lambda _: True),
    ):
        yield alive


def test_a_replay_keeps_what_its_graph_reads():
    operand = torch.ones(3)
    watched = weakref.ref(operand)
    with stand_in_graphs():
        replay = Recorder().capture(operand.sum)
    del operand
    assert watched() is not None
    del replay
    assert watched() is None


def test_a_released_engine_holds_no_graph():
    """NCCL would wait for it for ever when the job ends."""
    engine = build_engine(make_model(CONFIG), awkward, mesh_of(None, 1), OPTIM, graphs=True)
    with stand_in_graphs() as alive:
        for _ in range(graphs.WARM_UP + 1):
            engine.accumulate([Batch(*batch(CONFIG), torch.tensor([0, 7, 14]))], 1.0)
        assert len(alive) == 1
        engine.release()
        assert not alive


def test_passes_that_need_the_host_are_not_captured():
    with mock.patch.object(graphs, "is_fused", lambda q: q.dtype == torch.bfloat16):
        assert graphs.can_capture(CONFIG, "none", DEVICE, torch.bfloat16)
        assert not graphs.can_capture(CONFIG, "none", DEVICE, torch.float32)
        assert not graphs.can_capture(CONFIG, "full", DEVICE, torch.bfloat16)
        assert not graphs.can_capture(replace(CONFIG, dropout=0.1), "none", DEVICE, torch.bfloat16)
