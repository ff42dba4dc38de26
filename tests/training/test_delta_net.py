"""Gated DeltaNet in the engines."""

from dataclasses import replace

import torch

from stretto.models.layer_spec import DeltaNetSpec
from tests.ranks import WORLD, assert_near
from tests.training.engine_tools import LLAMA, OPTIM, make_engine, reference, state_of, train
from tests.training.test_engines import assert_matches, trained
from tests.training.test_graphs import DTYPE, TOLERANCE, grads_of, on_tape, same_shapes


def with_heads(key_heads, value_heads):
    mixer = DeltaNetSpec(key_heads, value_heads, 16, 16)  # sizes that flash-linear-attention takes
    return LLAMA.with_layers([replace(LLAMA.layer(0), mixer=mixer)])


def replayed(group, config):
    engine = make_engine(group, 2, 1, config, dtype=DTYPE, graphs=True, slices=3)
    with on_tape(grads_of(engine)):
        history = train(engine, range(4), same_shapes)
    assert engine.graphs.training.graphs
    engine.release()
    return history, state_of(engine)


def test_graphs_replay_the_hand_over_on_other_documents(ranks):
    config = with_heads(1, 3)
    assert_matches(ranks.run(WORLD, replayed, config), reference(config, 4, False, same_shapes), TOLERANCE)


def test_zero_3_trains_with_a_rank_that_has_no_value_head(ranks):
    config = with_heads(1, 1)
    assert_matches(ranks.run(4, trained, 2, 3, config, 2), reference(config, 2))


def test_the_decay_keeps_small_updates_in_bf16_and_has_no_weight_decay():
    optim = replace(OPTIM, eps=1e-12, weight_decay=100.0)
    engine = make_engine(None, 1, 0, with_heads(2, 4), dtype=torch.bfloat16, optim=optim)
    before = state_of(engine)
    train(engine, [0], lr=1e-5)
    for name in ("A_log", "dt_bias"):
        key = f"weights/decoder.blocks.0.attention.decay.{name}"
        assert not torch.equal(before[key], before[key].bfloat16().float())
        assert_near((state_of(engine)[key] - before[key]).abs(), [1e-5] * 4, 0.01)  # Adam's first step
