"""Gated DeltaNet and a user's own scan give the dense model's results, however they are cut and sharded."""

import functools
from dataclasses import replace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F

from stretto import StrettoError, nn
from stretto.models import decoding
from stretto.overlap.history import StoredHistory
from stretto.overlap.slices import State
from tests.models.test_decoding import greedy
from tests.nn import dense
from tests.nn.cases import CONFIGS, assert_shares, batch, check_loss, gradients, loaded, randn
from tests.ops.test_delta_rule import convolution_by_token, rule_by_token
from tests.pipeline.test_exactness import summed_loss
from tests.pipeline.tools import mesh_of, staged, step
from tests.ranks import DEVICE, assert_near

CONFIG = replace(CONFIGS["llama"], layers=3)
KEY_SIZE, VALUE_SIZE, EPS = 3, 2, 0.01
FACTORY = {"device": DEVICE, "dtype": torch.float64}


class Average(torch.nn.Module):
    """A moving average of local features, whose rate depends on the token."""

    def __init__(self, group):
        super().__init__()
        self.up = nn.ColumnParallelLinear(10, 14, group=group, parts=2, **FACTORY)
        self.down = nn.RowParallelLinear(7, 10, group=group, **FACTORY)

    def forward(self, x, context):
        values, keep = self.up(x).chunk(2, -1)
        return self.down(context.scan(self.recur, x.new_zeros(values.shape[1]), values, keep.sigmoid()))

    def recur(self, state, positions, values, keep):
        states = []
        for t in range(values.shape[1]):
            state = state * keep[:, t] * (positions[:, t, None] > 0) + values[:, t]
            states.append(state)
        return torch.stack(states, 1), state


def dense_average(x, weights, name):
    states = [0]
    for values, keep in zip(*dense.linear(x, weights, f"{name}.up").chunk(2, -1), strict=True):
        states.append(states[-1] * keep.sigmoid() + values)
    return dense.linear(torch.stack(states[1:]), weights, f"{name}.down")


def dense_delta_net(x, weights, name):
    heads, conv = len(weights[f"{name}.decay.A_log"]), weights[f"{name}.conv.weight"][:, 0]
    values, positions = heads * VALUE_SIZE, torch.arange(len(x))[None]
    parts = list(dense.linear(x, weights, f"{name}.inputs").split([len(conv), values, heads, heads], 1))
    for i in range(4):
        if (a := weights.get(f"{name}.inputs.lora_a_{i}")) is not None:
            parts[i] = parts[i] + 2 * x @ a.T @ weights[f"{name}.inputs.lora_b_{i}"].T
    qkv, gate, b, a = parts
    qkv, _ = convolution_by_token(qkv.new_zeros(1, 3, len(conv)), positions, qkv[None], conv)
    q, k = (part.view(1, len(x), -1, KEY_SIZE) for part in qkv[..., :-values].chunk(2, -1))
    q, k = (part / (part.square().sum(-1, keepdim=True) + 1e-6).sqrt() for part in (q, k))
    v = qkv[..., -values:].view(1, len(x), heads, VALUE_SIZE)
    log_decay = -weights[f"{name}.decay.A_log"].exp() * F.softplus(a + weights[f"{name}.decay.dt_bias"])
    empty = x.new_zeros(1, heads, KEY_SIZE, VALUE_SIZE)
    (found,), _ = rule_by_token(empty, positions, q / KEY_SIZE**0.5, k, v, log_decay[None], b.sigmoid()[None])
    found = found / (found.square().mean(-1, keepdim=True) + EPS).sqrt() * weights[f"{name}.norm.weight"]
    return dense.linear(found.flatten(1) * F.silu(gate), weights, f"{name}.out")


def dense_mixer(x, weights, name, config):
    if f"{name}.qkv.weight" in weights:
        return dense.attention(x, weights, name, config)
    return (dense_average if f"{name}.up.weight" in weights else dense_delta_net)(x, weights, name)


def recurrent_oracle():
    return mock.patch.object(dense, "decoder", functools.partial(dense.decoder, attention=dense_mixer))


def delta_net(group, heads=(2, 4), **factory):
    return nn.GatedDeltaNet(10, *heads, KEY_SIZE, VALUE_SIZE, 4, eps=EPS, group=group, **FACTORY | factory)


def hybrid(group, heads, targets=False, **options):
    """Attention between two recurrent layers: DeltaNets with those `heads`, or else `Average`."""
    model = nn.LanguageModel(CONFIG, group=group, **FACTORY, **options)
    for block in model.decoder.blocks[::2]:
        block.attention = delta_net(group, heads) if heads else Average(group)
    if targets is not False:
        nn.add_lora(model, 2, 4, targets=targets)
    return loaded(model)


