"""Training has no races on a GPU's streams, and would have one without any of its waits."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch

from stretto.comm import buckets
from stretto.comm.links import Link
from stretto.ops.cpu import cross_entropy as cpu_head
from stretto.overlap.gradients import WeightGradients
from stretto.training.engines import build_engine, flat
from stretto.training.engines.reducer import Gatherer
from tests.nn.test_exactness import check_model
from tests.ranks import DEVICE
from tests.streams import simulated_streams
from tests.training.engine_tools import (
    CARRYING,
    GPT2,
    LLAMA,
    OPTIM,
    Ordinary,
    awkward,
    batch_of,
    make_engine,
    make_model,
    mesh_of,
    reference,
    rows_of,
    state_of,
    train,
)
from tests.training.test_engines import assert_matches

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulation stands in for a GPU")

STEPS = 2
SHALLOW = replace(LLAMA, layers=1)
# At TP 4 each of its two KV heads has two holders of its own.
GROUPED = replace(SHALLOW, heads=4, kv_heads=2)


def simulate(device, group, tp, zero, config, steps=STEPS, **options):
    """Steps of two or three micro-batches, and then a validation; a bucket for each weight."""
    with mock.patch.object(buckets, "SMALLEST", 1):
        engine = make_engine(group, tp, zero, config, **options)
    run = flat.FlatEngine._run

    def as_a_graph(*arguments, **keywords):
        loss = run(*arguments, **keywords)
        device.require_joined()
        return loss

    # With several chunks, the head has two collectives in flight.
    with mock.patch.object(flat.FlatEngine, "_run", as_a_graph), mock.patch.object(cpu_head, "CHUNK_ROWS", 4):
        history = train(engine, range(steps))
    engine.evaluate(batch_of(rows_of(0)[:1]))
    engine.release()
    return history, engine


def race_free(group, *job, **options):
    with simulated_streams() as device:
        history, engine = simulate(device, group, *job, **options)
    return history, state_of(engine)


@pytest.mark.parametrize(
    ("tp", "zero", "config", "options", "tolerance"),
    [
        pytest.param(2, 1, GPT2, {"slices": 3}, 1e-4, id="tied, three slices, stage 1"),
        pytest.param(
            2, 0, SHALLOW, {"wire": "int8", "sparse_embedding": True}, 0.1, id="int8, sparse, stage 0"
        ),
        pytest.param(2, 1, SHALLOW, {"lora": True, "recompute": "full"}, 1e-4, id="LoRA, recomputed"),
        pytest.param(4, 0, GROUPED, {}, 1e-4, id="shared KV heads"),
        pytest.param(2, 1, CARRYING, {}, 1e-4, id="post norms, sums and carried values"),
        pytest.param(1, 1, Ordinary, {}, 1e-4, id="a user's class"),
    ],
)
def test_steps_have_no_race_and_match_one_process(ranks, tp, zero, config, options, tolerance):
    results = ranks.run(4, race_free, tp, zero, config, **options)
    assert_matches(results, reference(config, STEPS, "lora" in options), tolerance)


def without_overlap(group):
    mesh, alone = mesh_of(group, 1), []
    options = {"zero": 1, "defer": False, "overlap_reduction": False, "overlap_gather": False}
    with mock.patch.object(buckets, "SMALLEST", 1):
        engine = build_engine(make_model(SHALLOW), awkward, mesh, OPTIM, **options)
    with simulated_streams() as device:
        launch = device.launch

        def watch(stream, op, *tensors):
            if stream is device.main and op.startswith(("aten.addmm", "aten.mm")):
                alone.append(all(stream.follows(other.last) for other in device.streams if other.last))
            launch(stream, op, *tensors)

        with mock.patch.object(device, "launch", watch):
            history = train(engine, range(STEPS))
    assert alone and all(alone), "a matmul ran beside a transfer"
    return history, state_of(engine)


def test_with_overlap_turned_off_no_transfer_runs_beside_a_matmul(ranks):
    assert_matches(ranks.run(4, without_overlap), reference(SHALLOW, STEPS), 1e-4)


def own_loop(group):
    with simulated_streams():
        check_model(group, "gpt2", 2, 1, 7, [0, 2, 7])


def test_a_users_own_loop_has_no_race(ranks):
    ranks.run(2, own_loop)


def forget_the_inputs():
    on_stream = Link._on_stream

    def forgetful(*arguments):
        wait = on_stream(*arguments)
        wait.__defaults__ = (None,)
        return wait

    return mock.patch.object(Link, "_on_stream", forgetful)


def wait_for_too_few_buckets():
    needed_for = Gatherer.needed_for
    return mock.patch.object(Gatherer, "needed_for", lambda *arguments: needed_for(*arguments) - 1)


def reduce_before_the_queued_matmuls():
    collect = WeightGradients._collect

    def hasty(queue, parameter):
        tell, queue.on_complete = queue.on_complete, None
        collect(queue, parameter)
        queue.on_complete = tell
        if tell:
            tell(parameter)

    return mock.patch.object(WeightGradients, "_collect", hasty)


def with_faults(group, faults, tp, zero, config):
    """The waits that were met, and the races. Each rank has a simulation, and so a fault, of its own."""
    fault = faults[group.rank() % len(faults)]
    with (
        fault() if callable(fault) else contextlib.nullcontext(),
        simulated_streams(None if callable(fault) else fault, check=False) as device,
    ):
        simulate(device, group, tp, zero, config, steps=1)
    return device.waits, device.races


def assert_named(races, sides, fault):
    assert any(all(side in race for side in sides) for race in races), (fault, races[:3])


def test_every_wait_is_needed_and_its_absence_is_named(ranks):
    job = 2, 1, SHALLOW
    # The wait, by its function and caller; and the two sides of a race without it.
    expected = {
        "Link._on_stream < Link.start": ("Link._reduce_scatter on a side stream", "on the main stream"),
        "Link._on_stream.wait < _Wait.forward": ("on the main stream reads", "Link._all_gather"),
        "Link._on_stream.wait < _Start.backward": ("on the main stream", "on a side stream"),
        "Reducer.finish < FlatEngine._run": ("not joined", "announce_reduce_scatter"),
        "Gatherer.wait_for < _wait_in_forward.<lambda>": ("on the main stream reads", "announce_all_gather"),
        "Gatherer.wait_for < Gatherer.finish": ("on the main stream reads", "announce_all_gather"),
        "_Move.forward < move": ("on the main stream reads", "all_reduce.default in _Move.forward"),
    }
    met, tried = set(expected), set()  # waits without a row above are found on the way, and removed too
    while some := sorted(met - tried)[:4]:
        for fault, (waits, races) in zip(some, ranks.run(4, with_faults, some, *job), strict=False):
            assert_named(races, expected.get(fault, ()), fault)
            met |= waits
            tried.add(fault)


def test_the_wait_for_shared_heads_is_needed(ranks):
    for _, races in ranks.run(4, with_faults, ["_WithinSets.forward"], 4, 0, GROUPED):
        assert "reads what _c10d_functional.all_to_all_single.default in _WithinSets.forward" in races[0]


@pytest.mark.parametrize(
    "expected",
    [
        {
            forget_the_inputs: ("early reuse", "Link._reduce_scatter on a side stream still uses"),
            wait_for_too_few_buckets: ("on the main stream reads", "announce_all_gather"),
        },
        {reduce_before_the_queued_matmuls: ("add_weight_gradient_", "announce_reduce_scatter")},
    ],
    ids=["too little is kept", "too early a start"],
)
def test_faults_of_lifetime_and_order_are_named(ranks, expected):
    results = ranks.run(4, with_faults, list(expected), 2, 1, SHALLOW)
    for (fault, sides), (_, races) in zip(expected.items(), results, strict=False):
        assert_named(races, sides, fault)


def with_dropout(group):
    with simulated_streams() as device:
        history, _ = simulate(device, group, 2, 0, replace(GPT2, layers=1, dropout=0.3), dtype=torch.bfloat16)
    return history


def test_dropout_masks_reach_the_side_stream_in_time(ranks):
    first, second, *_ = ranks.run(4, with_dropout)
    assert first.isfinite().all() and torch.equal(first, second)
