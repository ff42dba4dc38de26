"""Faults that users of other trainers met."""

import math
from dataclasses import replace

import pytest
import torch

from stretto import StrettoError, nn
from tests.nn import dense
from tests.nn.cases import (
    CONFIGS,
    assert_gradients,
    batch,
    build,
    check_loss,
    gradients,
    random_weights,
    share,
    trained,
)
from tests.ranks import DEVICE, assert_near

DROPPING = replace(CONFIGS["gptj"], dropout=0.3, attention_dropout=0.3, embedding_dropout=0.3)


def row_bias(group):
    layer = nn.RowParallelLinear(8, 3, group=group, std=0.0, device=DEVICE)
    torch.nn.init.ones_(layer.bias)
    return layer(torch.ones(1, 2, device=DEVICE)).tolist()


def test_a_row_bias_is_added_once(ranks):
    assert ranks.run(4, row_bias) == [[[1, 1, 1]]] * 4


def norm_and_update(group):
    model = torch.nn.Sequential(
        torch.nn.Linear(1, 1, False), nn.ColumnParallelLinear(1, 2, False, group=group)
    ).to(DEVICE)
    for parameter, value in zip(model.parameters(), [3.0, 4.0 * (group.rank() == 0)], strict=True):
        parameter.grad = torch.full_like(parameter, value)
    return nn.clip_grad_norm_(model, 1.0).item(), [parameter.grad.item() for parameter in model.parameters()]


def test_the_gradient_norm_counts_each_value_once(ranks):
    assert ranks.run(2, norm_and_update) == [(5, pytest.approx([0.6, 0.8])), (5, pytest.approx([0.6, 0]))]


def starting_weights(group, on_meta):
    torch.manual_seed(5)
    model = nn.LanguageModel(
        replace(CONFIGS["llama"], vocab_size=200), group=group, device="meta" if on_meta else DEVICE
    )
    nn.add_lora(model, 2, 4)
    if on_meta:
        nn.materialize(model, nn.initializer(model, 5), DEVICE)
    return nn.full_state_dict(model)


@pytest.mark.parametrize("on_meta", [False, True])
def test_one_seed_gives_the_same_weights_at_any_layout(ranks, on_meta):
    alone, *others = (ranks.run(tp, starting_weights, on_meta)[-1] for tp in (1, 2, 4))
    for other in others:
        torch.testing.assert_close(other, alone, rtol=0, atol=0)
    assert len(alone["embedding.weight"].unique(dim=0)) == 200
    assert alone["embedding.weight"].std() == pytest.approx(0.02, rel=0.1)
    assert not torch.equal(alone["embedding.weight"], alone["head.weight"])
    assert alone["decoder.norm.weight"].tolist() == [1] * 10


def twin_rows(group, config):
    ids = batch(config, 1)[0].repeat(2, 1)
    torch.manual_seed(0)
    return build(group, config, slices=2)[0](ids).detach().cpu()


def test_the_same_row_in_both_slices_differs_only_by_dropout(ranks):
    assert_near(*ranks.run(2, twin_rows, CONFIGS["gpt2"])[0], 1e-12)
    first, second = ranks.run(2, twin_rows, DROPPING)
    assert torch.equal(first, second) and not torch.allclose(*first)


def check_dropout(group, through_logits):
    """With the masks fixed by a seed, the gradient matches a finite difference, recomputed or not."""
    ids, labels = batch(DROPPING, 1, 9)

    def run(step, **options):
        model, weights = build(group, DROPPING, slices=2, **options)
        nn.load_full_state_dict(
            model, {n: w + step * random_weights(model, 1)[n] for n, w in weights.items()}
        )
        torch.manual_seed(3)
        loss = model(ids).sin().sum() if through_logits else model.loss(ids, labels)
        loss.backward()
        return loss.item(), model

    model = run(0)[1]
    direction = random_weights(model, 1)
    slope = sum(
        (s.parameter.grad.cpu() * share(s, direction[s.name])).sum().item() for s in trained(model) if s.owner
    )
    for recompute in ("cheap", "full"):
        again = run(0, recompute=recompute)[1]
        torch.testing.assert_close(
            *([p.grad for p in m.parameters()] for m in (model, again)), rtol=1e-10, atol=1e-12
        )
    return slope, (run(1e-6)[0] - run(-1e-6)[0]) / 2e-6


