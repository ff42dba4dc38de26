"""What is special to DeepSpeed's stages. test_engines.py holds what all engines must do."""

import ast
import dataclasses
import gc
import math
import weakref
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stretto
from stretto.errors import StrettoError
from stretto.nn import materialize
from stretto.runtime.private import count_hooks
from stretto.training import engines
from stretto.training.engines import build_engine
from tests.ranks import DEVICE
from tests.training.engine_tools import (
    GPT2,
    LLAMA,
    OPTIM,
    Ordinary,
    assert_same,
    awkward,
    batch_of,
    make_engine,
    mesh_of,
    reference,
    rows_of,
    state_of,
    train,
    working_weights,
)
from tests.training.test_engines import assert_matches, slope, trained

BF16 = torch.bfloat16
SERVED = pytest.mark.parametrize(
    ("zero", "offload"), [(1, True), (2, False), (2, True), (3, False), (3, True)]
)
EACH_STAGE = pytest.mark.parametrize(("zero", "offload"), [(1, True), (2, False), (3, False)])


# What deepspeed_internals.py assumes, each against DeepSpeed's public accessors.


def segments_of(engine):
    """For each trained shard: its partition's index, and its segment if this replica has one."""
    for index, partition in enumerate(engine.partitions):
        mine = {segment.shard.name: segment for segment in partition.segments}
        for shard in partition.group.shards:
            yield index, shard, mine.get(shard.name)


def stretch_of(full, segment):
    return full.flatten()[segment.start :][: segment.place.stop - segment.place.start].cpu()


def masters_and_gradients(group, zero, offload):
    engine = make_engine(group, 1, zero, GPT2, dtype=BF16, offload=offload)
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_grad

    from stretto.training.engines import deepspeed_internals as internals

    for step in range(2):  # the views must outlast an update
        engine.accumulate([batch_of(rows_of(step)[group.rank() :][:1])] * 2, 0.1)
        views = internals.flat_gradients(engine.deepspeed.optimizer, engine.masters, offload)
        before = [torch.cat(stretches).cpu() for stretches in views]
        assert [len(grad) for grad in before] == [len(master) for master in engine.masters]
        for tensor in [*engine.masters, *(stretch for stretches in views for stretch in stretches)]:
            tensor.detach().mul_(2)  # DeepSpeed sees this only if they are views
        for index, shard, segment in segments_of(engine):
            master = safe_get_full_fp32_param(shard.parameter)
            grad = safe_get_full_grad(shard.parameter) if (zero, offload) != (1, True) else None
            if segment:
                assert_same(engine.partitions[index].master[segment.place].cpu(), stretch_of(master, segment))
                if grad is not None:
                    assert_same(2 * before[index][segment.place], stretch_of(grad, segment))
        engine.step(0.01)


@SERVED
def test_flat_masters_and_gradients_are_views_at_the_assumed_offsets(ranks, zero, offload):
    ranks.run(4, masters_and_gradients, zero, offload)


