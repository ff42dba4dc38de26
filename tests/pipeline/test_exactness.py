"""A pipeline gives the dense model's loss and gradients, whatever its cuts and schedule."""

import random
from dataclasses import replace

import pytest
import torch

from tests.nn import dense
from tests.nn.cases import CONFIGS, UNLIKE, assert_shares, batch, build, gradients
from tests.pipeline.tools import mesh_of, over_ranks, staged, step
from tests.ranks import assert_near

# With four ranks: (pp, tp), and the rest are replicas.
LAYOUTS = [(4, 1), (2, 2), (2, 1), (1, 4), (1, 1)]


def summed_loss(ids, labels, offsets, weights, config):
    count = sum(
        int((labels.flatten()[a + 1 : b] != -100).sum()) for a, b in dense.documents(ids.shape, offsets)
    )
    return dense.loss(ids, labels, weights, config, offsets) * count


def ragged(config, rows, length, seed):
    draw, tokens = random.Random(seed), rows * length
    starts = draw.sample(range(tokens), draw.choice([0, 1, min(4, tokens)]))
    return *batch(config, rows, length, seed), sorted({0, *starts, tokens})


def matches_dense(
    _,
    layout,
    name,
    slices,
    rows,
    length,
    count,
    per_rank=2,
    again=False,
    defers=True,
    layers=3,
    seed=0,
    **options,
):
    mesh, config = mesh_of(*layout), UNLIKE.get(name) or replace(CONFIGS[name], layers=layers)
    model, weights = build(mesh.tp_group, config, slices=slices, **options)
    pipeline = staged(model, mesh, per_rank, seed)
    batches = [ragged(config, rows, length, seed + i) for i in range(count * mesh.replicas)]
    own = batches[mesh.replica :: mesh.replicas]
    loss, held, found = step(pipeline, mesh, own, 0.37, again, defers, seed)
    expected = sum(summed_loss(*each, weights, config) for each in batches)
    assert_near(loss, 0.37 * expected, 1e-10, "loss")
    assert_shares(held, found, gradients(0.37 * expected, weights))
    assert_near(over_ranks(pipeline.loss([model.prepare(*each) for each in own]), mesh), expected, 1e-10)
    return {shard.name for shard in held}, {
        name for name in weights if "lora" in name or not options.get("lora")
    }


def check(ranks, *arguments, **options):
    held, trained = zip(*ranks.run(4, matches_dense, *arguments, **options), strict=True)
    assert set().union(*held) == trained[0]


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize(
    ("name", "rows", "count", "slices"),
    [("llama", 1, 1, 2), ("llama", 1, 1, 3), ("gpt2", 2, 3, 1), ("gpt2", 2, 3, 4)],
)
def test_one_row_or_many(ranks, layout, slices, name, rows, count):
    check(ranks, layout, name, slices, rows, 11, count)


@pytest.mark.parametrize("layout", [(4, 1), (2, 2)], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"again": True},
        {"again": True, "lora": 2},
        {"recompute": "full"},
        {"recompute": "cheap"},
        {"defers": False},
    ],
    ids=str,
)
def test_options(ranks, layout, options):
    check(ranks, layout, "llama", 5, 1, 13, 2, **options)


def test_compiled_stages(ranks):
    check(ranks, (2, 2), "llama", 4, 1, 13, 2, compiled="aot_eager", layers=2)


@pytest.mark.parametrize("seed", range(16))
def test_random_cases(ranks, seed):
    draw = random.Random(seed)
    name = draw.choice(sorted(CONFIGS))
    check(
        ranks,
        draw.choice(LAYOUTS),
        name,
        slices=draw.randint(1, 7),
        rows=draw.randint(1, 3),
        length=draw.choice([1, 2, 5, 9, 14]),
        count=draw.randint(1, 3),
        per_rank=draw.choice([2, 4] if CONFIGS[name].tied else [1, 2, 3]),
        again=draw.random() < 0.5,
        defers=draw.random() < 0.8,
        layers=draw.randint(3, 5),
        lora=draw.choice([0, 0, 2]),
        seed=seed,
    )


def with_dropout(_, pp, tp, per_rank, again, seed):
    mesh = mesh_of(pp, tp)
    config = replace(CONFIGS["gpt2"], layers=3, dropout=0.2, attention_dropout=0.2, embedding_dropout=0.2)
    model, _ = build(mesh.tp_group, config, slices=4)
    own = [(*batch(config, 1, 12), None)] * 2
    loss, held, found = step(
        staged(model, mesh, per_rank, seed), mesh, own, 1 / mesh.replicas, again, seed=seed
    )
    return loss.cpu(), {(shard.name, mesh.tp_rank): x.cpu() for shard, x in zip(held, found, strict=True)}


@pytest.mark.parametrize("tp", [1, 2])
def test_dropout_depends_neither_on_stages_nor_on_recomputation(ranks, tp):
    cases = [(1, tp, 1, False, 0), (2, tp, 2, True, 1), (4 // tp, tp, 4, True, 2)]
    (loss, expected), *others = (
        (results[0][0], {key: value for _, found in results for key, value in found.items()})
        for results in (ranks.run(4, with_dropout, *case) for case in cases)
    )
    for other_loss, found in others:
        assert_near(other_loss, loss, 1e-10)
        assert found.keys() == expected.keys()
        assert_near(
            *(torch.cat([each[key].flatten() for key in expected]) for each in (found, expected)), 1e-10
        )
