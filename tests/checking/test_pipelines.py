"""The check of a pipelined job proves what will run, and its advice gets past what fails."""

import re
from contextlib import nullcontext
from unittest import mock

import pytest

from stretto.checking import checks, hazards, proof
from stretto.checking.checker import Row, overrides
from stretto.checking.job import Job
from stretto.checking.report import verdict
from stretto.checking.survey import describe
from stretto.cli.compose import Composer
from stretto.comm import links
from stretto.comm.mesh import Mesh
from stretto.comm.pipe import Pipe
from stretto.config import TrainConfig
from stretto.models.pipeline.training_walk import TrainingWalk
from stretto.ops import continued_attention
from stretto.overlap import history
from stretto.overlap.pipeline import Kind
from stretto.planning.hardware import Hardware
from stretto.planning.search import choose_plan
from tests.checking.tools import BY_NAME, CPU, InProcess, altering, checked, failures, job_of
from tests.ranks import DEVICE, WORLD
from tests.streams import simulated_streams

pytestmark = pytest.mark.skipif(DEVICE.type != "cpu", reason="the faults are planted in the CPU's kernels")

LADDER = ["engine: stage 0", "pipeline: stages", "pipeline: slices", "slice recomputation"]
SLICE = "train.recompute=slice"


def spoilt_half():
    """Only an exchange that ends at its shard is wrong."""
    finish = links._GlooExchange.finish

    def spoilt(exchange):
        x, extras = finish(exchange)
        return x if exchange.halves.gathers else x * 1.05, extras

    return mock.patch.object(links._GlooExchange, "finish", spoilt)


def spoilt_messages():
    send = Pipe.send
    return mock.patch.object(Pipe, "send", lambda pipe, x, rank: send(pipe, x.roll(1, 0), rank))


def spoilt_recomputation():
    act = TrainingWalk._act

    def on_another_input(walk, action):
        if action.kind is Kind.RECOMPUTE and action.stage:
            walk.streams[action.unit, action.stage].add_(0.05)
        act(walk, action)

    return mock.patch.object(TrainingWalk, "_act", on_another_input)


def spoilt_history():
    """The gradients that later slices leave for a slice's keys and values."""
    backward = history._Read.backward
    return mock.patch.object(history._Read, "backward", lambda ctx, grad: backward(ctx, 1.05 * grad))


def missing_wait():
    return simulated_streams(without="Pipe.receive.wait", corrupt=True, check=False)


def proved(group, job, fault):
    """The proof's rows, and its rows for the job that follows its advice while the fault is still there."""
    with (
        Mesh(job.plan.tp, CPU, pp=job.plan.pp) as mesh,
        mock.patch.multiple(hazards, LATE_INPUT=0.0, LATE_EXCHANGE=0.0),
        mock.patch.multiple(checks, KERNELS=(), LADDER=[BY_NAME[name] for name in LADDER]),
        fault(),
    ):
        workers = InProcess(control=mesh.control, mesh=mesh)
        rows = proof._run(job, workers)
        again = proof._run(job.having(overrides(rows)), workers) if overrides(rows) else []
    for other in workers.worker.meshes.values():
        other.close()
    return {row.name: row.override for row in rows if row.failed}, [row for row in again if row.failed]


@pytest.mark.parametrize(
    ("layout", "fault", "expected"),
    [
        (["parallel.pp=2", "parallel.tp=2", "train.precision=bf16", SLICE], nullcontext, {}),
        (
            ["parallel.pp=4", "model.tied=true", "model._target_=tests.checking.tools.Subclass"],
            nullcontext,
            {},
        ),
        (["parallel.pp=2"], spoilt_messages, {"pipeline: messages": "parallel.pp=1"}),
        (["parallel.pp=4"], missing_wait, {"pipeline: messages": "parallel.pp=1"}),
        (["parallel.pp=2", "parallel.tp=2"], spoilt_half, {"pipeline: half exchanges": "parallel.pp=1"}),
        (["parallel.pp=2"], spoilt_history, {"pipeline: slices": "parallel.slices=1"}),
        (["parallel.pp=4", SLICE], spoilt_recomputation, {"slice recomputation": "train.recompute=full"}),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_blamed_on_its_path_and_the_advice_gets_past_it(ranks, layout, fault, expected):
    job = job_of(*layout, "train.global_batch=4", ranks=WORLD)
    assert ranks.run(WORLD, proved, job, fault) == [(expected, [])] * WORLD


def test_slices_that_are_recomputed_on_one_rank():
    assert not failures(checked(job_of(SLICE), ladder=["slice recomputation"]))
    with spoilt_history():
        rows = checked(job_of(SLICE, "model.layers=1"), ladder=LADDER)
    assert failures(rows) == {"slice recomputation": "train.recompute=full"}


def test_attention_that_continues_a_row_is_the_op_that_a_model_calls():
    names = ["attention: whole rows", "attention: continuing slice"]
    with altering(continued_attention, "_backward_op", lambda grads: (*grads[:2], 1.05 * grads[2])):
        rows = checked(job_of(SLICE), *names)
    assert list(failures(rows)) == names[1:]


def job_on(ranks, gib, *words):
    config = Composer(TrainConfig).load(["model=llama-8b", "train.global_batch=8", *words])
    return Job.of(*describe(config), Hardware.described(ranks, gib))


@pytest.mark.parametrize(
    ("pp", "gib", "words"), [(8, 24, []), (16, 80, ["model.tied=true", "parallel.slices=64"])]
)
def test_the_sample_has_the_jobs_widths_on_every_rank_and_a_short_schedule(pp, gib, words):
    job = job_on(pp, gib, f"parallel.pp={pp}", "data.seq_len=32768", "train.micro_batch=1", SLICE, *words)
    shape, pipeline = job.sample.blueprint.architecture, job.pipeline
    assert (shape.layers, shape.heads, shape.ffn_size) == (pp // 2, 32, 14336)
    assert {stage.rank for stage in pipeline.stages} == set(range(pp))
    assert {action.kind for action in pipeline.timeline.actions} == set(Kind)
    assert {action.unit for action in pipeline.timeline.actions} == set(range(8))


def test_the_advice_for_a_job_that_needs_its_pipeline_still_fits():
    rows = [Row("pipeline: messages", "FAILED", override="parallel.pp=1")]
    keys = ["parallel.pp=8", "data.seq_len=2048"]
    assert "add: parallel.pp=1" in verdict(rows, job_on(8, 40, *keys))
    job = job_on(8, 24, *keys, "parallel.tp=1", "parallel.zero=1")
    config = job.having([re.search("still fit, add: (.*)", verdict(rows, job))[1]]).asked
    assert config.parallel.pp == 1 and choose_plan(*describe(config), job.hardware).fits


def test_a_check_takes_the_layout_that_training_would_at_typical_rates():
    job = job_on(8, 24, "data.seq_len=8192")
    chosen = choose_plan(*describe(job.asked), job.hardware).plan
    assert chosen.pp > 1 and job.asked.parallel.pp == "auto"
    assert (job.plan.pp, job.plan.tp, job.plan.recompute) == (chosen.pp, chosen.tp, chosen.recompute)
