"""Graphed passes give the plain result. Without a GPU, a traced graph stands in for a CUDA graph."""

import contextlib
import weakref
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

from stretto.comm import buckets
from stretto.data import Batch
from stretto.nn import GPTConfig
from stretto.runtime.capture import Recorder
from stretto.training import graphs, validation
from stretto.training.engines import build_engine, flat
from stretto.training.validation import scoring
from tests.comm.test_links import travelling
from tests.nn import dense
from tests.nn.cases import batch, build
from tests.ranks import DEVICE, WORLD, assert_near
from tests.training.engine_tools import (
    LLAMA,
    OPTIM,
    awkward,
    make_engine,
    make_model,
    mesh_of,
    reference,
    rows_of,
    state_of,
    train,
)
from tests.training.test_engines import assert_matches

CONFIG = GPTConfig(23, 16, 2, 2, ffn_size=24, max_positions=40)


class Tape(TorchDispatchMode):
    """Like a CUDA graph, it replays operations on the same memory, with the host's decisions fixed."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @classmethod
    def ignore_compile_internals(cls):
        return True  # compiled code runs as it is, and the tape gets its operations

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host read a device value"
        result = op(*args, **(kwargs or {}))
        self.calls.append((op, args, kwargs or {}, result))
        return result

    @torch.no_grad()
    def replay(self, result):
        for op, args, kwargs, old in self.calls:
            if op.is_view or "empty" in op.name():
                continue
            for before, after in zip(tree_leaves(old), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(after, torch.ScriptObject):  # a collective's handle
                    dist.Work.unbox(after).wait()
                elif torch.is_tensor(after) and after.data_ptr() != before.data_ptr():
                    before.data.copy_(torch.ops._c10d_functional.wait_tensor(after))
        return result


@contextlib.contextmanager
def on_tape(sums):
    """On a CPU, capture on a tape; and use NCCL's collectives, as a tape cannot follow Gloo's threads."""

    wait = dist.Work.wait

    def wait_off_tape(handle):
        with _disable_current_modes():  # Gloo copies its result only now, which NCCL does not
            return wait(handle)

    def capture(recorder, work):
        before = [x.clone() for x in sums]
        # A graph cannot hold the host's reading and setting of random state either.
        no_random_state = mock.patch.object(torch, "get_rng_state", side_effect=AssertionError)
        with Tape() as tape, no_random_state, mock.patch.object(dist.Work, "wait", wait_off_tape):
            result = work()
        torch._foreach_copy_(sums, before)  # a capture computes nothing
        return lambda: tape.replay(result)

    with contextlib.ExitStack() as stack:
        if DEVICE.type == "cpu":
            stack.enter_context(mock.patch.multiple(Recorder, capture=capture, has_room=lambda _: True))
            stack.enter_context(travelling("stream"))
        yield


def grads_of(engine):
    return [bucket.grads for bucket in engine.buckets]


# A GPU's graphs need fused attention: bf16, and heads of a multiple of 8.
DTYPE, TOLERANCE = (torch.bfloat16, 5e-2) if DEVICE.type == "cuda" else (torch.float32, 1e-4)
MODEL = replace(LLAMA, head_size=8, block="parallel_one_norm")
STEPS = 5


def same_shapes(step):
    """Sixteen rows, whose tokens and documents change from step to step, and their padded shapes do not."""
    rows = [row for part in range(3) for row in rows_of(3 * step + part)][:16]
    return [(ids, ids.index_fill(0, torch.tensor([0, cut]), -100), cut) for ids, _, cut in rows]


def replayed(group, tp, options):
    """What a GPU runs by default: compiled, at stage 1, from graphs. Chains of three split a step."""
    options = {"compiled": "aot_eager" if DEVICE.type == "cpu" else True, **options}
    with mock.patch.object(flat, "CHAIN", 3), mock.patch.object(buckets, "SMALLEST", 500):
        engine = make_engine(group, tp, 1, MODEL, dtype=DTYPE, graphs=True, **options)
    with on_tape(grads_of(engine)):
        history = train(engine, range(STEPS - 1), same_shapes)
        with mock.patch.object(engine.model, "add_gradient", side_effect=AssertionError("not replayed")):
            history = torch.cat([history, train(engine, [STEPS - 1], same_shapes)])
    engine.release()
    return history, state_of(engine)


@pytest.mark.parametrize(
    ("tp", "options"),
    [(1, {}), (2, {}), (2, {"lora": "chosen"}), (2, {"recompute": "full"}), (WORLD, {"lora": True})],
    ids=str,
)
def test_compiled_and_replayed_steps_match_one_process(ranks, tp, options):
    expected = reference(MODEL, STEPS, options.get("lora", False), same_shapes)
    assert_matches(ranks.run(WORLD, replayed, tp, options), expected, TOLERANCE)


@pytest.mark.parametrize(
    ("options", "tolerance"),
    [({"recompute": "cheap"}, TOLERANCE), ({"recompute": "full"}, TOLERANCE), ({"wire": "int8"}, 0.1)],
    ids=str,
)
def test_uncompiled_steps_are_replayed_too(ranks, options, tolerance):
    results = ranks.run(WORLD, replayed, 2, {"compiled": False, **options})
    assert_matches(results, reference(MODEL, STEPS, False, same_shapes), tolerance)


def shapes_of_unlike_replicas(group):
    engine = make_engine(group, 1, 1, replace(CONFIG, max_positions=160), graphs=True)
    ids = batch(CONFIG, 1, 160)[0]
    labels = ids.masked_fill(torch.arange(160) > [10, 50][group.rank() == 1], -100)
    offsets = torch.arange(0, 161, 2 if group.rank() == 2 else 160)
    return engine.graphs.agree_on_shapes([Batch(ids, ids * 0 - 100, offsets), Batch(ids, labels, offsets)])


def test_replicas_pad_to_the_largest_shapes_of_any(ranks):
    assert ranks.run(WORLD, shapes_of_unlike_replicas) == [(100, 3, 256)] * WORLD


def test_an_engine_replays_training_and_validation_of_one_shape_apart():
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    config = replace(CONFIG, vocab_size=128)

    def history(graphed):
        engine = build_engine(
            make_model(config), awkward, mesh_of(None, 1), OPTIM, dtype=dtype, graphs=graphed
        )
        found = []
        with on_tape(grads_of(engine)):
            for step in range(5):
                ids = batch(config, 2, 40, seed=step)[0]
                rows = Batch(ids, ids, torch.tensor([0, 40, 80]))
                found += [
                    engine.accumulate([rows], 1 / (step + 70)),
                    engine.evaluate(rows),
                    engine.step(0.01),
                ]
        assert not graphed or len(engine.graphs.training.graphs) == len(engine.graphs.evaluation.graphs) == 1
        return torch.stack(found)

    torch.testing.assert_close(
        history(True), history(False), rtol=0.02 if DEVICE.type == "cuda" else 1e-5, atol=0
    )


def test_evaluation_is_replayed_even_for_a_model_with_dropout():
    model, weights = build(None, replace(CONFIG, dropout=0.5), dtype=torch.bfloat16)
    with (
        mock.patch.object(validation, "kernel_of", lambda *_: "flash"),
        on_tape([torch.zeros(1)]),
        mock.patch.object(model, "forward", wraps=model.forward) as passes,
        scoring(model.eval(), mesh_of(None, 1), graphs=True) as score,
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
