"""Predicted times, in cases that can be worked out by hand."""

from dataclasses import replace

import pytest

from stretto.planning.candidate import Candidate
from stretto.planning.estimate import flops_per_token
from stretto.planning.hardware import Hardware
from stretto.planning.layout import Layout
from stretto.planning.rates import LinkSpeed, Rates
from stretto.planning.traffic import collective
from tests.planning.test_search import space_of

LAYERS, HIDDEN, TOKENS, RATE = 16, 4096, 2048, 1e14
MODEL = f"model=llama-8b model.layers={LAYERS} model.vocab_size=1024 data.seq_len={TOKENS}"
# Only arithmetic takes time. Attention's backward is 2.5 times its forward, and is counted as twice.
FREE = LinkSpeed(1e30, 0.0)
ARITHMETIC = Rates((1,), (RATE,), RATE * 3.5 / 3, 1e30, 1e30, 0.0, True, FREE, FREE)


def predicted(rows, bus=1e30, keys="", per_node=8, rates=ARITHMETIC, **layout):
    fields = {"pp": 1, "tp": 1, "replicas": 1, "zero": 0, "recompute": "none", "slices": 1, "stages": 1}
    layout = Layout(**fields | {"micro_batch": 1} | layout)
    hardware = Hardware.described(layout.pp * layout.tp * layout.replicas, 1000, per_node)
    space = space_of(f"{MODEL} train.global_batch={rows} {keys}", hardware)
    return Candidate(space, layout, replace(rates, bus=LinkSpeed(bus, 0.0))).option.time


def alone():
    return predicted(1).seconds


def parameters():
    return space_of(MODEL, Hardware.described(1, 80)).narrowest.parameters.trained


def tp_bytes(tp):
    """What a rank sends for one row: an all-reduce after the embedding and each step, in both passes."""
    return 2 * (2 * LAYERS + 1) * 2 * (tp - 1) / tp * 2 * TOKENS * HIDDEN


def test_one_device_takes_as_long_as_its_arithmetic():
    model = space_of(MODEL, Hardware.described(1, 80)).narrowest
    assert alone() == pytest.approx(flops_per_token(model, TOKENS) * TOKENS / 2 / RATE, 1e-3)
    assert predicted(1, recompute="full").seconds == pytest.approx(4 / 3 * alone(), 0.01)
    assert predicted(1, keys="lora.rank=8").seconds == pytest.approx(2 / 3 * alone(), 0.03)


def test_short_documents_cost_what_a_window_does():
    packed = predicted(1, rates=replace(ARITHMETIC, window=128)).seconds
    assert packed == predicted(1, keys="model.window=128").seconds < alone()


def test_the_fuller_rank_and_filler_rows_set_the_pace():
    assert predicted(1, tp=4).seconds == pytest.approx(alone() / 4)
    assert predicted(1, tp=3).seconds > 1.02 * alone() / 3
    assert predicted(5, replicas=4).seconds == pytest.approx(2 * alone())


@pytest.mark.parametrize("ratio", [0.25, 1, 4])
def test_slices_hide_exchanges_as_far_as_there_is_compute(ratio):
    compute = 8 * alone() / 4
    bus = 8 * tp_bytes(4) / (ratio * compute)
    blocking, lone, carried = (
        predicted(8, bus, tp=4, slices=slices, micro_batch=rows).seconds / compute
        for slices, rows in ((1, 8), (2, 8), (2, 1))
    )
    assert blocking == pytest.approx(1 + ratio)
    # The forward pass has a third of the compute for half of the wire, until weight gradients move into it.
    assert lone == pytest.approx(max(1 / 3, ratio / 2) + max(2 / 3, ratio / 2), 0.05)
    assert max(1, ratio) <= carried < (0.95 if ratio == 1 else 1.02) * lone


def test_the_int8_wire_halves_the_wait():
    exact, int8 = (predicted(1, 1e9, f"parallel.wire={wire}", tp=2).exchanges for wire in ("exact", "int8"))
    assert int8 == pytest.approx(exact * 66 / 128)


