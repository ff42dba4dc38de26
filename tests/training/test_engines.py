import copy
import dataclasses
import math
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

from stretto import GPT
from stretto.comm import buckets
from stretto.config import OptimConfig
from stretto.data import Batch
from stretto.errors import StrettoError
from stretto.nn import ColumnParallelLinear, shards
from stretto.training.engines import build_engine
from tests.ranks import DEVICE, assert_near
from tests.training.engine_tools import (
    GPT2,
    LENGTH,
    LLAMA,
    OPTIM,
    Ordinary,
    assert_same,
    awkward,
    batch_of,
    make_engine,
    make_model,
    mesh_of,
    reference,
    rows_of,
    state_of,
    targets_of,
    train,
    working_weights,
)

STAGES = pytest.mark.parametrize("zero", range(4))
BF16 = torch.bfloat16


def trained(group, tp, zero, config, steps, rows_of=rows_of, **options):
    with mock.patch.object(buckets, "SMALLEST", 500):
        engine = make_engine(group, tp, zero, config, **options)
    return train(engine, range(steps), rows_of), state_of(engine)


def assert_matches(results, expected, tolerance=1e-4):
    history, weights = expected
    for actual, state in results:
        assert ((actual - history).abs() <= tolerance * history).all(), (actual, history)
        for name, values in weights.items():
            assert_near(state[f"weights/{name}"], values, tolerance, name)


@STAGES
@pytest.mark.parametrize(("config", "lora"), [(LLAMA, False), (LLAMA, True)], ids=["full", "lora"])
def test_two_by_two_matches_one_process(ranks, zero, config, lora):
    steps = 4 if lora else 10
    expected = reference(config, steps, lora)
    assert (expected[0][:, 1] > OPTIM.clip).all()
    assert_matches(ranks.run(4, trained, 2, zero, config, steps, lora=lora), expected)


@pytest.mark.parametrize(
    ("size", "tp", "zero", "options"),
    [
        (1, 1, 0, {}),
        (4, 1, 0, {}),
        (4, 1, 1, {}),
        (4, 1, 3, {}),
        (4, 4, 1, {}),  # three heads: one rank has none
        (4, 4, 3, {}),
        (4, 2, 1, {"offload": True}),
        (4, 2, 2, {"offload": True}),
        (4, 2, 3, {"offload": True}),
        (4, 2, 3, {"recompute": "full"}),
    ],
    ids=str,
)
def test_other_layouts_with_a_tied_head(ranks, size, tp, zero, options):
    assert_matches(ranks.run(size, trained, tp, zero, GPT2, 3, **options), reference(GPT2, 3))


def test_two_sets_of_ranks_share_two_kv_heads(ranks):
    config = dataclasses.replace(LLAMA, heads=6, kv_heads=2)
    assert_matches(ranks.run(4, trained, 4, 0, config, 3), reference(config, 3))


def owners_gradient(group):
    """What three or more replicas need; with fewer, the copies' gradients are equal anyway."""
    engine = make_engine(group, 4, 0, dataclasses.replace(LLAMA, heads=6, kv_heads=2))
    engine.mesh = copy.copy(engine.mesh)
    engine.mesh.replicas = 3
    grads = [[torch.full((n,), 1.0 + group.rank(), device=DEVICE) for n in (2, 3)] for _ in engine.groups]
    engine._norm(grads, partitioned=False)
    return {
        (f.holders and f.holders.sets, *torch.cat(g).unique().tolist())
        for f, g in zip(engine.groups, grads, strict=True)
    }


