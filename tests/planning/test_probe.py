from dataclasses import replace
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from stretto.nn import ContextDecoder
from stretto.ops import fp8, int8
from stretto.planning import probe
from stretto.planning.plan import FastPath
from tests.planning.test_plan import CPUS, job, planned
from tests.ranks import WORLD
from tests.training.engine_tools import mesh_of

JOB = "parallel.tp=2 model.hidden_size=32 model.heads=2 model.layers=2 train.global_batch=24"


def used_by_the_probe(group, changes):
    plan = replace(planned(JOB, CPUS), **changes)
    with (
        mock.patch.object(probe, "ROUNDS", (1, 1)),
        mock.patch.object(fp8, "linear", side_effect=torch.nn.functional.linear) as in_fp8,
        mock.patch.object(int8, "encode", wraps=int8.encode) as encode,
    ):
        probe.measure(job(JOB)[1].blueprint, plan, 8, mesh_of(group, 2))
    return in_fp8.called, encode.called


@pytest.mark.parametrize("changes", [{}, {"precision": "fp8", "wire": "int8"}], ids=str)
def test_the_probe_runs_fp8_and_int8_just_if_the_job_does(ranks, changes):
    assert ranks.run(WORLD, used_by_the_probe, changes) == [(bool(changes), bool(changes))] * WORLD


def test_the_probe_of_a_compiled_job_compiles_once_for_all_counts():
    plan = replace(planned(JOB, CPUS), compilation=FastPath("compilation", "", None))
    compiler = CompileCounterWithBackend("aot_eager")
    with mock.patch.object(ContextDecoder, "backend", property(lambda d: compiler if d.compiled else None)):
        blocks = probe._Probe(job(JOB)[1].blueprint, plan, 8, mesh_of(None, 1))
        for count in (1, 2, 3, 6):
            blocks.passes(count)
            assert compiler.frame_count == 2  # attention and the feed-forward
        blocks.compute_alone()
    torch.compiler.reset()
