"""Pipelines have no races on a GPU's streams, use no tags, and need each of their waits."""

import contextlib
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from stretto.comm import buckets, pipe
from stretto.comm.links import Link
from stretto.models.pipeline.training_walk import TrainingWalk
from tests.pipeline.engines import make_engine, rows_of, train
from tests.ranks import DEVICE
from tests.streams import Race, simulated_streams
from tests.streams.test_training import STEPS, assert_named, forget_the_inputs
from tests.training.engine_tools import CARRYING, GPT2, LLAMA, batch_of, reference, state_of
from tests.training.test_engines import assert_matches

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the simulation stands in for a GPU")

OUTBOX_WAIT, LAST_WAIT = "Pipe._finish_oldest < Pipe.send", "Pipe._finish_oldest < Pipe.finish"


def simulate(device, config, steps=STEPS, **options):
    """Steps of rows in slices, and then a validation; a bucket for each weight."""
    with mock.patch.object(buckets, "SMALLEST", 1):
        engine = make_engine(config, **options)
    history = train(engine, range(steps))
    engine.evaluate(batch_of(rows_of(0)[:1]))
    device.require_joined()
    engine.release()
    return history, engine


def race_free(_, config, **options):
    with simulated_streams() as device:
        history, engine = simulate(device, config, **options)
    return history, state_of(engine)


@pytest.mark.parametrize(
    ("config", "options", "tolerance"),
    [
        pytest.param(LLAMA, {"pp": 4, "per_rank": 1}, 1e-4, id="alone"),
        pytest.param(GPT2, {"pp": 2, "tp": 2}, 1e-4, id="tied, with TP"),
        pytest.param(CARRYING, {"pp": 2, "tp": 2}, 1e-4, id="post norms, sums and carried values"),
        pytest.param(LLAMA, {"pp": 2, "zero": 1}, 1e-4, id="with replicas at stage 1"),
        pytest.param(LLAMA, {"pp": 2, "tp": 2, "again": True, "wire": "int8"}, 0.1, id="recomputed, int8"),
    ],
)
def test_steps_have_no_race_and_match_one_process(ranks, config, options, tolerance):
    results = ranks.run(4, race_free, config, **options)
    assert_matches(results, reference(config, STEPS, False, rows_of), tolerance)


def with_a_tag(group):
    x = torch.ones(1)
    with pytest.raises(Race, match="tag: NCCL ignores"), simulated_streams():
        (dist.irecv if group.rank() else dist.isend)(x, 1 - group.rank(), group, tag=3).wait()


def test_a_tag_would_be_named(ranks):
    ranks.run(2, with_a_tag)


def all_blocking(_):
    """As at a pair's first message, or whenever a host waits for its device. Collectives block anyway."""

    def blocking(post):
        return lambda *arguments, **options: mock.Mock(done=post(*arguments, **options).wait())

    with (
        simulated_streams() as device,
        mock.patch.multiple(dist, isend=blocking(dist.isend), irecv=blocking(dist.irecv)),
    ):
        history, engine = simulate(device, LLAMA, steps=1, pp=2, zero=1)
    return history, state_of(engine)


def test_a_step_ends_even_if_every_transfer_blocks_its_host(ranks):
    assert_matches(ranks.run(4, all_blocking, deadline=60), reference(LLAMA, 1, False, rows_of), 1e-4)


def reduce_before_the_weight_gradients():
    backward = TrainingWalk._backward

    def hasty(walk, action):
        if sum(walk.backwards_left.values()) == 1:
            for parameter in [parameter for parameter, users in walk.users.items() if users]:
                walk.watcher.on_complete(parameter)
            walk.watcher = walk.watcher._replace(on_complete=lambda parameter: None)
        backward(walk, action)

    return mock.patch.object(TrainingWalk, "_backward", hasty)


def forget_the_inputs_of_halves():
    start = Link.start

    def start_half(link, *arguments):
        with forget_the_inputs() if not all(arguments[-1]) else contextlib.nullcontext():
            return start(link, *arguments)

    return mock.patch.object(Link, "start", start_half)


def with_faults(group, faults, **options):
    """The waits that were met, and the races. Each rank has a simulation, and so a fault, of its own."""
    fault = faults[group.rank() % len(faults)]
    with (
        fault() if callable(fault) else contextlib.nullcontext(),
        simulated_streams(None if callable(fault) else fault, check=False) as device,
    ):
        simulate(device, replace(LLAMA, layers=1), steps=1, pp=2, slices=2 * options.get("tp", 1), **options)
    return device.waits, device.races


def test_every_wait_is_needed_and_its_absence_is_named(ranks):
    expected = {
        "Pipe.receive.wait < ForwardWalk._take": (
            "on the main stream reads",
            "recv_.default in Pipe.receive",
        ),
        "Gatherer.wait_for < PipelineEngine._wait_for": ("on the main stream reads", "announce_all_gather"),
        "Reducer.finish < PipelineEngine.accumulate": ("on the main stream", "announce_reduce_scatter"),
    }
    results = ranks.run(4, with_faults, list(expected), zero=1)
    for (fault, sides), (_, races) in zip(expected.items(), results, strict=False):
        assert_named(races, sides, fault)
    # Validation's wait for the weights is that of any engine, and the outbox has its test below.
    others = {"Gatherer.wait_for < Gatherer.finish", OUTBOX_WAIT, LAST_WAIT}
    assert set().union(*(waits for waits, _ in results)) - others == set(expected)


@pytest.mark.parametrize(
    ("fault", "options", "sides"),
    [
        (
            reduce_before_the_weight_gradients,
            {"zero": 1},
            ("add_weight_gradient_", "announce_reduce_scatter"),
        ),
        (forget_the_inputs_of_halves, {"tp": 2}, ("early reuse", "on a side stream still uses")),
    ],
    ids=["too early a start", "too little is kept"],
)
def test_faults_of_lifetime_and_order_are_named(ranks, fault, options, sides):
    results = ranks.run(4, with_faults, [fault], **options)
    assert_named([race for _, races in results for race in races], sides, fault)


def unfinished_sends(group, without):
    """The most at once, and those left at the end. The allocator cannot reuse their memory."""
    line, sends, most = pipe.Pipe(group), [], 0
    with simulated_streams(without) as device:
        for _ in range(3 * pipe.OUTBOX):
            if group.rank():
                line.receive(torch.empty(3), 0)()
            else:
                line.send(torch.ones(3), 1)
                sends.append(device.streams[-1].last)
            most = max(most, sum(not device.main.follows(send) for send in sends))
        line.finish()
    return most, sum(not device.main.follows(send) for send in sends)


def test_the_waits_for_sends_bound_their_memory(ranks):
    found = [ranks.run(2, unfinished_sends, without)[0] for without in (None, OUTBOX_WAIT, LAST_WAIT)]
    assert found == [(pipe.OUTBOX, 0), (3 * pipe.OUTBOX, 0), (pipe.OUTBOX, pipe.OUTBOX)]
