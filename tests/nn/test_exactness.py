"""Every layout gives the dense model's outputs and gradients."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from stretto.nn import ContextDecoder, GPTConfig, LayerNorm, ParallelContextDecoder, RMSNorm, build_block
from tests.nn import dense
from tests.nn.cases import CONFIGS, assert_gradients, batch, build, check_loss, gradients, loaded, randn
from tests.ranks import DEVICE, assert_near


def check_decoder(group, config, slices, rows, length, offsets):
    factory = {"dtype": torch.float64, "device": DEVICE}
    blocks = [build_block(config, group, **factory) for _ in range(config.layers)]
    norm = (LayerNorm if config.norm == "layer" else RMSNorm)(config.hidden_size, config.norm_eps, **factory)
    decoder, weights = loaded(
        ParallelContextDecoder(blocks, norm, slices=slices) if slices else ContextDecoder(blocks, norm)
    )
    x, pull = randn(rows, length, config.hidden_size), randn(rows, length, config.hidden_size, seed=3)
    ours, theirs = x.to(DEVICE, copy=True).requires_grad_(), x.requires_grad_()
    y, expected = decoder(ours, offsets), dense.decoder(theirs, weights, config, offsets)
    y.backward(pull.to(DEVICE))
    grads = gradients((expected * pull).sum(), weights | {"x": theirs})
    assert_near(y, expected, 1e-10, "output")
    assert_near(ours.grad, grads["x"], 1e-10, "input gradient")
    assert_gradients(decoder, grads)


def check_model(group, config, slices, rows, length, offsets, **options):
    model, weights = build(group, config, slices=slices, **options)
    ids, labels = batch(model.config, rows, length)
    assert_near(
        model(ids, offsets=offsets), dense.logits(ids, weights, model.config, offsets), 1e-10, "logits"
    )
    check_loss(model, weights, ids, labels, offsets)


BATCHES = [(1, 11, None), (1, 11, [0, 1, 7, 11]), (3, 7, [0, 3, 7, 14, 19, 21])]


def check_all_slices(group, name):
    """The models take turns, so that at each size every batch meets every count of slices."""
    for turn, shape in enumerate(BATCHES, list(CONFIGS).index(name)):
        check_decoder(group, CONFIGS[name], None, *shape)
        check_decoder(group, CONFIGS[name], 1 + (turn + 2) % 4, *shape)
        check_model(group, name, 1 + turn % 4, *shape)


@pytest.mark.parametrize("tp", [1, 2, 3, 4])
@pytest.mark.parametrize("name", CONFIGS)
def test_both_splits_match_the_dense_model(ranks, name, tp):
    ranks.run(tp, check_all_slices, name)


@pytest.mark.parametrize(("heads", "kv_heads", "tp"), [(8, 1, 2), (8, 2, 4), (9, 3, 2), (2, 2, 3), (1, 1, 4)])
@pytest.mark.parametrize("length", [1, 3, 7])
def test_no_shape_is_refused(ranks, heads, kv_heads, tp, length):
    config = GPTConfig(3, 6, 1, heads, kv_heads, head_size=2, ffn_size=3, max_positions=7)
    ranks.run(tp, check_model, config, 2, 1, length, None)


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize(
    "options",
    [{"lora": 2}, {"recompute": "cheap"}, {"recompute": "full"}, {"sparse_embedding": True}],
    ids=str,
)
def test_options_leave_the_result_alone(ranks, options, tp):
    ranks.run(tp, check_model, "llama", 3, 2, 9, [0, 4, 9, 18], **options)


@st.composite
def cases(draw):
    kv_heads, flag = draw(st.integers(1, 3)), st.booleans()
    config = GPTConfig(
        vocab_size=draw(st.integers(2, 30)),
        hidden_size=draw(st.integers(3, 9)),
        layers=draw(st.integers(1, 2)),
        heads=kv_heads * draw(st.integers(1, 3)),
        kv_heads=kv_heads,
        head_size=draw(st.sampled_from([2, 4, 6])),
        ffn_size=draw(st.integers(1, 9)),
        block=draw(st.sampled_from(["sequential", "parallel", "parallel_one_norm"])),
        norm=draw(st.sampled_from(["layer", "rms"])),
        activation=draw(st.sampled_from(["gelu", "gelu_tanh", "relu", "silu"])),
        positions=draw(st.sampled_from(["learned", "rope"])),
        window=draw(st.none() | st.integers(1, 6)),
        max_positions=12,
        **{
            name: draw(flag)
            for name in ("gated", "rope_interleaved", "qk_norm", "qkv_bias", "out_bias", "tied")
        },
    )
    rows, length = draw(st.integers(1, 4)), draw(st.integers(1, 12))
    offsets = sorted({0, rows * length, *draw(st.sets(st.integers(0, rows * length), max_size=5))})
    return draw(st.integers(1, 4)), config, draw(st.integers(1, 5)), rows, length, offsets


@settings(max_examples=40, derandomize=True, deadline=None, database=None)
@given(cases())
def test_random_models_match_the_dense_model(ranks, case):
    tp, *arguments = case
    ranks.run(tp, check_model, *arguments)
    ranks.run(tp, check_decoder, *arguments)