def test_copies_take_their_owners_gradient(ranks):
    expected = [{(None, 1 + rank), (1, 1), (2, 1 + rank // 2 * 2)} for rank in range(4)]
    assert ranks.run(4, owners_gradient) == expected


def test_stage_three_with_empty_shards(ranks):
    config = dataclasses.replace(GPT2, heads=1, kv_heads=1, block="parallel")
    assert_matches(ranks.run(4, trained, 2, 3, config, 3), reference(config, 3))


@STAGES
def test_a_users_own_class(ranks, zero):
    assert_matches(ranks.run(4, trained, 2, zero, Ordinary, 3), reference(Ordinary, 3))


def second_replica_masked(step):
    return [
        (ids, labels if i < 3 else labels * 0 - 100, cut)
        for i, (ids, labels, cut) in enumerate(rows_of(step))
    ]


@STAGES
def test_a_replica_with_nothing_to_learn(ranks, zero):
    results = ranks.run(4, trained, 2, zero, LLAMA, 2, second_replica_masked)
    assert_matches(results, reference(LLAMA, 2, rows_of=second_replica_masked))


def in_bf16(group, zero, offload):
    engine = make_engine(group, 2, zero, dtype=BF16, offload=offload)
    start, weights = state_of(engine), working_weights(engine)
    train(engine, [0], lr=0.0)
    assert_same(working_weights(engine), weights)
    assert {w.dtype for w in weights} == {BF16}
    engine = make_engine(group, 2, zero, dtype=BF16, offload=offload)
    return start, (train(engine, range(3)), state_of(engine))


@pytest.mark.parametrize(("zero", "offload"), [(0, False), (1, False), (2, False), (3, False), (1, True)])
def test_bf16_starts_from_exact_masters_and_follows_fp32(ranks, zero, offload):
    starts, results = zip(*ranks.run(4, in_bf16, zero, offload), strict=True)
    for name, values in reference(LLAMA, 0)[1].items():
        assert_same(starts[0][f"weights/{name}"], values)
    assert_matches(results, reference(LLAMA, 3), 3e-2)


def with_dropout(group, zero):
    config = dataclasses.replace(LLAMA, layers=1, dropout=0.2, attention_dropout=0.2)
    engine = make_engine(group, 2, zero, config)
    assert (train(engine, range(20))[:, 1] > OPTIM.clip).all()
    state_of(engine)  # which compares the masters' and the moments' copies
    pairs = zip(engine.shards, working_weights(engine), strict=True)
    return [(shard.name, shard.spans, weight) for shard, weight in pairs]


@pytest.mark.parametrize("zero", [0, 1])
def test_replicas_do_not_drift(ranks, zero):
    compared = set()
    for first, *others in zip(*ranks.run(4, with_dropout, zero), strict=True):
        for rank, (name, spans, weight) in enumerate(others, 1):
            if spans == first[1]:
                assert torch.equal(weight, first[2]), name
                compared.add((rank, name.removeprefix("decoder.blocks.0.")))
    assert {(1, "attention_norm.weight"), (1, "attention.out.bias"), (1, "attention.qkv.weight")} <= compared


class Slope(nn.Module):
    """The loss is the sum of `weight` times `ids[0]` over `ids[1]`, and so is its gradient."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, ids, labels, offsets, reduction):
        return (self.weight * ids[0] / ids[1]).sum().float()


def slope(numerator, denominator=1):
    return Batch(torch.tensor([numerator, denominator]), torch.zeros(2), torch.tensor([0, 2]))


def small_updates(group, zero):
    engine = make_engine(group, 1, zero, Slope, dtype=BF16, optim=OptimConfig())
    for _ in range(100):
        engine.accumulate([slope(1)], 1.0)
        engine.step(1e-4)
    return state_of(engine)["weights/weight"].item(), working_weights(engine)[0].item()


@pytest.mark.parametrize(("size", "zero"), [(1, 0), (4, 2)])
def test_small_updates_survive_bf16(ranks, size, zero):
    for master, weight in ranks.run(size, small_updates, zero):
        assert master == pytest.approx(0.99, abs=1e-4)
        assert weight == pytest.approx(0.99, abs=4e-3)


def small_gradients(group, zero, offload):
    engine = make_engine(group, 1, zero, Slope, dtype=BF16, offload=offload)
    engine.accumulate([slope(1024 if group.rank() == 0 else 1), slope(1), slope(1)], 1.0)
    return engine.step(0.0).item()


@pytest.mark.parametrize(
    ("zero", "offload"), [(0, False), *((z, o) for z in (1, 2, 3) for o in (False, True))]
)
def test_gradients_are_accumulated_and_reduced_in_fp32(ranks, zero, offload):
    assert ranks.run(4, small_gradients, zero, offload) == [1035] * 4  # bf16 goes in steps of 8 there


def weighted(group, zero):
    engine = make_engine(group, 2, zero, Slope)
    loss = engine.accumulate([slope([1 * 4, 9 * 2][engine.mesh.replica])], 1 / 10)
    return loss.item(), engine.step(0.0).item()


@STAGES
def test_one_target_at_four_and_nine_at_two(ranks, zero):
    losses, norms = zip(*ranks.run(4, weighted, zero), strict=True)
    assert losses[0] + losses[2] == pytest.approx(2.2)
    assert norms == pytest.approx([2.2] * 4)


class ThreeFourFive(nn.Module):
    def __init__(self, group):
        super().__init__()
        self.replicated = nn.Parameter(torch.zeros(1))
        self.sharded = ColumnParallelLinear(1, 2, bias=False, group=group)
        self.sharded.forward = lambda: self.sharded.weight.sum() * [4, 0][group.rank()]

    def forward(self, ids, labels, offsets, reduction):
        return 3 * self.replicated.sum() + self.sharded()


def three_four_five(group, zero):
    # With no momentum and a huge eps, Adam at rate eps is SGD at rate 1.
    sgd, mesh = OptimConfig(betas=[0, 0], eps=1e6, weight_decay=0, clip=1), mesh_of(group, 2)
    engine = build_engine(ThreeFourFive(mesh.tp_group), awkward, mesh, sgd, zero=zero)
    before = state_of(engine)
    engine.accumulate([slope(0)], 1 / mesh.replicas)
    norm, after = engine.step(1e6).item(), state_of(engine)
    return norm, torch.cat(
        [(after[k] - before[k]).flatten() for k in after if k.startswith("weights")]
    ).norm()


@STAGES
def test_replicated_gradients_count_once(ranks, zero):
    for norm, update in ranks.run(4, three_four_five, zero):
        assert (norm, update) == pytest.approx((5, 1), rel=1e-5)


def poisoned(group, zero, offload):
    states = []
    for poison in (True, False):
        engine = make_engine(group, 2, zero, offload=offload)
        train(engine, [0])
        if poison:
            before = state_of(engine), working_weights(engine)
            engine.accumulate([batch_of(rows_of(5))], math.inf if engine.mesh.replica else 1.0)
            assert not engine.step(0.01).isfinite()
            assert_same((state_of(engine), working_weights(engine)), before)
            if DEVICE.type == "cuda":  # where the refused step is counted
                engine.updates -= 1
        train(engine, [1])
        states.append(state_of(engine))
    assert_same(*states)


@pytest.mark.parametrize(("zero", "offload"), [(0, False), (1, False), (2, True), (3, False)])
def test_a_gradient_that_is_not_finite_changes_nothing(ranks, zero, offload):
    ranks.run(4, poisoned, zero, offload)


def interrupted(group, zero):
    engine = make_engine(group, 2, zero, dataclasses.replace(GPT2, dropout=0.5))
    rows = rows_of(0)
    loss, history = engine.evaluate(batch_of(rows)), []
    assert not loss.requires_grad
    for step in range(2):
        history.append(train(engine, [step]))
        engine.evaluate(batch_of(rows))
        with engine.whole():
            if engine.mesh.replica == 0:
                assert len(list(engine.model.generate([[1, 2]], max_new_tokens=2))) == 2
    undisturbed = make_engine(group, 2, zero, dataclasses.replace(GPT2, dropout=0.5))
    assert_same(torch.cat(history), train(undisturbed, range(2)))
    return loss.item() / targets_of(rows)


@pytest.mark.parametrize("zero", [0, 1, 3])
def test_evaluating_and_generating_leave_training_alone(ranks, zero):
    assert ranks.run(4, interrupted, zero) == pytest.approx(
        [reference(GPT2, 3)[0][0, 0].item()] * 4, rel=1e-5
    )


def stage_three_memory(group):
    mesh = mesh_of(group, 2)
    model = make_model(LLAMA, mesh.tp_group)
    parameters, held = list(model.parameters()), []

    def fill(shard, values):
        held.append(sum(p.numel() for p in parameters if not p.is_meta and p.ndim > 1))
        awkward(shard, values)

    engine = build_engine(model, fill, mesh, OPTIM, zero=3)
    block, memory, alive = model.decoder.blocks[0], [], []
    weight = dict(block.named_parameters())["feed_forward.up.weight"]
    block.register_forward_pre_hook(lambda *_: memory.append(weakref.ref(weight.untyped_storage())))
    model.register_forward_hook(lambda *_: alive.append(memory[-1]() is not None))
    engine.accumulate([batch_of(rows_of(0))], 1.0)
    assert all(p.ds_persist and p.shape == p.ds_shape for p in model.decoder.norm.parameters())
    return max(held), alive, sum(len(p.master) for p in engine.partitions)


def test_stage_three_never_holds_the_model(ranks):
    total = sum(p.numel() for p in make_model(LLAMA).parameters())
    for held, alive, masters in ranks.run(4, stage_three_memory):
        assert (held, alive) == (0, [False])
        assert masters < 0.35 * total


class Branches(nn.Module):
    def __init__(self, reentrant=False):
        super().__init__()
        self.weights, self.reentrant = nn.ParameterList(torch.randn(1, 1) for _ in range(2)), reentrant

    def forward(self, ids, labels, offsets, reduction):
        weight = self.weights[ids[0]]
        x = weight * ids[1]
        return (checkpoint(lambda x: x * weight, x, use_reentrant=True) if self.reentrant else x).sum()


def branching(group, zero, reentrant=False):
    torch.manual_seed(group.rank())
    mesh = mesh_of(group, 2)
    with mock.patch.object(buckets, "SMALLEST", 1):
        engine = build_engine(Branches(reentrant), awkward, mesh, OPTIM, zero=zero)
    state_of(engine)  # the ranks drew different values, and must now agree
    try:
        engine.accumulate([slope(0 if reentrant else mesh.replica, 3 + mesh.replica)], 1.0)
        return engine.step(0.01).item()
    except StrettoError as error:
        return str(error)


@pytest.mark.parametrize("zero", [0, 1])
def test_replicas_may_use_different_parameters(ranks, zero):
    assert ranks.run(4, branching, zero) == [5] * 4


class Choosing(GPT):
    """Its batch picks one of two parameters, so that replicas differ in which they use."""

    def __init__(self, group=None):
        super().__init__(LLAMA, group=group)
        self.gains = nn.ParameterList(torch.ones(()) for _ in range(2))
        with torch.no_grad():
            for shard in shards(self):
                awkward(shard, shard.parameter)

    def forward(self, ids, labels, offsets, reduction):
        ends = torch.arange(len(ids)) * LENGTH, (torch.arange(len(ids)) + 1) * LENGTH
        total = 0
        for row, (start, stop) in enumerate(zip(*ends, strict=True)):
            own = offsets[(offsets >= start) & (offsets <= stop)] - start
            loss = super().forward(ids[row, None], labels[row, None], offsets=own, reduction=reduction)
            total = total + loss * self.gains[int(ids[row, 0])]
        return total


def first_token_by_replica(step):
    rows = rows_of(step)
    for number, (ids, _, _) in enumerate(rows):
        ids[0] = number // 3
    return rows


def choosing(group, zero):
    return trained(group, 2, zero, lambda: Choosing(mesh_of(group, 2).tp_group), 3, first_token_by_replica)


@pytest.mark.parametrize("zero", [0, 1])
def test_a_subclass_whose_batch_picks_a_parameter(ranks, zero):
    assert_matches(ranks.run(4, choosing, zero), reference(Choosing, 3, rows_of=first_token_by_replica))


def test_a_second_gradient_is_refused(ranks):
    assert all("use_reentrant=False" in message for message in ranks.run(4, branching, 0, True))


def test_buffers_keep_their_precision(ranks):
    assert ranks.run(4, table_dtype) == [torch.float32] * 4


def table_dtype(group):
    return make_engine(group, 2, 1, Ordinary, dtype=BF16).model.table.dtype


def test_deepspeed_in_one_process():
    try:
        assert_matches([trained(None, 1, 2, GPT2, 3, offload=True)], reference(GPT2, 3))
        engine = make_engine(None, 1, 3, lora=True)
        history, (expected, weights) = train(engine, range(3)), reference(LLAMA, 3, True)
        assert_matches([(history, state_of(engine))], (expected, weights))
        for shard, weight in zip(engine.shards, working_weights(engine), strict=True):
            assert_near(weight, weights[shard.name], 1e-4, shard.name)
        engine.release()
    finally:
        dist.destroy_process_group()


def no_biases_on_a_rank(group):
    with pytest.raises(StrettoError, match=r"Lower parallel\.tp"):
        make_engine(group, 2, 2, dataclasses.replace(LLAMA, heads=1, ffn_bias=False))


def test_deepspeed_refuses_a_rank_without_a_share(ranks):
    ranks.run(4, no_biases_on_a_rank)


def test_the_norm_of_a_long_gradient_is_exact():
    model = nn.Linear(2000, 2000, bias=False)
    model.forward = lambda *_, **__: model.weight.sum()
    engine = build_engine(model, awkward, mesh_of(None, 1), OPTIM)
    engine.accumulate([slope(0)], 0.1)
    assert engine.step(0.0).item() == pytest.approx(200, rel=3e-5)


def test_refusals():
    mesh = mesh_of(None, 1)
    with pytest.raises(StrettoError, match="nothing to train"):
        build_engine(Slope().requires_grad_(False), awkward, mesh, OPTIM)
    with pytest.raises(StrettoError, match="buffer table is on the meta device"):
        build_engine(Ordinary().to("meta"), awkward, mesh, OPTIM)
