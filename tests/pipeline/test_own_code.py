"""A user's class gives in a pipeline what it gives in one process, or is refused by name."""

from dataclasses import replace

import pytest
import torch

from stretto import StrettoError, nn
from stretto.comm.mesh import Mesh
from stretto.models.pipeline.crosstalk import why_entangled
from tests.nn.cases import CONFIGS, assert_shares, random_weights
from tests.pipeline import own_classes
from tests.pipeline.own_classes import Changed, OwnEnds, own
from tests.pipeline.test_exactness import ragged
from tests.pipeline.tools import mesh_of, over_ranks, staged, step
from tests.ranks import DEVICE, assert_near

CONFIG = replace(CONFIGS["gpt2"], layers=3)
LEFT = "layer 1 feed-forward reads a tensor that layer 0 feed-forward has left"
STAGEABLE = [
    (Changed, "sublayers"),
    (Changed, "checkpointed"),
    (Changed, "hooks"),
    (Changed, "own_steps"),
    (Changed, "reordered"),
    (Changed, "shared_constants"),
    (OwnEnds, "nothing"),
]


def build(kind, change, group=None, slices=1, **options):
    model = kind(CONFIG, change=change, group=group, slices=slices, **options).to(DEVICE, torch.float64)
    nn.load_full_state_dict(model, random_weights(model) | dict(model.named_buffers()))
    return model


def matches_one_process(_, kind, change, layout, slices, again):
    mesh, plain = mesh_of(*layout), build(kind, change)
    batches = [ragged(CONFIG, rows, 12, seed) for seed, rows in enumerate((1, 2))]
    expected = sum(plain(ids, labels, offsets=offsets, reduction="sum") for ids, labels, offsets in batches)
    (0.37 * expected).backward()
    pipeline = staged(build(kind, change, mesh.tp_group, slices), mesh)
    loss, held, found = step(pipeline, mesh, batches, 0.37, again)
    assert_near(loss, 0.37 * expected, 1e-10, "loss")
    assert_shares(held, found, gradients_of(plain))
    evaluated = pipeline.loss([pipeline.model.prepare(*each) for each in batches])
    assert_near(over_ranks(evaluated, mesh), expected, 1e-10, "evaluation")


def gradients_of(model):
    for parameter in model.parameters():
        parameter.data = parameter.grad
    return {name: x.double() for name, x in nn.full_state_dict(model).items()}


@pytest.mark.parametrize(
    ("kind", "change", "layout", "slices", "again"),
    [
        *((*case, (2, 2), 5, True) for case in STAGEABLE),
        (Changed, "sublayers", (4, 1), 3, False),
        (OwnEnds, "nothing", (4, 1), 3, False),
    ],
)
def test_loss_and_gradients_are_those_of_one_process(ranks, kind, change, layout, slices, again):
    ranks.run(4, matches_one_process, kind, change, layout, slices, again)


def with_draws(_, per_rank, again, seed, recompute):
    mesh = mesh_of(2, 2)
    pipeline = staged(build(Changed, "draws", mesh.tp_group, 4, recompute=recompute), mesh, per_rank, seed)
    torch.manual_seed(seed + mesh.rank)
    loss, held, found = step(pipeline, mesh, [ragged(CONFIG, 1, 12, 0)] * 2, 1.0, again, seed=seed)
    return {("loss", mesh.tp_rank): loss} | {
        (s.name, mesh.tp_rank): x for s, x in zip(held, found, strict=True)
    }


def test_own_random_numbers_follow_from_the_seeds_alone(ranks):
    first, second = (
        {key: value for result in ranks.run(4, with_draws, *case) for key, value in result.items()}
        for case in [(2, False, 0, "none"), (4, True, 1, "full")]
    )
    torch.testing.assert_close(first, second, rtol=1e-9, atol=1e-9)
    assert_near(first["loss", 0], first["loss", 1], 1e-12)


@pytest.mark.parametrize("change", ["mixing_sublayer", "mixing_step"])
def test_own_code_is_audited_even_if_each_unit_is_one_slice(change):
    model = build(Changed, change, slices=3)
    with pytest.raises(StrettoError, match="mixes tokens without its context"):
        step(staged(model, mesh := Mesh(1, DEVICE)), mesh, [ragged(CONFIG, 1, 12, 0)])