@pytest.mark.parametrize("through_logits", [False, True])
@pytest.mark.parametrize("tp", [1, 2])
def test_dropout_has_the_right_gradient(ranks, tp, through_logits):
    results = ranks.run(tp, check_dropout, through_logits)
    assert sum(slope for slope, _ in results) == pytest.approx(results[0][1], rel=1e-6)


def train_with_dropout(group):
    torch.manual_seed(0)
    model, _ = build(group, DROPPING, slices=2, dtype=torch.float32)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(20):
        optimizer.zero_grad()
        model.loss(*batch(DROPPING, seed=step)).backward()
        nn.clip_grad_norm_(model, 0.1)
        optimizer.step()
    return [shard.parameter.tolist() for shard in nn.shards(model) if shard.holders], torch.rand(1).item()


def test_replicas_and_the_callers_random_numbers_do_not_drift(ranks):
    first, second = ranks.run(2, train_with_dropout)
    assert first == second


def uniform_loss(group):
    model = nn.LanguageModel(nn.GPTConfig(5, 4, 1, 2, init_std=0.0), group=group, device=DEVICE)
    ids = torch.tensor([[1, 2, 3, 4]])
    return model.loss(ids, ids).item(), model(ids).shape[-1]


def test_an_odd_vocabulary_has_no_padding(ranks):
    assert ranks.run(2, uniform_loss) == [(pytest.approx(math.log(5)), 5)] * 2


def refuse_ids(group, bad):
    model = nn.LanguageModel(nn.GPTConfig(100, 4, 1, 2), group=group, device=DEVICE)
    good, wrong = torch.tensor([[1, 2]]), torch.tensor([[1, bad]])
    calls = [
        model,
        model.embedding,
        lambda ids: model.loss(good, ids),
        lambda ids: model.head(torch.ones(1, 2, 4), ids),
    ]
    for call in calls:
        with pytest.raises(StrettoError, match=f"{bad} is outside the vocabulary of 100"):
            call(wrong)


@pytest.mark.parametrize("bad", [100, -1])
@pytest.mark.parametrize("tp", [1, 2, 3])
def test_an_id_out_of_range_is_refused(ranks, tp, bad):
    ranks.run(tp, refuse_ids, bad)


def test_documents_do_not_leak():
    model, _ = build(None, "gpt2", slices=2)
    ids, other = torch.tensor([[1, 2, 3, 4, 5, 6, 7, 8]]), torch.tensor([[9, 9, 9, 4, 5, 6, 7, 8]])
    assert torch.equal(*(model(x, offsets=[0, 3, 8])[0, 3:] for x in (ids, other)))
    assert_near(
        model.loss(ids, ids, offsets=[0, 3, 8], reduction="sum"),
        6 * model.loss(ids, ids, offsets=[0, 3, 8]),
        1e-12,
    )


def check_masked(group):
    model, weights = build(group, "gpt2", slices=2)
    ids, labels = batch(model.config)
    labels[0] = -100
    check_loss(model, weights, ids, labels)
    check_loss(model, weights, ids, torch.full_like(ids, -100))


def test_a_slice_or_a_batch_may_have_no_targets(ranks):
    ranks.run(2, check_masked)


