"""What the memory of real steps grows with, by the bytes of live tensors on every rank."""

import gc
from dataclasses import replace
from typing import NamedTuple
from unittest import mock

import pytest

from benchmarks.live_bytes import measure_step
from stretto.comm.mesh import Mesh
from stretto.planning import pipeline
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.plan import make_plan
from stretto.planning.rates import Rates
from tests.planning.test_plan import job

HIDDEN, KEYS, LAYERS = 32, 16, 2  # the widths of the stream, and of a token's keys
MODEL = (
    f"model=llama-1b model.hidden_size={HIDDEN} model.heads=4 model.kv_heads=2 model.ffn_size=256 "
    f"model.layers={LAYERS} model.vocab_size=320 train.micro_batch=1 train.global_batch=1 parallel.stages=2"
)
# When only matmuls take time, slices are of equal length, and the stages do not depend on them.
RATES = replace(Rates.assumed("cpu"), attention=1e20, host=0.0)


class Rank(NamedTuple):
    growth: int  # bytes from the start of a step to its peak
    attentions: int  # that it holds
    stages: int


def one_rank(_, pp, tp, world, overrides):
    found = []
    with Mesh(tp, "cpu", pp=pp) as mesh:
        for each in overrides:
            config, facts = job(f"{MODEL} parallel.pp={pp} parallel.tp={tp} {each}")
            with mock.patch.object(pipeline, "SPARE", 0):  # or the plan would buy speed with memory
                plan = make_plan(config, facts, Hardware("cpu", world, GIB), rates=RATES)
            gc.disable()
            try:
                step = measure_step(config, facts, plan, mesh)
            finally:
                gc.enable()
            assert step.after == step.before, "a tensor outlives the step, or waits for the garbage collector"
            own = [s.parts for s in plan.pipeline.stages if s.rank == mesh.pp_rank] if plan.pipeline else []
            found.append(
                Rank(step.growth, sum(facts.parts[p].attends for parts in own for p in parts), len(own))
            )
    return found


def measured(ranks, pp, tp, *overrides):
    """For each rank, one result for each of the `overrides`. Replicas fill up the world."""
    world = 1 if pp * tp == 1 else 4
    return ranks.run(world, one_rank, pp, tp, world, [f"parallel.zero=0 {each}" for each in overrides])


@pytest.mark.parametrize(("pp", "tp"), [(1, 1), (2, 2)])
def test_with_slices_recomputed_a_longer_row_adds_only_keys_values_and_stage_inputs(ranks, pp, tp):
    tokens, (few, many) = 64, (4 * tp, 7 * tp)
    jobs = [f"train.recompute=slice parallel.slices={n} data.seq_len={n * tokens}" for n in (few, many)]
    for short, long in measured(ranks, pp, tp, *jobs):
        # Each layer's with their gradients, and one layer's twice more while its attention runs backward.
        keys_and_values = 2 * KEYS * (2 * long.attentions + 3)
        streams, ids_and_positions = HIDDEN * long.stages, 3 * 8
        allowed = 4 * (keys_and_values + streams) / tp + ids_and_positions
        assert 0 < (long.growth - short.growth) / ((many - few) * tokens) <= allowed


@pytest.mark.parametrize("pp", [1, 2])
def test_more_slices_of_a_row_take_no_more_memory(ranks, pp):
    jobs = [f"model.kv_heads=4 model.ffn_size=32 data.seq_len=256 parallel.slices={n}" for n in (4, 16)]
    for few, many in measured(ranks, pp, 1, *jobs):
        assert many.growth <= 1.1 * few.growth


@pytest.mark.parametrize(("pp", "recompute"), [(1, "slice"), (2, "none")])
def test_more_micro_batches_do_not_raise_the_peak(ranks, pp, recompute):
    sizes = f"train.recompute={recompute} data.seq_len=64 parallel.slices=2"
    jobs = [f"{sizes} train.global_batch={pp * rows}" for rows in (3, 8)]
    for few, many in measured(ranks, pp, 1, *jobs):
        assert many.growth <= 1.1 * few.growth


def test_full_recomputation_saves_as_much_in_a_pipeline(ranks):
    """Queued weight gradients would hold most of what it saves."""
    jobs = [
        f"model.layers=8 parallel.stages=1 model.tied=false parallel.slices=1 train.recompute={x}"
        for x in ("none", "full")
    ]
    for kept, recomputed in measured(ranks, 2, 1, *jobs):
        assert recomputed.growth < 0.5 * kept.growth
