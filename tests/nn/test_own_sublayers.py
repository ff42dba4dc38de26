"""Sublayers written outside the package get both splits, with no scheduling code."""

import sys

import pytest
import torch

from stretto import StrettoError, nn
from stretto.nn.inspection import Traits
from tests.nn import dense
from tests.nn.cases import CONFIGS, assert_gradients, gradients, loaded, randn
from tests.ranks import DEVICE, assert_near


class Shift(torch.nn.Module):
    """Mixes each token with the one before it, and has an ordinary parameter."""

    def __init__(self, group):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.randn(10))
        self.up = nn.ColumnParallelLinear(10, 7, group=group)
        self.down = nn.RowParallelLinear(7, 10, group=group)

    def forward(self, x, context):
        inner = self.up(x * self.gain)
        before = context.extend(inner).roll(1, 0)[-len(x) :] * (context.positions > 0)[:, None]
        return 0.5 * self.down((inner + before).tanh())


def dense_shift(x, weights, name, config):
    inner = dense.linear(x * weights[f"{name}.gain"], weights, f"{name}.up")
    return 0.5 * dense.linear(
        (inner + torch.cat([0 * inner[:1], inner[:-1]])).tanh(), weights, f"{name}.down"
    )


def dense_feed_forward(x, weights, name, config):
    return dense.linear(dense.linear(x, weights, f"{name}.0").sin(), weights, f"{name}.2")


class Sin(torch.nn.Module):
    def forward(self, x):
        return x.sin()


class OwnNorm(torch.nn.LayerNorm):
    pass


def feed_forward(group, parallel):
    if parallel:
        return torch.nn.Sequential(
            nn.ColumnParallelLinear(10, 5, group=group), Sin(), nn.RowParallelLinear(5, 10, group=group)
        )
    return torch.nn.Sequential(torch.nn.Linear(10, 5), Sin(), torch.nn.Linear(5, 10))


def check_own(group, name, rows, parallel):
    config, kind = CONFIGS[name], nn.DecoderBlock if name == "gpt2" else nn.DecoderBlockJ
    norms = (torch.nn.LayerNorm, OwnNorm)
    blocks = [
        kind(Shift(group), feed_forward(group, parallel), *(n(10, config.norm_eps) for n in norms))
        for _ in range(2)
    ]
    decoder = nn.ParallelContextDecoder(
        blocks, torch.nn.LayerNorm(10, config.norm_eps), slices=2, recompute="full"
    )
    decoder, weights = loaded(decoder.to(DEVICE, torch.float64))
    x, offsets = randn(rows, 9, 10), [0, 2, rows * 9]
    y = decoder(x.to(DEVICE), offsets)
    expected = dense.decoder(
        x, weights, config, offsets, attention=dense_shift, feed_forward=dense_feed_forward
    )
    assert_near(y, expected, 1e-10)
    y.sin().sum().backward()
    assert_gradients(decoder, gradients(expected.sin().sum(), weights))


@pytest.mark.parametrize("parallel", [True, False])
@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("name", ["gpt2", "neox"])
def test_own_sublayers_match_the_dense_model(ranks, name, rows, parallel):
    ranks.run(3, check_own, name, rows, parallel)


def start_unseeded(group):
    torch.manual_seed(group.rank())
    attention = nn.Attention(10, 2, 1, group=group, device=DEVICE)
    block = nn.DecoderBlock(attention, Shift(group), nn.LayerNorm(10), nn.LayerNorm(10))
    return torch.cat([block.feed_forward.gain, attention.qkv.shared_weight.flatten().cpu()]).tolist()


def test_replicated_parameters_start_equal_whatever_the_seeds(ranks):
    first, second = ranks.run(2, start_unseeded)
    assert first == second


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (
            lambda: [nn.ColumnParallelLinear(4, 6), nn.RowParallelLinear(6, 4), torch.nn.Tanh()],
            "term of a sum",
        ),
        (lambda: [nn.ColumnParallelLinear(4, 6)], "must end with a RowParallelLinear"),
        (lambda: [nn.ColumnParallelLinear(4, 4, gather_output=True)], "collective of its own"),
    ],
)
def test_a_sublayer_that_would_be_wrong_is_refused(layers, message):
    with pytest.raises(StrettoError, match=message):
        nn.DecoderBlockJ(nn.Attention(4, 1), torch.nn.Sequential(*layers()), nn.LayerNorm(4), None)(
            torch.ones(3, 4)
        )


def forget_a_group(group):
    with pytest.raises(StrettoError, match="same group="):
        nn.DecoderBlockJ(nn.Attention(4, 2, group=group), nn.FeedForward(4, 4), nn.LayerNorm(4), None)


def test_a_forgotten_group_is_refused(ranks):
    ranks.run(2, forget_a_group)


class Fickle(Shift):
    def forward(self, x, context):
        return super().forward(x, context) if context.positions[0] else self.down(self.up(x))


def test_a_sublayer_that_mixes_only_later_slices_is_refused():
    block = nn.DecoderBlock(Fickle(None), feed_forward(None, True), nn.RMSNorm(10), nn.RMSNorm(10))
    with pytest.raises(StrettoError, match="same calls of its context"):
        nn.ParallelContextDecoder([block], slices=2)(torch.randn(1, 8, 10))


class Summarising(Shift):
    def forward(self, x, context):
        return self.down(self.up(x) + context.extend(self.up(x)[-1:])[0])


def test_extending_by_other_than_one_value_a_token_is_refused():
    """A pipeline keeps room for every token, and the next slice would read what nobody had written."""
    block = nn.DecoderBlock(Summarising(None), feed_forward(None, True), nn.RMSNorm(10), nn.RMSNorm(10))
    with pytest.raises(StrettoError, match=r"one value for each of the slice's \d tokens, not 1"):
        nn.ParallelContextDecoder([block], slices=2)(torch.randn(1, 8, 10))


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_annotations_may_use_names_that_only_a_type_checker_imports():
    class Scaled(torch.nn.Module):
        def forward(self, x: States, context: Context) -> States:  # noqa: F821
            return x * context.positions[:, None]

    assert Traits.of(Scaled()).takes_context
