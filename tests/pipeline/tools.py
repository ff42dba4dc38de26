"""Pipelines of the small models with awkward values, on schedules made for random costs."""

import functools
import random

import torch
import torch.distributed as dist

from stretto.comm.mesh import Mesh
from stretto.models.pipeline import Pipeline, parts_of
from stretto.nn import shards
from stretto.overlap.gradients import WeightGradients
from stretto.overlap.pipeline import Work, Workload, chains_of, cut_stages, schedule, units_of
from tests.ranks import DEVICE


@functools.cache
def mesh_of(pp, tp=1):
    return Mesh(tp, DEVICE, pp=pp)


def random_workload(draw, ranks, continues, recompute=False, defers=True):
    def work():
        again = recompute and draw.random() < 0.8
        weights = defers and draw.random() < 0.9
        sizes = [draw.uniform(0.1, 2) for _ in range(7)]
        return Work(*sizes[:3], *(weights * x for x in sizes[3:5]), *(again * x for x in sizes[5:]))

    slowness = draw.choice([0, 0.1, 3])
    return Workload(
        ranks,
        chains_of(continues),
        [[work() for _ in ranks] for _ in continues],
        [draw.uniform(0.1, 4) for _ in continues],
        [slowness * draw.random() for _ in continues],
    )


def random_budgets(draw, workload):
    spare = draw.choice([0, 1, 5, 100])
    return [workload.least_memory(rank) + spare * draw.random() for rank in range(max(workload.ranks) + 1)]


def staged(model, mesh, per_rank=2, seed=0):
    draw, count = random.Random(seed), len(parts_of(model))
    stages = cut_stages([draw.uniform(0.1, 1) for _ in range(count)], [0] * count, mesh.pp, per_rank)
    return Pipeline(model, stages, mesh.pp_group)


def step(pipeline, mesh, batches, scale=1.0, recompute=False, defers=True, seed=0):
    """The loss over all ranks, and this rank's shards with their complete gradients."""
    draw, model = random.Random(seed), pipeline.model
    inputs = [model.prepare(*batch) for batch in batches]
    continues = [
        each.slices[unit.start].reads_past for each in inputs for unit in units_of(len(each.slices), mesh.tp)
    ]
    workload = random_workload(draw, [stage.rank for stage in pipeline.stages], continues, recompute, defers)
    actions = schedule(workload, random_budgets(draw, workload)).actions
    held = [s for s in shards(model) if s.parameter in pipeline.held and s.parameter.requires_grad]
    wide = torch.promote_types(next(iter(pipeline.held)).dtype, torch.float32)
    sums = {shard.parameter: torch.zeros_like(shard.parameter, dtype=wide) for shard in held}
    queue, complete = WeightGradients(sums, torch.tensor(scale, dtype=wide, device=DEVICE), defers), {}

    def on_complete(parameter):
        assert parameter not in complete
        complete[parameter] = sums[parameter].clone() if parameter in sums else None

    loss = pipeline.add_gradients(inputs, actions, queue, range(len(inputs)), on_complete=on_complete)
    queue.close()
    assert all(torch.equal(complete[parameter], total) for parameter, total in sums.items())
    for shard in held:
        total = sums[shard.parameter]
        if shard.holders and pipeline.builtin and mesh.tp > 1:
            terms = [torch.empty_like(total) for _ in range(mesh.tp)]
            dist.all_gather(terms, total, group=mesh.tp_group)
            total.copy_(sum(terms[rank] for rank in shard.holders.ranks))
        if mesh.dp_group:
            dist.all_reduce(total, group=mesh.dp_group)
    return over_ranks(loss, mesh), held, [sums[shard.parameter] for shard in held]


def over_ranks(loss, mesh):
    for group in filter(None, (mesh.pp_group, mesh.dp_group)):
        dist.all_reduce(loss, group=group)
    return loss
