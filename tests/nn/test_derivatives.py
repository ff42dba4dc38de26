"""Gradients of gradients, eagerly and from a captured graph."""

import pytest
import torch
from torch.autograd import gradgradcheck
from torch.func import functional_call
from torch.fx.experimental.proxy_tensor import make_fx

from stretto import StrettoError, nn
from tests.nn import dense
from tests.nn.cases import (
    CONFIGS,
    assert_shares,
    batch,
    build,
    gradients,
    loaded,
    randn,
    random_weights,
    share,
    trained,
)
from tests.ranks import DEVICE, assert_near


def derivative(loss, parameters, directions):
    """The gradient, differentiated along each direction in turn."""
    grads = torch.autograd.grad(loss, parameters, create_graph=True)
    for direction in directions:
        live = [(g, v) for g, v in zip(grads, direction, strict=True) if g.requires_grad]
        grads = torch.autograd.grad(
            [g for g, _ in live],
            parameters,
            [v for _, v in live],
            create_graph=direction is not directions[-1],
        )
    return grads


def expected_derivative(loss, weights, directions, names):
    grads = gradients(loss, weights, create_graph=True)
    for direction in directions:
        along = sum((grads[name] * direction[name].detach()).sum() for name in names)
        grads = gradients(along, weights, create_graph=True)
    return grads


def local(parts, whole):
    return [share(shard, whole[shard.name].detach()).to(DEVICE) for shard in parts]


def check_derivative(group, name, rows, order, **options):
    model, weights = build(group, name, slices=2, **options)
    parts, (ids, labels), offsets = trained(model), batch(model.config, rows), [0, 2, 7 * rows]
    directions = [random_weights(model, seed) for seed in range(1, order)]
    loss = model.loss(ids, labels, offsets=offsets)
    ours = derivative(loss, [shard.parameter for shard in parts], [local(parts, d) for d in directions])
    loss = dense.loss(ids, labels, weights, model.config, offsets)
    assert_shares(parts, ours, expected_derivative(loss, weights, directions, {s.name for s in parts}), 1e-9)


@pytest.mark.parametrize("rows", [1, 2])
@pytest.mark.parametrize("tp", [1, 2, 3])
@pytest.mark.parametrize("name", CONFIGS)
def test_hessian_vector_product(ranks, name, tp, rows):
    ranks.run(tp, check_derivative, name, rows, 2)


@pytest.mark.parametrize("options", [{"lora": 2}, {"recompute": "full"}], ids=str)
def test_hessian_vector_product_with_options(ranks, options):
    ranks.run(3, check_derivative, "llama", 1, 2, **options)


@pytest.mark.parametrize(("name", "tp"), [("gpt2", 1), ("gpt2", 2), ("gptj", 3), ("llama", 3)])
def test_third_derivative(ranks, name, tp):
    ranks.run(tp, check_derivative, name, 1, 3)


def check_through_logits(group):
    model, weights = build(group, "gpt2", slices=2)
    parts, (ids, _), direction = trained(model), batch(model.config), random_weights(model, 1)
    ours = derivative(model(ids).sin().sum(), [shard.parameter for shard in parts], [local(parts, direction)])
    value = dense.logits(ids, weights, model.config).sin().sum()
    assert_shares(parts, ours, expected_derivative(value, weights, [direction], weights), 1e-9)


def check_through_an_ordinary_input(group):
    config = CONFIGS["gpt2"]
    blocks = [nn.build_block(config, group) for _ in range(config.layers)]
    decoder = nn.ParallelContextDecoder(blocks, nn.LayerNorm(10), slices=2).to(DEVICE, torch.float64)
    decoder, weights = loaded(decoder)
    x, direction = randn(1, 7, 10).requires_grad_(), [[randn(1, 7, 10, seed=5)]]
    ours = derivative(decoder(x.to(DEVICE)).sin().sum(), [x], direction)
    assert_near(ours[0], derivative(dense.decoder(x, weights, config).sin().sum(), [x], direction)[0], 1e-9)


@pytest.mark.parametrize("case", [check_through_logits, check_through_an_ordinary_input])
def test_second_derivative_where_ordinary_tensors_meet_the_layers(ranks, case):
    ranks.run(3, case)


def check_capture(group, name, rows):
    model, _ = build(group, name, slices=2)
    parts, offsets = trained(model), [0, 2, 7 * rows]
    keys = [key for key, _ in model.named_parameters()]

    def product(parameters, direction, ids, labels):
        loss = functional_call(
            model, dict(zip(keys, parameters, strict=True)), (ids, labels), {"offsets": offsets}
        )
        return derivative(loss, parameters, [direction])

    def arguments(seed):
        parameters = [x.requires_grad_() for x in local(parts, random_weights(model, seed))]
        return (
            parameters,
            local(parts, random_weights(model, seed + 1)),
            *batch(model.config, rows, seed=seed),
        )

    graph = make_fx(product)(*arguments(10))
    with torch.no_grad():
        ours = graph(*arguments(20))
    weights, direction = random_weights(model, 20), random_weights(model, 21)
    loss = dense.loss(*batch(model.config, rows, seed=20), weights, model.config, offsets)
    assert_shares(parts, ours, expected_derivative(loss, weights, [direction], weights), 1e-9)


@pytest.mark.parametrize(("name", "tp", "rows"), [("gpt2", 2, 2), ("gptj", 3, 1)])
def test_captured_product_replays_on_new_values(ranks, name, tp, rows):
    ranks.run(tp, check_capture, name, rows)


def check_refusal(group, error, message, **options):
    model, _ = build(group, "gptj", slices=2, dtype=torch.float32, **options)
    parameters = list(model.parameters())
    with pytest.raises(error, match=message):
        derivative(model.loss(*batch(model.config)), parameters, [parameters])


def test_the_int8_wire_refuses_a_second_derivative(ranks):
    ranks.run(2, check_refusal, StrettoError, "int8", wire="int8")


def test_compiled_steps_refuse_a_second_derivative(ranks):
    ranks.run(1, check_refusal, RuntimeError, "double backward|create_graph", compiled="aot_eager")


TINY = {"vocab_size": 5, "hidden_size": 4, "layers": 1, "heads": 2, "kv_heads": 1, "ffn_size": 3}
LAYERS = {
    "column": lambda: nn.ColumnParallelLinear(4, 3),
    "row": lambda: nn.RowParallelLinear(4, 3),
    "embedding": lambda: nn.VocabParallelEmbedding(5, 3),
    "head": lambda: nn.VocabParallelHead(4, 5, bias=True),
    "layer norm": lambda: nn.LayerNorm(4),
    "rms norm": lambda: nn.RMSNorm(4),
    "block": lambda: nn.build_block(nn.GPTConfig(**TINY, positions="rope")),
    "block J": lambda: nn.build_block(nn.GPTConfig(**TINY, block="parallel")),
    "decoder": lambda: nn.ContextDecoder([nn.build_block(nn.GPTConfig(**TINY))]),
    "parallel decoder": lambda: nn.ParallelContextDecoder([nn.build_block(nn.GPTConfig(**TINY))], slices=2),
}


@pytest.mark.parametrize("name", LAYERS)
def test_gradgradcheck(name):
    layer, ids = LAYERS[name]().double(), torch.tensor([[4, 0, 2]])
    weights = random_weights(layer)

    def call(x, *values):
        inputs = {"embedding": (ids,), "head": (x, ids)}.get(name, (x,))
        return functional_call(layer, dict(zip(weights, values, strict=True)), inputs).sin()

    assert gradgradcheck(call, (randn(1, 3, 4).requires_grad_(), *weights.values()), fast_mode=True)
