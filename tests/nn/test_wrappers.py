"""The layers in a user's own loop under DDP, FSDP2, DeepSpeed and torch.compile: TP=2 x 2 replicas."""

import functools
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

from stretto import nn
from tests.nn import dense
from tests.nn.cases import assert_gradients, assert_shares, batch, build, check_loss, gradients, trained
from tests.ranks import DEVICE

CLIP = 0.3


@functools.cache
def mesh():
    return init_device_mesh(DEVICE.type, (2, 2), mesh_dim_names=("dp", "tp"))


def batches(config, step):
    """Each replica's batch. The first step splits the batch, the second the sequence."""
    return [batch(config, 2 - step, 9, seed=10 * step + replica) for replica in range(2)]


def expected_weights(weights, config, names):
    """Two clipped steps of SGD on the mean of the replicas' losses."""
    for step in range(2):
        grads = gradients(sum(dense.loss(*b, weights, config) for b in batches(config, step)) / 2, weights)
        scale = CLIP / torch.cat([grads[name].flatten() for name in names]).norm()
        assert scale < 1
        weights = {
            n: (w - scale * grads[n] * (n in names)).detach().requires_grad_() for n, w in weights.items()
        }
    return weights


def check_own_loop(group, name, wrap, **options):
    model, weights = build(mesh(), name, slices=2, **options)
    wrapped = wrap(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for step in range(2):
        optimizer.zero_grad()
        wrapped(*batches(model.config, step)[mesh().get_local_rank("dp")]).backward()
        nn.clip_grad_norm_(model, CLIP)
        optimizer.step()
    expected, state = (
        expected_weights(weights, model.config, {s.name for s in trained(model)}),
        nn.full_state_dict(model),
    )
    for key, weight in expected.items():
        torch.testing.assert_close(state[key], weight, rtol=0, atol=1e-10)


def ddp(model):
    return DistributedDataParallel(model, process_group=mesh().get_group("dp"))


def fsdp_at_the_root(model):
    return fully_shard(model, mesh=mesh()["dp"])


def fsdp_by_block(model):
    for block in model.decoder.blocks:
        fully_shard(block, mesh=mesh()["dp"])
    return fsdp_at_the_root(model)


def shard_sublayers(model):
    for block in model.decoder.blocks:
        for sublayer in (block.attention, block.feed_forward):
            fully_shard(sublayer, mesh=mesh()["dp"])
    return model


def fsdp_by_sublayer(model):
    return fsdp_at_the_root(shard_sublayers(model))


def fsdp_by_sublayer_and_block(model):
    return fsdp_by_block(shard_sublayers(model))


@pytest.mark.parametrize(
    "wrap", [ddp, fsdp_at_the_root, fsdp_by_block, fsdp_by_sublayer, fsdp_by_sublayer_and_block]
)
@pytest.mark.parametrize(
    ("name", "options"), [("gpt2", {}), ("gptj", {"recompute": "full"}), ("llama", {"lora": 2})], ids=str
)
def test_data_parallel_wrappers(ranks, name, options, wrap):
    ranks.run(4, check_own_loop, name, wrap, **options)


def check_fsdp_habits(group):
    """Load after sharding, then accumulate two micro-batches in a narrower type."""
    model, weights = build(mesh(), "gptj", slices=2)
    for module in (*model.decoder.blocks, model):
        fully_shard(module, mesh=mesh()["dp"], mp_policy=MixedPrecisionPolicy(torch.float32, torch.float64))
    weights = {name: (weight / 2).detach().requires_grad_() for name, weight in weights.items()}
    with torch.no_grad():
        model(*batch(model.config))  # leaves the root's parameters gathered
    nn.load_full_state_dict(model, weights)
    for step in range(2):
        model.set_requires_gradient_sync(step == 1)
        model(*batches(model.config, step)[mesh().get_local_rank("dp")]).backward()
    losses = [dense.loss(*b, weights, model.config) for step in range(2) for b in batches(model.config, step)]
    assert_gradients(model, gradients(sum(losses) / 2, weights), 1e-4)


def test_fsdp_loads_accumulates_and_mixes_precision(ranks):
    ranks.run(4, check_fsdp_habits)


@mock.patch("torch.nn.functional.linear", torch.nn.functional.linear)  # stage 3 replaces it for good
def check_deepspeed(group, name, stage, persistence):
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    model, weights = build(mesh(), name, slices=2, dtype=torch.float32)
    parts, tp, dp = trained(model), mesh().get_group("tp"), mesh().get_group("dp")
    mpu = SimpleNamespace()
    for kind, members in {"model": tp, "tensor_model": tp, "data": dp}.items():
        getters = {"group": lambda members=members: members, "rank": members.rank, "world_size": members.size}
        vars(mpu).update({f"get_{kind}_parallel_{what}": getter for what, getter in getters.items()})
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_clipping": CLIP,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 1000,
            "stage3_param_persistence_threshold": persistence,
        },
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, mpu=mpu, config=config)
    for step in range(2):
        engine.backward(engine(*batches(model.config, step)[dp.rank()]))
        engine.step()
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        expected = expected_weights(weights, model.config, weights)
        assert_shares(parts, [shard.parameter for shard in parts], expected, 1e-4)
    engine.destroy()


