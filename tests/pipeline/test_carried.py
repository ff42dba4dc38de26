"""What steps hand to later ones crosses every cut of a pipeline, forward and backward."""

import itertools
from unittest import mock

import pytest

from stretto.models.pipeline import Pipeline, parts_of
from stretto.overlap.history import StoredHistory
from stretto.overlap.pipeline import Stage
from tests.models.test_decoding import greedy
from tests.nn.cases import UNLIKE, assert_shares, build, gradients
from tests.pipeline.test_exactness import matches_dense, ragged, summed_loss
from tests.pipeline.tools import mesh_of, step
from tests.ranks import assert_near

CONFIG = UNLIKE["carried"]


def cut_everywhere(model, mesh):
    """Each part is a stage, on another rank than the last."""
    ranks = itertools.cycle(range(mesh.pp))
    stages = [Stage(next(ranks), range(part, part + 1)) for part in range(len(parts_of(model)))]
    return Pipeline(model, stages, mesh.pp_group)


def every_cut(_, layout, again, hooked):
    mesh = mesh_of(*layout)
    model, weights = build(mesh.tp_group, CONFIG, slices=4)
    for block in model.decoder.blocks if hooked else ():
        block.attention_post_norm.register_forward_hook(lambda *_: None)
    pipeline, batch = cut_everywhere(model, mesh), ragged(CONFIG, 1, 11, 0)
    loss, held, found = step(pipeline, mesh, [batch], recompute=again)
    expected = summed_loss(*batch, weights, CONFIG)
    assert_near(loss, expected, 1e-10, "loss")
    assert_shares(held, found, gradients(expected, weights))
    prompts = [[3, 1, 4, 1, 5, 9, 2], [7, 1]]
    made = zip(*pipeline.generate(prompts, slices=3, max_new_tokens=3), strict=True)
    assert [list(row) for row in made] == [greedy(weights, CONFIG, prompt, 3) for prompt in prompts]


@pytest.mark.parametrize(("layout", "again", "hooked"), [((4, 1), True, False), ((2, 2), False, True)])
def test_a_cut_before_every_part(ranks, layout, again, hooked):
    ranks.run(4, every_cut, layout, again, hooked)


@pytest.mark.parametrize(
    ("name", "layout", "options"),
    [
        ("carried", (2, 1), {"again": True, "per_rank": 1, "lora": 2}),
        ("after", (2, 2), {"again": True}),
    ],
    ids=str,
)
def test_longer_stages(ranks, name, layout, options):
    ranks.run(4, matches_dense, layout, name, 5, 1, 13, 1, **options)


def test_only_what_is_still_to_be_read_crosses_a_cut():
    parts = parts_of(build(None, CONFIG)[0])
    widths = {part.name: [sum(value.width(tp) for value in part.carried) for tp in (1, 4)] for part in parts}
    assert widths["layer 0 attention"] == widths["head"] == [0, 0]
    # The embedding, its norm's weight, and the keys and values of two layers, of one, and of none.
    assert widths["layer 2 attention"] == [10 + 5 + 2 * 16, 10 + 2 + 2 * 8]
    assert widths["layer 3 attention"] == [10 + 5 + 16, 10 + 2 + 8]
    assert widths["layer 3 embedding"] == [10 + 5, 10 + 2]


def stored_steps(_):
    mesh = mesh_of(1, 1)
    config = CONFIG.with_layers([CONFIG.layer(0), *[CONFIG.layer(3)] * 3])
    model, _ = build(None, config, slices=3)
    pipeline = Pipeline(model, [Stage(0, range(7)), Stage(0, range(7, 14))], None)
    with mock.patch.object(StoredHistory, "write", autospec=True, side_effect=StoredHistory.write) as write:
        step(pipeline, mesh, [ragged(config, 1, 11, 0)])
    return len({call.args[:2] for call in write.call_args_list if call.args[3]})


def test_a_stage_stores_keys_and_values_once_for_all_its_readers(ranks):
    assert ranks.run(4, stored_steps) == [2] * 4