def test_the_slices_of_one_step_do_not_use_up_the_audits():
    """The later ones are for what a weight that starts at zero hides until it has been updated."""
    model = build(Changed, "draws", slices=12)
    step(staged(model, mesh := Mesh(1, DEVICE)), mesh, [ragged(CONFIG, 1, 24, 0)])
    assert set(model.decoder.guards.passes_of.values()) == {1}


@pytest.mark.parametrize(("kind", "change"), [*STAGEABLE, (Changed, "draws"), (Changed, "needy")])
def test_the_trial_accepts_them_and_leaves_no_trace(kind, change):
    own_classes.LOG.clear()
    with torch.device("meta"):
        model = kind(CONFIG, change=change, group=None)
    state = torch.get_rng_state()
    assert why_entangled(model) is None
    assert not own_classes.LOG and torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("kind", "change", "reason"),
    [
        ("Changed", "through_a_closure", LEFT),
        ("Changed", "through_a_class", LEFT),
        ("Changed", "through_a_buffer", LEFT),
        ("Changed", "backwards", "layer 0 feed-forward reads a tensor that layer 1 feed-forward has left"),
        ("Changed", "through_a_global_number", "depends on which other parts have run"),
        ("Changed", "through_a_counter", "depends on which other parts have run"),
        ("Changed", "anothers_weight", "layer 0 feed-forward uses the parameter embedding.weight"),
        ("Changed", "the_models_buffer", "layer 1 attention changes the buffer calls"),
        ("Changed", "needy_and_sharing", "share the list `notes`"),
        ("StashedLoss", "nothing", "head reads a tensor that layer 0 feed-forward has left"),
        ("OwnForward", "nothing", "the model has a hook or a forward method of its own"),
        ("OwnCall", "nothing", "its own method __call__"),
        ("OwnPrepare", "nothing", "its own method prepare"),
        ("OwnSum", "nothing", "its own method _summed_loss"),
        ("Changed", "block_hook", "decoder.blocks.1 has a hook"),
        ("Changed", "plain_decoder", "its decoder is no ParallelContextDecoder"),
        ("Changed", "wrapped_decoder", "its decoder is no ParallelContextDecoder"),
        ("Changed", "own_cuts", "its decoder has its own method cuts"),
        ("Changed", "loose_parameter", "its parameter decoder.blocks.0.scale"),
    ],
)  # fmt: skip
def test_a_dry_run_refuses_by_name_and_takes_the_remedy(job, kind, change, reason):
    refusal = job("run", *own(kind, change), "dry_run=true", "parallel.pp=2", refused=True)
    assert f"parallel.pp=2 cannot run {own_classes.__name__}.{kind}: " in refusal and reason in refusal
    assert "set parallel.pp=1" in refusal
    job("run", *own(kind, change), "dry_run=true", "parallel.pp=1")
    assert own_classes.LAST == 0 and not hasattr(own_classes.Wrapped, "last")


def test_a_real_run_is_refused_and_each_remedy_trains(job, monkeypatch):
    common = ["train.steps=1", "data.valid=null", "parallel.slices=1", "train.recompute=slice"]
    for change, remedy in [
        ("through_a_closure", "train.recompute=none"),
        ("wrapped_decoder", "train.recompute=full"),
    ]:
        assert f"set {remedy}" in job(change, *own("Changed", change), *common, refused=True)
        job(change, *own("Changed", change), *common, remedy)
    assert "stretto_audit = False" in job("sure", *own("Changed", "needy_and_sharing"), *common, refused=True)
    monkeypatch.setattr(Changed, "stretto_audit", False, raising=False)
    job("sure", *own("Changed", "needy_and_sharing"), *common)


def test_a_block_on_two_ranks_and_steps_that_come_and_go_are_refused(job):
    refusal = job("run", *own("Changed", "repeated_block"), "dry_run=true", "parallel.pp=2", refused=True)
    assert "is shared by layers that a pipeline puts on different ranks" in refusal
    fickle = [*own("Changed", "fewer_steps_in_evaluation"), "train.recompute=slice", "train.steps=1"]
    assert "number of blocks or steps has changed" in job("run", *fickle, refused=True)
