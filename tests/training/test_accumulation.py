"""The plain engine's products add weight gradients straight to its sums."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from stretto.nn import LanguageModel
from stretto.training.engines import build_engine, plain
from tests.ranks import DEVICE, assert_near
from tests.training.engine_tools import (
    GPT2,
    LLAMA,
    OPTIM,
    awkward,
    batch_of,
    make_engine,
    mesh_of,
    reference,
    rows_of,
    targets_of,
    train,
)
from tests.training.test_engines import assert_matches, trained

# A GPU's head adds its own gradient only if the vocabulary needs no padding.
UNTIED = dataclasses.replace(LLAMA, vocab_size=128, kv_heads=3, head_bias=True)


def through_autograd(group, tp, options):
    """The result of training, and the matrices whose gradient was a tensor of its own."""
    with mock.patch.object(plain, "_add", wraps=plain._add) as spy:
        result = trained(group, tp, 0, UNTIED, 2, **options)
    return result, {tuple(call.args[1].shape) for call in spy.call_args_list if call.args[1].dim() == 2}


@pytest.mark.parametrize(
    ("size", "tp", "options"),
    [
        (1, 1, {"slices": 2, "recompute": "cheap"}),
        (4, 2, {}),
        (4, 2, {"recompute": "full"}),
        (4, 2, {"compiled": "aot_eager"}),
        (1, 1, {"compiled": "aot_eager", "recompute": "cheap"}),
    ],
    ids=str,
)
def test_only_the_embedding_makes_a_gradient_of_its_own(ranks, size, tp, options):
    results, shapes = zip(*ranks.run(size, through_autograd, tp, options), strict=True)
    assert_matches(results, reference(UNTIED, 2))
    assert set().union(*shapes) == {(128 // tp, UNTIED.hidden_size)}


@pytest.mark.parametrize("dropout", [{}, {"attention_dropout": 0.2}, {"dropout": 0.2}], ids=str)
@pytest.mark.parametrize("recompute", ["none", "cheap", "full"])
def test_compiled_steps_may_recompute_what_is_random(recompute, dropout):
    config = dataclasses.replace(GPT2, block="parallel_one_norm", **dropout)
    found, expected = (
        train(make_engine(None, 1, 0, config, slices=2, **options), range(2))
        for options in ({"compiled": "aot_eager", "recompute": recompute}, {})
    )
    # A GPU's compiled dropout draws other masks.
    assert_near(found, expected, 0.2 if dropout and DEVICE.type == "cuda" else 1e-4)


def test_inductor_adds_in_place_and_fuses_the_residual_with_the_norm():
    torch._dynamo.reset()
    config = dataclasses.replace(GPT2, block="parallel_one_norm")
    engine, rows = make_engine(None, 1, 0, config, compiled=True), rows_of(0)
    _, (forward, backward) = run_and_get_code(engine.accumulate, batch_of(rows), 1 / targets_of(rows), True)
    assert_near(engine.step(0.0), reference(config, 1)[0][0, 1], 1e-4)
    assert re.search(r"_fused_\w*add\w*rsqrt", forward)
    # Each product gets one of the graph's inputs, and not a copy of it.
    assert len(re.findall(r"add_weight_gradient_\.default\(primals_", backward)) == 4


class Masked(LanguageModel):
    """A user's class that changes a gradient on its way."""

    def forward(self, *arguments, **options):
        if not self.head.weight._backward_hooks:
            self.head.weight.register_hook(torch.zeros_like)
            self.decoder.blocks[0].feed_forward.up.weight.register_hook(torch.zeros_like)
        return super().forward(*arguments, **options)


def test_a_users_hooks_still_get_their_gradients():
    model = Masked(UNTIED, device="meta")
    engine = build_engine(model, awkward, mesh_of(None, 1), dataclasses.replace(OPTIM, weight_decay=0.0))
    before = {name: parameter.clone() for name, parameter in model.named_parameters()}
    train(engine, range(1))
    unchanged = {name for name, now in model.named_parameters() if torch.equal(now, before[name])}
    assert unchanged == {"head.weight", "decoder.blocks.0.feed_forward.up.weight"}
