"""Norms after sublayers, values for later steps and sums within a sublayer match the dense formula."""

from dataclasses import replace

import pytest
import torch

from stretto import GPT, StrettoError, nn
from stretto.overlap.gradients import WeightGradients
from tests.models.test_decoding import check_greedy
from tests.nn import dense
from tests.nn.cases import (
    CONFIGS,
    UNLIKE,
    assert_gradients,
    batch,
    build,
    check_loss,
    gradients,
    loaded,
    randn,
    trained,
)
from tests.nn.test_derivatives import check_derivative
from tests.nn.test_exactness import check_model
from tests.nn.test_wrappers import (
    check_no_recompilation,
    check_own_loop,
    fsdp_by_block,
    fsdp_by_sublayer,
)
from tests.overlap.test_schedule import hidden, passes
from tests.ranks import DEVICE, assert_near


def both_splits(group, name):
    check_model(group, UNLIKE[name], 3, 1, 11, [0, 1, 7, 11])
    check_model(group, UNLIKE[name], 2, 3, 3, None, recompute="cheap" if name == "after" else "full")


@pytest.mark.parametrize("tp", [1, 3])
@pytest.mark.parametrize("name", UNLIKE)
def test_both_splits_match_the_dense_model(ranks, name, tp):
    ranks.run(tp, both_splits, name)


def watch(model, kinds):
    """A hook that changes nothing, on every module whose name ends so."""
    for name, module in model.named_modules():
        if name.endswith(kinds):
            module.register_forward_hook(lambda *_: None)


def watched(group, name, kinds, length):
    model, weights = build(group, UNLIKE[name], slices=2)
    watch(model, kinds)
    check_loss(model, weights, *batch(model.config, 1, length))


@pytest.mark.parametrize(
    ("name", "kinds", "length"),
    [
        ("both", "post_norm", 3),  # some ranks' shards are padding alone
        ("carried", ("output_scale", "attention", "table"), 9),
        ("after", ("attention", "post_norm"), 9),
    ],
)
def test_hooks_change_nothing(ranks, name, kinds, length):
    ranks.run(3, watched, name, kinds, length)


class Cubic(torch.nn.Module):
    """It would make NaN of padding."""

    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(10, dtype=torch.float64, device=DEVICE))

    def forward(self, x):
        return self.weight * x / x.abs().pow(3).mean(-1, keepdim=True).pow(1 / 3)


def foreign_norm(group):
    """The first and second derivatives, with an output scale that is trained."""
    model, _ = build(group, UNLIKE["both"], slices=2)
    for block in model.decoder.blocks:
        block.attention_post_norm = Cubic()
    model, _ = loaded(model.requires_grad_())
    shared = [shard.parameter for shard in trained(model) if "_norm" in shard.name or "scale" in shard.name]
    first = torch.autograd.grad(model(*batch(model.config, 1, 7)), shared, create_graph=True)
    second = torch.autograd.grad(sum(x.square().sum() for x in first), shared)
    return torch.cat([*first, *second]).detach().cpu()


def test_a_foreign_post_norm_gives_the_result_of_one_process(ranks):
    for found in ranks.run(3, foreign_norm):
        assert_near(found, foreign_norm(None), 1e-9)


def mixing_norm(group):
    model, _ = build(group, UNLIKE["both"], slices=1)
    model.decoder.blocks[0].attention_post_norm.register_forward_hook(lambda _, x, y: y - y.mean(0))
    with pytest.raises(StrettoError, match="mixes tokens"):
        model(*batch(model.config))


def hook_on_one_rank(group):
    model, _ = build(group, UNLIKE["after"])
    watch(model, "attention" if group.rank() else ())
    with pytest.raises(StrettoError, match="register it on all of them"):
        model(*batch(model.config))


@pytest.mark.parametrize("case", [mixing_norm, hook_on_one_rank])
def test_what_would_depend_on_the_ranks_is_refused(ranks, case):
    ranks.run(2, case)


def test_a_block_without_what_it_reads_is_refused():
    blocks, x = build(None, UNLIKE["carried"])[0].decoder.blocks, randn(1, 3, 10).to(DEVICE)
    with pytest.raises(StrettoError, match="give that ids="):
        nn.ContextDecoder(blocks)(x)
    with pytest.raises(StrettoError, match="one id for each of the 3 tokens"):
        nn.ContextDecoder(blocks)(x, ids=torch.tensor([1, 2]))
    with pytest.raises(StrettoError, match="keys and values of layer 1, which no block before it hands on"):
        nn.ContextDecoder([blocks[0], blocks[2]])(x, ids=torch.tensor([1, 2, 3]))


def alone(group):
    config = UNLIKE["both"]
    blocks = [nn.build_block(config, group, layer) for layer in range(2)]
    decoder, weights = loaded(nn.ContextDecoder(blocks, nn.LayerNorm(10)).to(DEVICE, torch.float64))
    x = randn(2, 5, 10)
    decoder.norm(blocks[1](blocks[0](x.to(DEVICE)))).sin().sum().backward()
    assert_gradients(decoder, gradients(dense.decoder(x, weights, config).sin().sum(), weights))