@pytest.mark.parametrize(("stage", "persistence"), [(1, 0), (2, 0), (3, 0), (3, 30)])
@pytest.mark.parametrize("name", ["gpt2", "gptj"])
def test_deepspeed_initialize(ranks, name, stage, persistence):
    ranks.run(4, check_deepspeed, name, stage, persistence)


def check_compiled_model(group):
    config = nn.GPTConfig(23, 8, 2, 2, block="parallel_one_norm", norm="rms", positions="rope")
    model, weights = build(
        group, config, slices=2, dtype=torch.float32, compiled="aot_eager" if DEVICE.type == "cpu" else False
    )
    check_loss(
        model, weights, *batch(config), [0, 3, 14], 1e-4, call=torch.compile(model, backend="aot_eager")
    )


def test_compiling_the_whole_model(ranks):
    ranks.run(2, check_compiled_model)


def check_no_recompilation(group, name, rows, recompute):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    backend = "aot_eager" if DEVICE.type == "cpu" else True
    model, weights = build(group, name, slices=2, dtype=torch.float32, compiled=backend, recompute=recompute)
    ids, labels = batch(model.config, rows, 12)
    check_loss(model, weights, ids, labels, None, 1e-4)
    assert not torch._dynamo.utils.counters["graph_break"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for inner in ([1], [2, 3, 5, 11], [6, 7]):
            check_loss(model, weights, ids, labels, [0, *inner, rows * 12], 1e-4)
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


def test_blocks_share_compiled_steps_and_documents_never_recompile(ranks):
    assert ranks.run(1, check_no_recompilation, "gpt2", 2, "cheap") == [2]  # attention and feed-forward
    assert ranks.run(1, check_no_recompilation, "llama", 2, "none") == [2]
    assert ranks.run(2, check_no_recompilation, "gptj", 1, "full") == [2, 2]  # a first slice and a later one


def check_fsdp_policies(group):
    model, weights = build(None, "gpt2")
    replicas = init_device_mesh(DEVICE.type, (4,))
    for block, dtype in zip(model.decoder.blocks, (torch.float64, torch.float32), strict=True):
        fully_shard(block, mesh=replicas, mp_policy=MixedPrecisionPolicy(dtype, output_dtype=torch.float64))
    check_loss(fully_shard(model, mesh=replicas), weights, *batch(model.config), tolerance=1e-4)


def test_fsdp_casts_the_whole_residual_stream_between_blocks(ranks):
    ranks.run(4, check_fsdp_policies)
