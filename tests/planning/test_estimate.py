import json
from contextlib import ExitStack
from unittest import mock

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from stretto.cli.compose import Composer
from stretto.config import TrainConfig
from stretto.data import Batch, Loader
from stretto.ops.cpu import matmul
from stretto.planning.estimate import fits_whole, flops_per_token, memory
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import Hardware
from stretto.planning.kernels import kernels_of
from stretto.planning.plan import engine_options, make_plan, model_options
from stretto.training.engines import build_engine
from stretto.training.trainer import Trainer
from tests.planning.test_plan import job, planned
from tests.ranks import WORLD
from tests.training.engine_tools import awkward, mesh_of

SHAPE = (
    "device=cpu model.hidden_size=64 model.heads=4 model.layers=6 model.vocab_size=2000 train.global_batch=8"
)


@pytest.fixture(autouse=True)
def plain_products():
    """As on a GPU: oneDNN has buffers of its own."""
    with mock.patch.object(matmul, "MKL_IS_SLOW", False):
        yield


def set_up(folder, overrides):
    config = Composer(TrainConfig).load(
        f"{SHAPE} {overrides} run_dir={folder} data.cache_dir={folder}".split()
    )
    with ExitStack() as held:
        trainer = Trainer.of(config, held)
    return trainer, next(Loader(trainer.rows, 8, 8, 0).steps()).batches[0]


def peak_of(trace, path):
    trace.export_chrome_trace(str(path))
    changes = [
        event["args"] for event in json.loads(path.read_text())["traceEvents"] if event["name"] == "[memory]"
    ]
    return max(change["Total Allocated"] for change in changes) - changes[0]["Total Allocated"]


@pytest.mark.parametrize("recompute", ["none", "cheap", "full"])
@pytest.mark.parametrize("model", ["tiny", "gpt2-124m", "gptj-6b model.rope_size=8"])
def test_the_memory_estimate_is_near_the_allocators_peak(tmp_path, model, recompute):
    trainer, batch = set_up(tmp_path, f"model={model} train.recompute={recompute}")
    with profile(profile_memory=True) as trace:
        trainer.build().accumulate([batch], 1.0)
    needs = memory(trainer.facts, trainer.plan, 128) | {"checkpoint": 0}
    assert sum(needs.values()) == pytest.approx(peak_of(trace, tmp_path / "trace.json"), 0.15)


def test_the_estimate_counts_the_scores_of_unfused_attention(tmp_path):
    keys = (
        "model.layers=1 model.heads=8 model.hidden_size=16 train.global_batch=2 train.fused_attention=false"
    )
    estimate, peak = estimate_and_peak(None, f"{keys} train.fused_attention=false", tmp_path, 768)
    assert peak < estimate < 1.3 * peak


def estimate_and_peak(group, overrides, folder, length=256):
    """Of activations alone, in a job whose head outweighs its blocks."""
    config, facts = job(overrides)
    mesh = mesh_of(group, config.parallel.least_tp)
    plan = make_plan(config, facts, Hardware("cpu", mesh.world, 2**30))
    model = facts.blueprint.build(mesh.tp_group, **model_options(config, facts, plan))
    engine = build_engine(model, awkward, mesh, config.optim, **engine_options(plan))
    ids = torch.zeros(plan.micro_batch, length, dtype=torch.int64)
    with (
        kernels_of(plan),
        mock.patch.object(matmul, "MKL_IS_SLOW", False),
        profile(profile_memory=True) as trace,
    ):
        engine.accumulate([Batch(ids, ids, torch.arange(0, ids.numel() + 1, length))], 1.0)
    engine.release()
    return memory(facts, plan, length)["activations"], peak_of(trace, folder / f"{mesh.rank}.json")


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "model.hidden_size=128 parallel.slices=4 train.global_batch=1 train.defer_gradients=false"),
        (1, "model.hidden_size=128 parallel.slices=4 train.global_batch=1"),
        (1, "model.hidden_size=16 parallel.slices=2 train.global_batch=2 train.fused_head=false"),
        (WORLD, f"model.hidden_size=16 parallel.tp={WORLD} parallel.slices=1 train.global_batch=4"),
    ],
    ids=["a gradient for each slice", "no gradient", "all logits", "two buffers of logits"],
)
def test_the_estimate_counts_the_heads_buffers(ranks, tmp_path, world, overrides):
    overrides += " model.heads=4 model.layers=1 model.vocab_size=16384"
    estimate, peak = ranks.run(world, estimate_and_peak, overrides, tmp_path)[0]
    assert estimate == pytest.approx(peak, 0.15)


@pytest.mark.parametrize("overrides", ["model=gpt2-124m", "model.tied=false", "lora.rank=4"])
def test_flops_are_those_that_torch_counts(tmp_path, overrides):
    trainer, batch = set_up(tmp_path, overrides)
    model = trainer.blueprint.build(None).to_empty(device="cpu")
    with FlopCounterMode(display=False) as counter:
        model(batch.ids).sum().backward()
    counted = sum(n for op, n in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    # At length 1 attention, which the counter does not see, costs next to nothing.
    assert flops_per_token(trainer.facts, 1) * batch.ids.numel() == pytest.approx(counted, 0.05)


def test_a_rank_is_counted_without_a_world(tmp_path):
    blueprint = set_up(tmp_path, "")[0].blueprint
    whole, halved = ModelFacts.of(blueprint, 1).parameters, ModelFacts.of(blueprint, 2).parameters
    norms = 13 * 64
    assert halved.trained == whole.trained == whole.local_trained == 2 * halved.local_trained - norms


@pytest.mark.parametrize(
    ("overrides", "weights", "gradients", "optimizer"),
    [
        ("train.precision=fp32 parallel.zero=0", 4, 4, 8),
        ("train.precision=fp32 parallel.zero=1", 4, 4, 8 / 8),
        ("train.precision=bf16 parallel.zero=0", 2, 4, 12),
        ("train.precision=bf16 parallel.zero=1", 2, 4, 12 / 8),
        ("train.precision=fp32 parallel.zero=2", 4, 4 / 8, 12 / 8),
        ("train.precision=bf16 parallel.zero=3 parallel.offload=true", 2 / 8, 4 / 8, 0),
    ],
)
def test_the_bytes_for_each_parameter_on_eight_replicas(overrides, weights, gradients, optimizer):
    facts = job(overrides)[1]
    needs = memory(facts, planned(overrides), 128)
    found = [needs[name] / facts.parameters.trained for name in ("weights", "gradients", "optimizer")]
    assert found == [weights, gradients, optimizer]


@pytest.mark.parametrize(("zero", "gib", "expected"), [(3, 40, True), (3, 24, False), (1, 24, True)])
def test_a_sample_at_stage_3_needs_room_for_all_weights(zero, gib, expected):
    keys = f"model=llama-8b parallel.zero={zero}"
    assert fits_whole(job(keys)[1], planned(keys, Hardware.described(8, gib))) == expected


def test_activations_are_estimated_for_the_rows_that_run():
    def activations(overrides):
        return memory(job(overrides)[1], planned(overrides), 128)["activations"]

    assert activations("train.global_batch=80") == activations("train.global_batch=40")


@pytest.mark.parametrize("overrides", ["model=gpt2-124m", "model=gptj-6b parallel.tp=3"])
def test_one_layer_stands_for_all_that_are_equal(overrides):
    facts = job(f"{overrides} model.layers=3")[1]
    assert facts == ModelFacts._of_built(facts.blueprint, facts.tp, facts.blueprint.build_on_meta(facts.tp))