@pytest.mark.parametrize("rows", [1, 2])
def test_static_inputs_keep_their_shapes_and_the_result(rows):
    model, weights = build(None, "llama", slices=2)
    ids, shapes = batch(model.config, rows, 40)[0], set()
    labels = ids.masked_fill(torch.arange(40) % 2 == 1, -100)
    few, many = [0, 3, 40 * rows], [0, 1, 3, 7, 23, 25, 40 * rows]
    static = model.static_shapes(labels, many).with_headroom()
    for offsets in (few, many):
        inputs = model.prepare(ids, labels, offsets, static)
        shapes.add(str([x.shape for x in inputs.tensors()] + [inputs.slices[0].bounds]))
        assert all(
            len(targets.ids) < len(s) * 0.7 for targets, s in zip(inputs.targets, inputs.slices, strict=True)
        )
        model.zero_grad()
        model(inputs).backward()
        assert_gradients(model, gradients(dense.loss(ids, labels, weights, model.config, offsets), weights))
    assert len(shapes) == 1


def test_rotary_angles_survive_a_cast_to_bf16():
    rotary = nn.Rotary(4).bfloat16()
    (slice,) = nn.ContextDecoder([nn.build_block(CONFIGS["neox"])]).cut(
        nn.Packing.of(1, 258), torch.device("cpu")
    )
    turned = rotary(torch.ones(258, 1, 4, dtype=torch.bfloat16), nn.Context(slice, ()))
    expected = [math.cos(position) - math.sin(position) for position in (256, 257)]
    assert turned[256:, 0, 0].tolist() == pytest.approx(expected, rel=0.01)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m(torch.zeros(1, 41, dtype=torch.long)), "longer than the model's 40"),
        (lambda m: m(torch.zeros(3, dtype=torch.long)), r"\[batch, seq\]"),
        (lambda m: m(torch.zeros(1, 0, dtype=torch.long)), "no tokens"),
        (lambda m: m(torch.zeros(1, 3)), "int32 or int64"),
        (lambda m: nn.load_full_state_dict(m, {"stray": torch.ones(1)}), "embedding.weight.*stray"),
        (lambda m: nn.LanguageModel(m.config, wire="int4"), "exact, int8"),
        (lambda m: nn.LanguageModel(m.config, slices=0), "from 1 up"),
        (lambda m: nn.LanguageModel(m.config, sparse_embedding=True), "tied=false"),
        (lambda m: replace(m.config, kv_heads=2), "must divide"),
        (lambda m: replace(m.config, layers=0), "layers=0 is not valid"),
        (lambda m: replace(m.config, dropout=1.0), "less than 1"),
        (lambda m: replace(m.config, positions="rope", rope_size=3), "rope_size"),
        (lambda m: nn.add_lora(m, 0, 1), "positive rank"),
    ],
)
def test_bad_input_is_refused_by_name(call, message):
    with pytest.raises(StrettoError, match=message):
        call(build(None, "gpt2")[0])


def repeated_id_gradient(group, sparse):
    embedding = nn.VocabParallelEmbedding(
        2, 1, group=group, sparse=sparse, dtype=torch.bfloat16, device=DEVICE
    )
    embedding(torch.zeros(4096, dtype=torch.long, device=DEVICE)).sum().backward()
    grad = embedding.weight.grad.float()
    return grad.to_dense().flatten().tolist()


@pytest.mark.parametrize("sparse", [False, True])
def test_a_common_tokens_gradient_is_not_lost_in_bf16(ranks, sparse):
    assert ranks.run(1, repeated_id_gradient, sparse) == [[4096, 0]]
    assert ranks.run(2, repeated_id_gradient, sparse) == [[4096], [0]]


def test_full_recomputation_keeps_one_hidden_state_a_sublayer_even_with_dropout():
    blocks = [nn.build_block(nn.GPTConfig(23, 8, 3, 2, dropout=0.5)) for _ in range(3)]
    kept = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.setdefault(x.data_ptr(), x), lambda x: x):
        nn.ContextDecoder(blocks, recompute="full")(torch.randn(1, 5, 8))
    assert [x.shape for x in kept.values() if x.numel()] == [(5, 8)] * 6
