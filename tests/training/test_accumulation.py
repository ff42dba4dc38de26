"""The queue's matmuls add weight gradients straight to the engine's sums."""

import dataclasses
import re
from unittest import mock

import pytest
import torch
from torch._inductor.utils import run_and_get_code

from stretto.nn import LanguageModel
from stretto.ops import cross_entropy
from stretto.overlap import gradients
from stretto.training.engines import build_engine
from tests.ranks import DEVICE, assert_near
from tests.training.engine_tools import (
    GPT2,
    LENGTH,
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

UNTIED = dataclasses.replace(LLAMA, vocab_size=128, kv_heads=3, head_bias=True)


def through_autograd(group, tp, options):
    """The result of training, and the matrices whose gradient was a tensor of its own."""
    with mock.patch.object(gradients, "_add", wraps=gradients._add) as spy:
        result = trained(group, tp, 1, UNTIED, 2, **options)
    return result, [tuple(call.args[1].shape) for call in spy.call_args_list if call.args[1].dim() == 2]


@pytest.mark.parametrize(
    ("size", "tp", "options"),
    [
        (1, 1, {"slices": 2, "recompute": "cheap"}),
        (4, 2, {}),
        (4, 2, {"recompute": "full"}),
        (4, 4, {}),  # the ranks share KV heads
        (4, 2, {"compiled": "aot_eager"}),
        (1, 1, {"compiled": "aot_eager", "recompute": "full"}),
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


def test_inductor_leaves_the_weight_gradients_to_the_queue_and_fuses_the_residual_with_the_norm():
    torch._dynamo.reset()
    config = dataclasses.replace(GPT2, block="parallel_one_norm")
    engine, rows = make_engine(None, 1, 0, config, compiled=True), rows_of(0)
    _, (forward, backward) = run_and_get_code(engine.accumulate, [batch_of(rows)], 1 / targets_of(rows))
    assert_near(engine.step(0.0), reference(config, 1)[0][0, 1], 1e-4)
    assert re.search(r"_fused_\w*add\w*rsqrt", forward)
    assert len(re.findall(r"extern_kernels\.(?:add)?mm\(", backward)) == 4  # the inputs' gradients alone


def test_a_head_that_a_gpu_pads_adds_to_its_sum_too():
    with mock.patch.object(cross_entropy, "_alignment", return_value=48):
        result, shapes = through_autograd(None, 1, {})
    assert_matches([result], reference(UNTIED, 2))
    assert shapes == [(128, UNTIED.hidden_size)] * 6  # the embedding's, in each of six passes


def test_lora_factors_make_no_gradient_of_their_own(ranks):
    results, shapes = zip(*ranks.run(4, through_autograd, 4, {"lora": True}), strict=True)
    assert_matches(results, reference(UNTIED, 2, True))
    assert not set().union(*shapes)


@pytest.mark.parametrize("compiled", [False, True])
def test_the_queue_keeps_no_factor_that_a_step_is_to_recompute(compiled):
    engine, kept = make_engine(None, 1, 0, UNTIED, compiled=compiled, recompute="full"), set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: (x.stride()[-1:] != (0,) and kept.add(x.shape), x)[1], lambda x: x
    ):
        train(engine, range(1))
    tokens = 2 * LENGTH
    assert (tokens, UNTIED.hidden_size) in kept and (tokens, UNTIED.ffn_size) not in kept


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