def trains(group, heads, rows, slices, options):
    model, weights = hybrid(group, heads, slices=slices, **options)
    with recurrent_oracle():
        check_loss(model, weights, *batch(CONFIG, rows, 11), [0, 2, 3, rows * 11])


# At TP 4, (1, 2) leaves two ranks a key head and no value head. Seven slices are each shorter than a tail.
@pytest.mark.parametrize(
    ("tp", "heads", "rows", "slices", "options"),
    [
        (1, (2, 4), 1, 7, {}),
        (1, (2, 4), 4, 2, {"recompute": "cheap"}),
        (2, (3, 6), 2, 3, {"recompute": "full"}),
        (3, (2, 4), 1, 3, {"targets": None}),
        (4, (1, 2), 1, 2, {"targets": ["inputs.0", "inputs.2", "out"]}),
        (1, None, 1, 7, {"recompute": "cheap"}),
        (3, None, 2, 3, {}),
        (2, None, 4, 2, {"recompute": "full"}),
    ],
    ids=str,
)
def test_the_loss_and_gradients_are_the_dense_models(ranks, tp, heads, rows, slices, options):
    ranks.run(tp, trains, heads, rows, slices, options)


def trains_with_hooks(group):
    model, weights = hybrid(group, (4, 8), slices=2)
    model.decoder.blocks[0].attention.register_forward_hook(lambda *_: None)
    with recurrent_oracle():
        check_loss(model, weights, *batch(CONFIG, 1, 19), [0, 8, 19])


def test_a_watched_delta_net_passes_the_checks_of_a_users_sublayer(ranks):
    ranks.run(2, trains_with_hooks)


def in_a_pipeline(_, layout, heads, again):
    mesh = mesh_of(*layout)
    model, weights = hybrid(mesh.tp_group, heads, slices=7)
    pipeline, rows = staged(model, mesh), (*batch(CONFIG, 2, 9), [0, 4, 11, 18])
    loss, held, found = step(pipeline, mesh, [rows], recompute=again)
    prompts = [[3, 1, 4, 1, 5, 9, 2], [6], [5], [3, 5, 8]]
    made = zip(*pipeline.generate(prompts, slices=3, max_new_tokens=3), strict=True)
    with recurrent_oracle():
        expected = summed_loss(*rows, weights, CONFIG)
        assert [list(row) for row in made] == [greedy(weights, CONFIG, prompt, 3) for prompt in prompts]
    assert_near(loss, expected, 1e-10)
    assert_shares(held, found, gradients(expected, weights))


@pytest.mark.parametrize(
    ("layout", "heads", "again"),
    [((4, 1), (2, 4), True), ((2, 2), (1, 3), False), ((2, 2), None, True)],
    ids=str,
)
def test_a_pipeline_trains_and_generates(ranks, layout, heads, again):
    ranks.run(4, in_a_pipeline, layout, heads, again)


def test_a_pipeline_holds_one_state_for_each_cut_and_the_gradient_of_one():
    slices = nn.Packing.of(1, 400).cut([0, 100, 200, 300, 400], DEVICE)
    history, ones, roots = StoredHistory(slices), torch.ones(1, 5, device=DEVICE, requires_grad=True), []
    for slice in slices:
        state = 2 * history.read(0, slice)[0].values if slice.reads_past else ones
        history.write(0, slice, (State(state),) if slice.leaves_past else ())
        roots.append(history.take_roots() or [state])
    stores = [store for stores in history.state_stores.values() for store in stores]
    assert [store.values.shape for store in stores] == [(1, 5)] * 3
    for (root,) in reversed(roots):
        root.backward(torch.ones_like(root))
        assert sum(store.gradients is not None for store in stores) <= 1
    assert ones.grad.tolist() == [[8.0] * 5]


def generates(group, heads, **options):
    model, weights = hybrid(group, heads, slices=2, **options)
    for prompts in ([[3, 1, 4, 1, 5, 9, 2]], [[2], [7, 1, 8, 2, 8, 1, 8], [1, 6], [1, 8]], [[1, 2]] * 4):
        made = zip(*model.generate(prompts, max_new_tokens=4), strict=True)
        with recurrent_oracle():
            assert [list(row) for row in made] == [greedy(weights, CONFIG, prompt, 4) for prompt in prompts]


@pytest.mark.parametrize(("tp", "heads"), [(1, (2, 4)), (3, (1, 2)), (2, None)], ids=str)
def test_the_cache_gives_the_dense_models_tokens(ranks, tp, heads):
    ranks.run(tp, generates, heads)


