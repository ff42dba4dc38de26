"""Engines for pipelines of the training tests' models, on schedules made for random costs."""

import random

import torch

from stretto.models.pipeline import parts_of
from stretto.overlap.pipeline import cut_stages, schedule, units_of
from stretto.overlap.split import split
from stretto.planning.pipeline import PipelinePlan
from stretto.training.engines import build_engine
from tests.pipeline.tools import mesh_of, random_budgets, random_workload
from tests.training import engine_tools
from tests.training.engine_tools import LENGTH, OPTIM, awkward, make_model

ROWS, MICRO_BATCH = 4, 2


def rows_of(step):
    return engine_tools.rows_of(step)[:ROWS]


def train(engine, steps):
    return engine_tools.train(engine, steps, rows_of)


def make_engine(config, pp, tp=1, zero=0, per_rank=2, slices=5, again=False, dtype=torch.float32, **options):
    mesh, draw = mesh_of(pp, tp), random.Random(0)
    model = make_model(config, mesh.tp_group, **options)
    parts, horizon = len(parts_of(model)), model.decoder.horizon
    stages = cut_stages([1] * parts, [0] * parts, pp, per_rank)
    cuts = split(range(0, MICRO_BATCH * LENGTH + 1, LENGTH), slices, horizon)
    continues = [cuts[unit.start] % LENGTH > 0 for unit in units_of(slices, tp)]
    micro_batches = ROWS // MICRO_BATCH // mesh.replicas
    workload = random_workload(draw, [stage.rank for stage in stages], continues * micro_batches, again)
    timeline = schedule(workload, random_budgets(draw, workload))
    plan = PipelinePlan(stages, slices, horizon, timeline, [])
    return build_engine(model, awkward, mesh, OPTIM, dtype=dtype, zero=zero, pipeline=plan)