def test_a_pipeline_waits_for_the_exchanges_of_its_stages():
    wire = 16 * tp_bytes(4) / 1e8
    time = predicted(16, 1e8, pp=2, tp=4, slices=2)
    assert time.compute == pytest.approx(16 * alone() / 8)
    assert time.compute + time.exchanges == pytest.approx(wire / 2, 0.03)


def test_slices_shrink_a_pipelines_bubble():
    whole, sliced = (predicted(1, pp=4, slices=slices) for slices in (1, 16))
    assert whole.compute == pytest.approx(alone() / 4) == sliced.compute
    assert whole.bubble > 1.9 * whole.compute and sliced.bubble < 0.2 * sliced.compute


@pytest.mark.parametrize(("zero", "sent"), [(0, 8), (1, 4 + 2), (2, 3 * 4 + 2), (3, 3 * (4 + 2 + 2))])
def test_on_a_slow_link_replicas_wait_for_the_bytes_of_their_stage(zero, sent):
    time = predicted(12, 1e6, replicas=4, zero=zero)
    assert time.replicas == pytest.approx(sent * parameters() * 3 / 4 / 1e6, 1e-3)


def test_replicas_hide_their_traffic_behind_one_micro_batch():
    bus = 6 * parameters() / 2 / (0.5 * alone())
    assert predicted(2, bus, replicas=2, zero=1).replicas < 0.05 * alone()
    plain = "parallel.overlap_reduction=false parallel.overlap_gather=false"
    assert predicted(2, bus, plain, replicas=2, zero=1).replicas == pytest.approx(0.5 * alone())


def test_replicas_hold_up_exchanges_that_need_most_of_the_same_link():
    """The link has time for the weights beside a forward pass, but gives them half of it at once."""
    layout = {"tp": 2, "replicas": 2, "zero": 1, "slices": 2, "micro_batch": 8}
    bus = 8 * tp_bytes(2) / 2 / (0.8 * 8 * alone() / 2 / 3)
    shared = predicted(16, bus, **layout).replicas
    apart = predicted(
        16, bus, per_node=2, rates=replace(ARITHMETIC, network=LinkSpeed(2 * bus, 0.0)), **layout
    ).replicas
    gathering = 2 * parameters() / 2 / 2 / bus
    assert apart + 0.3 * gathering < shared < apart + 2 * gathering


def test_only_what_leaves_a_node_waits_for_the_network():
    rates = replace(ARITHMETIC, network=LinkSpeed(1e8, 0.0))
    within, across = (predicted(2, rates=rates, per_node=n, tp=4, replicas=2, zero=1) for n in (8, 4))
    assert within.replicas < 1e-9 and across.exchanges < 1e-9
    # All four ranks of a node send half of their share.
    assert across.replicas == pytest.approx(6 * parameters() / 2 / 1e8, 0.01)
    near, far = (predicted(1, rates=rates, per_node=n, pp=4, recompute="full").seconds for n in (4, 2))
    assert far - near == pytest.approx(2 * 2 * TOKENS * HIDDEN / 1e8)


def test_a_ring_enters_a_node_once_and_gloo_sends_to_every_rank():
    rates, gpus = replace(ARITHMETIC, network=LinkSpeed(1.0, 0.0)), Hardware.described(8, 80, 4)
    assert collective(gpus, rates, 8, 1).per_byte == 7 / 8
    assert collective(replace(gpus, device="cpu"), rates, 8, 1).per_byte == 4 * 4 / 8


def test_the_host_limits_a_gpu_only_without_graphs():
    slow_host = replace(ARITHMETIC, host=1.0)
    assert predicted(1, rates=slow_host).seconds == pytest.approx(alone())
    assert predicted(1, keys="train.graphs=false", rates=slow_host).seconds > 2 * 2 * LAYERS