def test_compiled_steps_serve_other_documents():
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    block = nn.DecoderBlockJ(
        delta_net(None), nn.FeedForward(10, 3, **FACTORY), nn.RMSNorm(10, **FACTORY), None
    )
    plain, compiled = (
        nn.ParallelContextDecoder([loaded(block)[0]], slices=2, **options)
        for options in ({}, {"compiled": "aot_eager", "recompute": "cheap"})
    )
    x = randn(1, 12, 10).to(DEVICE).requires_grad_()
    for offsets, stance in (([0, 2, 9, 12], "default"), ([0, 5, 7, 12], "fail_on_recompile")):
        with torch.compiler.set_stance(stance):
            found, expected = (
                torch.autograd.grad(decoder(x, offsets).sin().sum(), [x, *block.parameters()])
                for decoder in (compiled, plain)
            )
        torch.testing.assert_close(found, expected)
    assert not torch._dynamo.utils.counters["graph_break"]


def test_compiled_steps_read_prompts_of_any_lengths_with_the_same_code():
    torch._dynamo.reset()
    model, _ = hybrid(None, (2, 4), compiled="aot_eager")
    model.decoder.blocks[1].attention = model.decoder.blocks[0].attention  # one kind of step less to compile
    with mock.patch.object(decoding, "LONG", 5):
        for lengths in ((13,), (17,), (3, 3, 9, 1)):
            prompts = [batch(CONFIG, 1, length, seed=length)[0][0].tolist() for length in lengths]
            with torch.compiler.set_stance("default" if lengths == (13,) else "fail_on_recompile"):
                made = list(model.generate(prompts, max_new_tokens=3))
            with torch.compiler.set_stance("force_eager"):
                assert made == list(model.generate(prompts, max_new_tokens=3))


@pytest.mark.parametrize("mode", ["autocast", "fp8"])
def test_narrow_matmuls_stay_near_the_exact_result(mode):
    layer, _ = loaded(nn.GatedDeltaNet(32, 1, 2, 16, 16, device=DEVICE))
    block = nn.DecoderBlockJ(layer, nn.FeedForward(32, 16, out_std=0), nn.RMSNorm(32), None).to(DEVICE)
    decoder, x = nn.ParallelContextDecoder([block], slices=2), randn(1, 40, 32).to(DEVICE, torch.float32)
    exact = decoder(x, [0, 9, 40])
    layer.inputs.fp8 = layer.out.fp8 = mode == "fp8"
    with torch.autocast(DEVICE.type, torch.bfloat16, enabled=mode == "autocast"):
        found = decoder(x, [0, 9, 40])
    found.square().sum().backward()
    assert all(parameter.grad.isfinite().all() and parameter.grad.any() for parameter in layer.parameters())
    assert not torch.equal(found, exact)
    assert_near(found, exact, 0.25 if mode == "fp8" else 0.03)


def starting_values(group):
    layer = delta_net(group, (2, 130), device="meta", dtype=torch.float32)
    nn.materialize(layer, nn.initializer(layer, 7), DEVICE)
    return nn.full_state_dict(layer)


def test_starting_values_do_not_depend_on_the_layout(ranks):
    alone = starting_values(None)
    torch.testing.assert_close(ranks.run(3, starting_values)[0], alone, rtol=0, atol=0)
    rates, steps = alone["decay.A_log"].exp(), F.softplus(alone["decay.dt_bias"])
    assert 1 <= rates.min() < 2 < 15 < rates.max() <= 16
    assert 0.001 <= steps.min() < 0.002 < 0.05 < steps.max() <= 0.1


class Leaking(Average):
    def recur(self, state, positions, values, keep):
        return super().recur(state, positions + 1, values, keep)


class Backward(Average):
    def recur(self, state, positions, values, keep):
        return values.flip(1).cumsum(1).flip(1), state


class Stateless(Average):
    def recur(self, state, positions, values, keep):
        return values, values


class PassingWeights(Average):
    def forward(self, x, context):
        return context.scan(self.recur, x[0], self.up.weight)


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (Leaking, "fresh state wherever the position is 0"),
        (Backward, "must go forward"),
        (Stateless, r"a state of the shape that it was given, \[1, 7\]"),
        (PassingWeights, "one value for each of the slice's"),
    ],
)
def test_a_scan_that_would_be_wrong_is_refused(kind, message):
    block = nn.DecoderBlockJ(kind(None), torch.nn.Tanh(), nn.RMSNorm(10, **FACTORY), None)
    with pytest.raises(StrettoError, match=message):
        nn.ParallelContextDecoder([block], slices=2)(randn(1, 18, 10).to(DEVICE), [0, 5, 18])


def test_heads_that_do_not_group_are_refused():
    with pytest.raises(StrettoError, match="key_heads=2 must divide value_heads=3"):
        delta_net(None, (2, 3))
