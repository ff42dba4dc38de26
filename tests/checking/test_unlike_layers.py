"""The check sees every kind of layer, passes honest kernels, and names a fault in the new ones."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

from stretto.checking import checks
from stretto.checking.job import Budget, Job
from stretto.comm.mesh import Mesh
from stretto.models.layer_spec import AttentionSpec, DeltaNetSpec, FeedForwardSpec, LayerSpec, RopeSpec
from stretto.ops import attention_tiles, convolution, delta_rule_chunks
from stretto.ops.cpu import softmax as cpu_softmax
from stretto.planning.hardware import GIB, Hardware
from tests.checking.tools import BUDGET, BY_NAME, CPU, altering, checked, described, failures, job_of
from tests.ranks import DEVICE, WORLD

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the faults are planted in the CPU's kernels")

LOCAL = AttentionSpec(4, 2, 8, window=5, rope=RopeSpec(8), scale=1.0, qk_norm="head", value_norm=True)
WIDE = AttentionSpec(4, 1, 16, soft_cap=50.0, qk_norm="head")
MIXERS = [DeltaNetSpec(2, 4, 8, 8)] * 3 + [LOCAL, LOCAL, WIDE, replace(LOCAL, kv_from=4)]
LAYERS = [
    LayerSpec(mixer, FeedForwardSpec(64, "relu"), "both", has_output_scale=True, embedding_size=8)
    for mixer in MIXERS
]
NEW = ["delta rule", "convolution", "norm", "softmax: statistics", "softmax: gradient", "fused head"]
ATTENTION = [check.name for check in checks.KERNELS if check.name.startswith("attention")]


def unlike_job(*overrides, ranks=1, budget=BUDGET):
    config, blueprint = described(*overrides)
    shape = replace(
        blueprint.architecture.with_layers(LAYERS), norm="rms", zero_centered=True, logit_cap=30.0
    )
    return Job.of(config, replace(blueprint, architecture=shape), Hardware.of(CPU, ranks), budget)


@pytest.mark.parametrize("budget", [BUDGET, Budget(GIB, 1, 48)], ids=["roomy", "too small"])
def test_the_sample_keeps_every_kind_of_layer(budget):
    delta_net, local, wide, reader = unlike_job(budget=budget).sample.blueprint.architecture.all_layers()
    assert isinstance(delta_net.mixer, DeltaNetSpec) and delta_net.feed_forward.activation == "gelu"
    assert (local.attention.window, wide.attention.soft_cap, reader.kv_from) == (5, 50.0, 1)
    assert (local.attention.heads, delta_net.mixer.value_heads) == ((4, 4) if budget is BUDGET else (1, 1))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_honest_kernels_and_steps_pass(precision):
    job = unlike_job(f"train.precision={precision}")
    job.__dict__["plan"] = replace(job.plan, fused_attention=job_of().plan.fused_attention)
    rows = checked(job, *ATTENTION, *NEW, ladder=["deferred weight gradients"])
    assert {name: row.result for name, row in rows.items()} == dict.fromkeys(rows, "ok")


def test_sums_and_slices_pass_on_several_ranks(ranks):
    job = unlike_job(f"parallel.tp={WORLD}", "train.micro_batch=1", "train.global_batch=1", ranks=WORLD)
    assert BY_NAME["sum within a sublayer"].used(job) and not BY_NAME["sum within a sublayer"].used(job_of())
    for rows in ranks.run(WORLD, on_ranks, job):
        assert [row.result for row in rows.values()] == ["ok", "ok"]


def on_ranks(group, job):
    with Mesh(job.plan.tp, CPU) as mesh:
        return checked(job, "sum within a sublayer", ladder=["overlapped exchanges"], mesh=mesh)


@pytest.mark.parametrize("index", range(6))
def test_a_gradient_of_the_delta_rule_that_is_a_tenth_off(index):
    def spoil(grads):
        return tuple(x * 1.1 if i == index else x for i, x in enumerate(grads))

    with altering(delta_rule_chunks, "backward", spoil):
        rows = checked(unlike_job("train.precision=bf16"), "delta rule")
    assert rows["delta rule"].failed
    assert f"gradient of {['state', 'q', 'k', 'v', 'log_decay', 'beta'][index]}" in rows["delta rule"].detail


def test_a_convolution_that_reads_across_documents():
    taps = convolution._taps
    with mock.patch.object(convolution, "_taps", lambda positions, *rest: taps(positions + 9, *rest)):
        assert checked(unlike_job("train.precision=bf16"), "convolution")["convolution"].failed


def test_kernels_that_ignore_a_soft_cap():
    job = unlike_job("train.precision=bf16")
    job.__dict__["plan"] = replace(job.plan, fused_attention=job_of().plan.fused_attention)
    with (
        mock.patch.object(attention_tiles, "capped", lambda scores, cap: scores),
        mock.patch.object(
            cpu_softmax, "_capped", lambda logits, cap: (logits.to(torch.float32, copy=True), None)
        ),
    ):
        rows = checked(job, "attention: packed", "softmax: statistics", "softmax: gradient", "fused head")
    assert failures(rows).keys() == rows.keys() and "at head size 16" in rows["attention: packed"].detail


def test_a_model_without_delta_net_layers_skips_their_rows():
    rows = checked(job_of(), "delta rule", "convolution")
    assert {(row.result, row.detail) for row in rows.values()} == {("off", "no DeltaNet layers")}