def test_blocks_on_their_own(ranks):
    ranks.run(3, alone)


def with_dropout(group):
    """The gradient along a direction is the slope of the loss, under the same masks."""
    model, _ = build(group, replace(UNLIKE["both"], dropout=0.3), slices=2)
    weight, (ids, labels) = model.decoder.blocks[0].attention_norm.weight, batch(model.config)

    def loss(shift):
        torch.manual_seed(0)
        weight.data += shift
        return model(ids, labels)

    loss(0).backward()
    assert_near(weight.grad.sum(), (loss(1e-6) - loss(-2e-6)) / 2e-6, 1e-6)


@pytest.mark.parametrize("tp", [1, 2])
def test_dropout_follows_the_post_norm_in_both_passes(ranks, tp):
    ranks.run(tp, with_dropout)


def on_the_int8_wire(group, name):
    model, weights = build(group, UNLIKE[name], slices=2, dtype=torch.float32, wire="int8")
    check_loss(model, weights, *batch(model.config), tolerance=0.2)


@pytest.mark.parametrize("name", ["after", "both"])
def test_int8_wire(ranks, name):
    ranks.run(2, on_the_int8_wire, name)


@pytest.mark.parametrize(("name", "order"), [("after", 2), ("both", 3), ("carried", 2)])
def test_higher_derivatives(ranks, name, order):
    ranks.run(3, check_derivative, UNLIKE[name], 1, order)


def test_blocks_share_compiled_steps(ranks):
    """Under TP: two halves of attention, and the feed-forward."""
    assert ranks.run(2, check_no_recompilation, UNLIKE["after"], 2, "none") == [3, 3]
    # Attention that also hands on the embedding, that hands on its keys, and that reads them;
    # the feed-forward; the first layer embedding and the others.
    assert ranks.run(1, check_no_recompilation, UNLIKE["carried"], 2, "none") == [6]


@pytest.mark.parametrize(("name", "wrap"), [("carried", fsdp_by_block), ("after", fsdp_by_sublayer)])
def test_fsdp(ranks, name, wrap):
    ranks.run(4, check_own_loop, UNLIKE[name], wrap)


@pytest.mark.parametrize("name", ["both", "after"])
def test_exchanges_and_sums_are_hidden(ranks, name):
    for events in ranks.run(2, passes, UNLIKE[name], 1, 2)[0]:
        assert all(hidden(events)[1:-1])
        assert len(hidden(events)) == 2 * (1 + 2 * (3 if name == "after" else 2))


def test_the_queue_adds_only_the_rows_of_a_table_that_were_read():
    model, weights = build(None, UNLIKE["carried"], slices=2)
    sums = {shard.parameter: torch.zeros_like(shard.parameter) for shard in trained(model)}
    queue, (ids, labels) = (
        WeightGradients(sums, torch.ones((), dtype=torch.float64, device=DEVICE)),
        batch(model.config),
    )
    table, dense_gradients = model.decoder.blocks[1].layer_embedding.table.weight, []
    table.register_hook(lambda grad: dense_gradients.append(grad))
    inputs = model.prepare(ids, labels)
    model.add_gradient(inputs, queue)
    expected = gradients(dense.loss(ids, labels, weights, model.config) * inputs.count.cpu(), weights)
    assert_near(sums[table], expected["decoder.blocks.1.layer_embedding.table.weight"], 1e-10)
    assert not any(grad is not None for grad in dense_gradients)


@pytest.mark.parametrize(("name", "tp"), [("carried", 1), ("carried", 3), ("after", 2)])
def test_the_cache_gives_the_dense_models_tokens(ranks, name, tp):
    ranks.run(tp, check_greedy, UNLIKE[name])


class Penalized(GPT):
    """Its loss has terms of its own before the head, beside it and after it."""

    def slice_loss(self, x, targets, gradients):
        if self.own_call:
            loss = self.head(x[targets.rows] if targets.rows is not None else x, targets.ids, replicated=True)
        else:
            loss = super().slice_loss(x * self.gain, targets, gradients)
        return 2 * loss + x.sin().sum()


def penalized(group, own_call):
    model = Penalized(CONFIGS["gpt2"], group=group, slices=2, dtype=torch.float64, device=DEVICE)
    model.gain, model.own_call = (
        torch.nn.Parameter(torch.ones(10, dtype=torch.float64, device=DEVICE)),
        own_call,
    )
    loaded(model)[0](*batch(model.config)).backward()
    for parameter in model.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    return torch.cat([x.flatten() for x in nn.full_state_dict(model).values()])


@pytest.mark.parametrize("own_call", [False, True])
def test_terms_that_slice_loss_adds_count_once(ranks, own_call):
    assert_near(ranks.run(2, penalized, own_call)[1], penalized(None, own_call), 1e-10)