def local_weights(group):
    engine = make_engine(group, 1, 3, GPT2, lora=True)
    from stretto.training.engines import deepspeed_internals as internals

    shares = [internals.local_weights(shard.parameter) for shard in engine.shards]
    train(engine, [0])
    for share in shares:
        share.detach().fill_(group.rank())
    for weight in working_weights(engine):
        size = math.ceil(weight.numel() / group.size())
        assert_same(weight.flatten(), (torch.arange(weight.numel()) // size).float())


def test_local_weights_are_views_of_equal_shares_frozen_or_not(ranks):
    ranks.run(4, local_weights)


def gathered_after_a_pass(group):
    engine = make_engine(group, 1, 3, GPT2)
    train(engine, range(2))
    engine.accumulate([batch_of(rows_of(0))], 1.0)
    return {(len(shard.shape), shard.parameter.numel() > 0) for shard in engine.shards}


def test_only_persistent_parameters_stay_gathered(ranks):
    assert ranks.run(4, gathered_after_a_pass) == [{(1, True), (2, False)}] * 4


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3, bias=False)

    def forward(self, ids, labels, offsets, reduction):
        return self.layer.weight.sum()


def read_from_outside(group):
    engine = make_engine(group, 1, 3, Reader)
    from stretto.training.engines import deepspeed_internals as internals

    weight, sizes = engine.shards[0].parameter, []
    internals.before_gather_on_access(weight, lambda: sizes.append(weight.numel()))
    engine.accumulate([slope(0)], 1 / 4)
    return sizes, engine.step(0.0).item()


def test_a_read_from_outside_is_announced_before_its_gather(ranks):
    assert ranks.run(4, read_from_outside) == [([0], 3)] * 4


def shared_memory_kernels(group):
    make_engine(group, 1, 2, Reader)
    from deepspeed.comm.torch import build_shm_op

    return build_shm_op()


def test_no_shared_memory_kernels_are_built(ranks):
    assert ranks.run(4, shared_memory_kernels) == [None] * 4


def test_the_engine_names_only_the_public_api():
    public = {
        *("initialize", "init_distributed", "logger", "utils", "safe_get_full_fp32_param", "zero", "Init"),
        *("GatheredParameters", "register_external_parameter", "unwrap_model_for_generation", "setLevel"),
        *("backward", "step", "destroy", "optimizer", "empty_partition_cache"),
        "set_gradient_accumulation_boundary",
    }
    tree = ast.parse(Path(engines.__file__).with_name("deepspeed_engine.py").read_text())
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert not node.module.startswith("deepspeed")
        if isinstance(node, ast.Attribute):
            assert not node.attr.startswith("ds_")
            assert node.attr in public or "deepspeed" not in ast.unparse(node.value).split(".")


# Models whose path depends on the batch.


class Routed(stretto.GPT):
    """The built-in model, and a term that depends on the batch's first token in the way that `kind` says."""

    def __init__(self, kind, group=None):
        super().__init__(LLAMA, group=group, device="meta")
        materialize(self, awkward, torch.device("cpu"))
        torch.manual_seed(0)
        self.kind = kind
        self.first, self.second = (nn.Parameter(torch.randn(3, 3)) for _ in range(2))
        self.experts = nn.ModuleList(nn.Linear(3, width, bias=False) for width in (5, 400))

    def forward(self, ids, labels, offsets, reduction):
        choice, x = int(ids[0, 0]) % 2, torch.ones(3, device=DEVICE if self.first.is_cuda else "cpu")
        early = self.first.sum() if self.kind == "one gradient more" and choice else 0
        loss = super().forward(ids, labels, offsets=offsets, reduction=reduction)
        terms = {
            "parameter": lambda: [self.first, self.second][choice],
            "expert": lambda: self.experts[choice](x),
            "expert's weight": lambda: self.experts[choice].weight,
            "expert's output": lambda: [expert(x) for expert in self.experts][choice],
            "one call more": lambda: self.experts[0](x) if choice else x,
            "one gradient more": lambda: x * early,
            "block's weight": lambda: self.decoder.blocks[0].feed_forward.up.weight,
        }
        return loss + terms[self.kind]().square().mean() * len(ids)


KINDS = ["parameter", "expert", "expert's weight", "expert's output", "one call more", "one gradient more"]


def routed_rows(choices, step):
    rows = rows_of(step)
    for (ids, _, _), choice in zip(rows, choices[step % len(choices)], strict=True):
        ids[0] = choice
    return rows


def alike(step):
    """The path changes from step to step, on all replicas together."""
    return routed_rows([[0] * 6, [0] * 6, [1] * 6], step)


def unlike_in_the_third_step(step):
    return routed_rows([[0] * 6, [0] * 6, [0, 0, 0, 1, 1, 1]], step)


def diverging(group, kind, zero, offload, first_step):
    model = partial(Routed, kind, mesh_of(group, 2).tp_group)
    engine = make_engine(group, 2, zero, model, offload=offload)
    train(engine, range(first_step, 2), unlike_in_the_third_step)
    with pytest.raises(StrettoError, match=r"replica 0 came to .* replica 1 to .*parallel\.zero=0 or 1"):
        train(engine, [2], unlike_in_the_third_step)


@EACH_STAGE
@pytest.mark.parametrize("kind", KINDS)
def test_replicas_on_different_paths_are_stopped(ranks, kind, zero, offload):
    # Stage 3 prefetches only once it has traced a pass, so the paths part both before and after that.
    for first_step in (0, 2) if zero == 3 else (2,):
        ranks.run(4, diverging, kind, zero, offload, first_step, deadline=120)


def diverging_evaluation(group):
    engine = make_engine(group, 1, 3, partial(Routed, "expert"))
    with pytest.raises(StrettoError, match=r"forward of experts\.0.*forward of experts\.1"):
        engine.evaluate(batch_of(routed_rows([[group.rank() % 2] * 6], 0)))


def test_so_is_an_evaluation_at_stage_three(ranks):
    ranks.run(4, diverging_evaluation)


def routed_alike(group, tp, kind, zero, offload):
    model = partial(Routed, kind, mesh_of(group, tp).tp_group)
    engine = make_engine(group, tp, zero, model, offload=offload)
    return train(engine, range(4), alike), state_of(engine)


@EACH_STAGE
@pytest.mark.parametrize("kind", ["parameter", "expert"])
def test_a_path_that_all_replicas_share_may_change(ranks, kind, zero, offload):
    expected = reference(partial(Routed, kind), 4, rows_of=alike)
    assert_matches(ranks.run(4, routed_alike, 2, kind, zero, offload), expected)


def late_read(group):
    with pytest.raises(StrettoError, match="read a parameter outside its module's call"):
        routed_alike(group, 2, "expert's weight", 3, False)


def test_stage_three_refuses_a_read_from_outside_that_it_has_not_traced(ranks):
    ranks.run(4, late_read)


def reads_a_block(group):
    engine = make_engine(group, 1, 3, partial(Routed, "block's weight"))
    return train(engine, range(3), four_rows), state_of(engine)


def four_rows(step):
    return rows_of(step)[:4]


def test_a_blocks_weight_may_be_read_from_outside(ranks):
    expected = reference(partial(Routed, "block's weight"), 3, rows_of=four_rows)
    assert_matches(ranks.run(4, reads_a_block), expected)


def compares(group, hooked_rank):
    mesh = mesh_of(group, 2)
    model = stretto.GPT(LLAMA, group=mesh.tp_group, device="meta")
    if group.rank() == hooked_rank:
        model.head.register_forward_hook(lambda *_: None)
    return build_engine(model, awkward, mesh, OPTIM, zero=3).lockstep is not None


def test_only_the_builtin_model_is_spared_the_comparisons(ranks):
    assert ranks.run(4, compares, None) == [False] * 4
    assert ranks.run(4, compares, 1) == [True] * 4


# Stage 3.


def blocks_in_memory(group):
    """The most blocks whose weights were in memory at the end of a forward."""
    engine = make_engine(group, 2, 3, dataclasses.replace(LLAMA, layers=6))
    storages, counts = [], []

    def note(block, _):
        weight = dict(block.named_parameters())["feed_forward.up.weight"]
        assert weight.numel()
        storages.append(weakref.ref(weight.untyped_storage()))

    def count(*_):
        counts.append(sum(storage() is not None for storage in storages))
        storages.clear()

    for block in engine.model.decoder.blocks:
        block.register_forward_pre_hook(note)
    engine.model.register_forward_hook(count)
    train(engine, range(2))
    return max(counts)


def test_stage_three_frees_blocks_after_it_has_traced_a_pass_too(ranks):
    assert max(ranks.run(4, blocks_in_memory)) <= 2  # of six; backward needs these first


def test_a_frozen_base_is_gathered_again_for_recomputation(ranks):
    results = ranks.run(4, trained, 2, 3, GPT2, 3, lora=True, recompute="full")
    assert_matches(results, reference(GPT2, 3, True))


def failed_generation(group):
    engine = make_engine(group, 2, 3, compiled="aot_eager")
    history = [train(engine, [0])]
    with pytest.raises(KeyError), engine.whole():
        raise KeyError
    for block in engine.model.decoder.blocks:
        assert count_hooks(block)
        assert not any(count_hooks(module) for module in block.modules() if module is not block)
    history.append(train(engine, [1, 2]))
    return torch.cat(history), state_of(engine)


def test_compiled_blocks_have_no_hooks_inside_even_after_a_failed_generation(ranks):
    assert_matches(ranks.run(4, failed_generation), reference(LLAMA, 3))


def not_finite_in_bf16(group, zero, offload):
    states = []
    for poison in (True, False):
        engine = make_engine(group, 2, zero, dtype=BF16, offload=offload)
        if poison:
            engine.accumulate([batch_of(rows_of(5))], math.inf if engine.mesh.replica else 1.0)
            assert not engine.step(0.01).isfinite()
            engine.updates = 0  # a GPU counts the refused step
        train(engine, [0])
        states.append((state_of(engine), working_weights(engine)))
    assert_same(*states)


@SERVED
def test_a_bf16_gradient_that_is_not_finite_changes_nothing(ranks, zero, offload):
    ranks.run(4, not_finite_in_bf16, zero, offload)


# The end of a job.


def released(group, zero, offload):
    engine = make_engine(group, 2, zero, GPT2, offload=offload)
    train(engine, [0])
    before = state_of(engine), working_weights(engine)
    engine.release()
    engine.release()
    assert_same((state_of(engine), working_weights(engine)), before)
    with engine.whole():
        if engine.mesh.replica == 0:
            assert len(list(engine.model.generate([[1, 2]], max_new_tokens=2))) == 2
    with pytest.raises(RuntimeError, match="was released"):
        train(engine, [1])


@EACH_STAGE
def test_a_released_engine_still_saves_and_generates(ranks, zero, offload):
    ranks.run(4, released, zero, offload)


def jobs(group, zero, offload):
    def job(config, release):
        engine = make_engine(group, 1, zero, config, offload=offload)
        train(engine, [0])
        if release:
            engine.release()
        working_weights(engine)
        held = [engine, engine.model, engine.deepspeed, *engine.masters, *engine.model.parameters()]
        return [weakref.ref(thing) for thing in held]

    job(Ordinary, release=True)  # the first job in a world makes the groups that later ones share
    descriptors = len(list(Path("/proc/self/fd").iterdir()))
    with mock.patch.object(dist, "new_subgroups_by_enumeration", side_effect=AssertionError):
        for config, release in [(Ordinary, True), (GPT2, True), (GPT2, False)]:
            held = job(config, release)
            for _ in range(2):  # the first collection runs finalizers, which free more
                gc.collect()
            assert not [type(thing()) for thing in held if thing() is not None]
    assert len(list(Path("/proc/self/fd").iterdir())) <= descriptors


@EACH_STAGE
def test_a_job_leaves_nothing_behind(ranks, zero, offload):
    ranks.run(4, jobs, zero, offload)
