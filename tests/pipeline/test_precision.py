"""Pipelines in bf16 and fp8 lose no more than one process does, and on a GPU their host never waits."""

import random
from dataclasses import replace
from unittest import mock

import pytest
import torch

from stretto.checking.reference import name_of
from stretto.checking.tolerance import FLOORS, compare, worst
from stretto.comm.mesh import Mesh
from stretto.nn import LanguageModel, load_full_state_dict, shards
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.pipeline import schedule
from tests.nn.cases import CONFIGS, build, gradients, share
from tests.pipeline.test_exactness import ragged, summed_loss
from tests.pipeline.tools import mesh_of, random_workload, staged, step
from tests.ranks import DEVICE

# A GPU has flash attention for these heads.
SIZES = {
    "vocab_size": 160,
    "hidden_size": 64,
    "layers": 3,
    "ffn_size": 96,
    "head_size": 16,
    "max_positions": 200,
}
MODELS = {name: replace(config, **SIZES, window=None, rope_scaling=None) for name, config in CONFIGS.items()}


def rounded(group, config, **options):
    """A model in bf16 whose activations keep their size, and the very same weights in fp64."""
    model, weights = build(group, config, dtype=torch.bfloat16, **options)
    with torch.no_grad():
        for name, weight in weights.items():
            weight.copy_((0.25 * weight + ("norm.weight" in name)).bfloat16())
    load_full_state_dict(model, weights)
    return model, weights


def near_dense(_, layout, name, slices, again, **options):
    """The limits are the check's: a multiple of the error of the same model without stages or slices."""
    mesh, config = mesh_of(*layout), MODELS[name]
    (model, weights), (plain, _) = (rounded(mesh.tp_group, config, slices=n, **options) for n in (slices, 1))
    ids, labels, offsets = batch = ragged(config, 1, 200, 0)
    loss, held, found = step(staged(model, mesh), mesh, [batch] * 2, 0.5 / mesh.replicas, again)
    plain_loss = plain(ids, labels, offsets=offsets, reduction="sum")
    plain_loss.backward()
    exact_loss = summed_loss(*batch, weights, config)
    exact, plain_grads = gradients(exact_loss, weights), {name_of(s): s.parameter.grad for s in shards(plain)}
    results = {"loss": (loss, plain_loss, exact_loss)}
    for shard, total in zip(held, found, strict=True):
        results[name_of(shard)] = total, plain_grads[name_of(shard)], share(shard, exact[shard.name])
    for what, values in results.items():
        difference = worst(*compare(what, *(x.detach().cpu() for x in values), FLOORS[torch.bfloat16]))
        assert difference.ratio <= 1, difference


@pytest.mark.parametrize(
    ("layout", "name", "slices", "again"),
    [((4, 1), "llama", 3, False), ((2, 2), "gpt2", 4, True), ((2, 1), "gptj", 2, False)],
    ids=str,
)
def test_bf16(ranks, layout, name, slices, again):
    ranks.run(4, near_dense, layout, name, slices, again)


def test_bf16_in_many_slices():
    near_dense(None, (1, 1), "llama", 25, True)


@pytest.mark.skipif(DEVICE.type == "cuda" and torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
def test_fp8(ranks):
    ranks.run(4, near_dense, (2, 2), "gptj", 4, True, fp8=True)


@pytest.mark.parametrize("options", [{}, {"compiled": "aot_eager", "fp8": True}], ids=str)
def test_a_step_reads_no_value_on_the_host(options):
    """Meta tensors have none. The sum of the embedding's gradient says that it is on a GPU."""
    mesh = Mesh(1, "meta")
    model = LanguageModel(
        replace(MODELS["llama"], layers=1), slices=4, device="meta", dtype=torch.bfloat16, **options
    )
    pipeline, inputs = staged(model, mesh), model.prepare(*ragged(model.config, 1, 50, 0))
    sums = {parameter: torch.zeros_like(parameter, dtype=torch.float32) for parameter in model.parameters()}
    workload = random_workload(random.Random(0), [0] * len(pipeline.stages), [False, True, True, True], True)
    actions = schedule(workload, [1e9]).actions
    queue = WeightGradients(sums, torch.ones((), device="meta"), defers=not options.get("fp8"))
    added, put = [], torch.Tensor.index_put_

    def add_rows(total, indices, rows, accumulate):
        added.append((total is sums[model.embedding.weight], len(rows), rows.dtype))
        return put(total, indices, rows, accumulate)

    is_cuda = property(lambda x: x is sums[model.embedding.weight])
    with mock.patch.multiple(torch.Tensor, is_cuda=is_cuda, index_put_=add_rows):
        pipeline.add_gradients([inputs], actions, queue, [0])
    assert added == [(True, len(slice), torch.float32) for slice in reversed(inputs.slices)]
