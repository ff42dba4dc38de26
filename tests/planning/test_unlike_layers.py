"""Planning for models whose layers differ, in the proportions of Qwen3.5 and of Gemma 4."""

import math
import re
from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.live_bytes import measure_step
from stretto.comm.mesh import Mesh
from stretto.models.config import GPTConfig
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec, FeedForwardSpec, LayerSpec, RopeSpec
from stretto.nn.costs import Arithmetic, horizon
from stretto.ops import delta_rule_chunks
from stretto.ops.cpu import matmul
from stretto.planning.blueprint import Blueprint
from stretto.planning.candidate import Candidate
from stretto.planning.estimate import flops_per_token, memory_by_rank
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.layout import Layout
from stretto.planning.measuring import device, measure_device
from stretto.planning.rates import LinkSpeed, Rates
from stretto.planning.search import choose_in
from stretto.planning.space import Space
from stretto.planning.summary import summary
from tests.planning.test_plan import job
from tests.planning.test_step_time import ARITHMETIC, RATE

GPUS = Hardware.described(4, 80)


def model_of(layers, hidden, vocab):
    return GPTConfig(vocab, hidden, 1, 1, norm="rms", positions="rope", tied=False).with_layers(layers)


def recurrent(unit, vocab=64):
    """Three DeltaNet layers and one of gated attention. A head has `unit` values."""
    feed = FeedForwardSpec(12 * unit)
    attention = AttentionSpec(4, 2, unit, rope=RopeSpec(unit // 4), qk_norm="head", gated=True)
    layers = [LayerSpec(DeltaNetSpec(2, 4, unit, unit), feed)] * 3 + [LayerSpec(attention, feed)]
    return model_of(layers, 4 * unit, vocab)


def windowed(unit, vocab=64, window=32):
    """Layers with a window and with wide heads. The last two read the keys and values of the first two."""
    near = AttentionSpec(4, 2, unit, window, RopeSpec(unit), qk_norm="head", value_norm=True)
    far = replace(near, window=None, head_size=2 * unit, rope=RopeSpec(2 * unit))
    mixers = [near, far, replace(near, kv_from=0), replace(far, kv_from=1)]
    layers = [
        LayerSpec(mixer, FeedForwardSpec(size * unit, "gelu_tanh"), "both", embedding_size=unit)
        for mixer, size in zip(mixers, (8, 8, 16, 16), strict=True)
    ]
    return model_of(layers, 4 * unit, vocab)


def space_of(shape, overrides="", hardware=GPUS):
    return Space(job(overrides)[0], Blueprint(shape), hardware)


def estimate_and_peak(_, shape, tp, pp, overrides):
    """Of what a step adds on this rank."""
    keys = f"device=cpu data.seq_len=1024 train.global_batch=1 parallel.tp={tp} parallel.pp={pp} {overrides}"
    space = space_of(shape, keys, Hardware("cpu", tp * pp, GIB))
    choice = choose_in(space, Rates.assumed("cpu"))
    with (
        Mesh(tp, "cpu", pp=pp) as mesh,
        mock.patch.object(matmul, "MKL_IS_SLOW", False),
        mock.patch.object(delta_rule_chunks, "CPU_BLOCK", 2**14),  # its few MB would outweigh this model
    ):
        needs = memory_by_rank(choice.model, choice.plan, 1024)[mesh.pp_rank]
        return needs["activations"], measure_step(space.config, choice.model, choice.plan, mesh).growth


@pytest.mark.parametrize("model", [recurrent, windowed])
@pytest.mark.parametrize(
    ("tp", "pp", "overrides"),
    [
        (1, 1, "train.recompute=none"),
        (1, 1, "train.recompute=full"),
        (2, 2, "train.recompute=none parallel.slices=4 parallel.stages=1"),
    ],
)
def test_the_estimate_is_near_the_live_bytes(ranks, model, tp, pp, overrides):
    found = ranks.run(tp * pp, estimate_and_peak, model(32), tp, pp, overrides)
    assert all(0.93 * peak < estimate < 1.25 * peak for estimate, peak in found)


@pytest.mark.parametrize("model", [recurrent, windowed])
def test_utilisation_counts_no_table_as_a_matmul(model):
    facts = space_of(model(32, vocab=4096)).narrowest
    built = facts.blueprint.build(None).to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        built(torch.zeros(1, 4, dtype=torch.int64))
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    assert flops_per_token(facts, 1) * 4 == pytest.approx(3 * counted, 0.05)


def test_only_layers_without_a_window_cost_more_on_longer_rows():
    for shape, queries in ((recurrent(32), 4 * 32), (windowed(32), 2 * 4 * 64)):
        facts = space_of(shape).narrowest
        growth = flops_per_token(facts, 2**17) - flops_per_token(facts, 2**16)
        assert growth == pytest.approx(12 * queries * 2**15, 1e-4)


def seconds(shape, seq_len, rates=ARITHMETIC, **layout):
    layout = Layout(1, 1, 1, 0, "none", 1, 1, 1)._replace(**layout)
    hardware = Hardware.described(layout.pp * layout.tp, 1000)
    space = space_of(shape, f"data.seq_len={seq_len} train.global_batch=1", hardware)
    return Candidate(space, layout, rates).option.time.seconds


def test_a_step_takes_as_long_as_each_layers_own_arithmetic():
    for shape in (recurrent(64), windowed(64)):
        # A recurrence's backward is three times its forward, and is counted as twice.
        found = seconds(shape, 4096, replace(ARITHMETIC, recurrence=RATE * 4 / 3))
        assert found == pytest.approx(
            flops_per_token(space_of(shape).narrowest, 4096) * 4096 / 2 / RATE, 0.01
        )


def test_a_cut_sends_the_values_that_later_layers_read():
    shape, bus = windowed(64), 1e3
    slow = replace(ARITHMETIC, bus=LinkSpeed(bus, 0.0))
    # The stream, the tokens' embedding, the weight of its norm, and the keys and values for the last layer.
    values = 256 + 256 + 64 + 2 * 2 * 128
    assert seconds(shape, 512, slow, pp=2) == pytest.approx(2 * 512 * 2 * values / bus, 0.01)


def test_slices_are_cut_by_the_attention_that_grows_along_a_row():
    near, far = Arithmetic(1000, 0, 10, window=50), Arithmetic(1000, 0, 10, window=math.inf)
    assert horizon([far] * 4) == horizon([near] * 4) == 100
    assert horizon([near] * 3 + [far]) == 4 * 100 + 3 * 2 * 50
    assert horizon([near] * 4, longest_flat=50) == horizon([Arithmetic(1000, recurrence=10)]) == math.inf


def test_a_group_is_no_wider_than_the_layer_with_the_fewest_heads_allows():
    feed = FeedForwardSpec(64)
    layers = [LayerSpec(AttentionSpec(8, 8, 8), feed), LayerSpec(DeltaNetSpec(1, 2, 8, 8), feed)]
    space = space_of(model_of(layers, 32, 64), "train.global_batch=8")
    assert {tp for tp, _ in space.meshes} == {1, 2}
    assert 3 in space.zeros(1, 1, "none") and 3 not in space.zeros(2, 1, "none")


def test_stages_spread_the_layers_tables_and_the_summary_counts_thirds():
    space = space_of(windowed(64, vocab=2**20), "parallel.pp=4 parallel.stages=1")
    choice = choose_in(space, Rates.assumed("cuda"))
    weights = sum(needs["weights"] for needs in choice.plan.pipeline.memory)
    assert weights == 2 * choice.model.parameters.trained > 2 * 2**20 * (2 * 256 + 4 * 64)
    spans = re.findall(r"\(([\d.]+)-([\d.]+)\)", summary(space.config, choice, {}))
    assert spans[0][0] == "0" and spans[-1][1] == "4"
    assert all(re.fullmatch(r"\d(\.[37])?", mark) for span in spans for mark in span)


def test_each_kind_of_mixer_is_timed():
    def timed(shape):
        with (
            mock.patch.object(device, "ROUNDS", (1, 1)),
            mock.patch.object(device, "attention", wraps=device.attention) as attention,
        ):
            rates = measure_device(job("")[0], shape, Hardware("cpu", 1, GIB), torch.device("cpu"))
        return {call.args[0].shape[-1] for call in attention.call_args_list}, rates.recurrence is not None

    before = torch.get_rng_state()
    assert timed(windowed(16)) == ({16, 32}, False)
    assert timed(recurrent(16)) == ({16}, True)
    assert timed(model_of(recurrent(16).all_layers()[:1], 64, 64)) == (set(), True)
    assert torch.equal(torch.get_rng_state(), before)
