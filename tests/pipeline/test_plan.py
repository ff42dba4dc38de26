import json
from dataclasses import replace

import pytest

from stretto.errors import StrettoError
from stretto.overlap.pipeline import Kind
from stretto.planning.hardware import GIB, Hardware
from stretto.planning.measuring import measure_rates
from stretto.planning.plan import make_plan
from stretto.planning.rates import Rates
from stretto.training import run_folder
from tests.pipeline.tools import mesh_of
from tests.planning.test_plan import GPUS, job

LLAMA = "model=llama-8b parallel.pp=8 data.seq_len=8192 "


def planned(overrides, hardware=GPUS, rates=None):
    return make_plan(*job(overrides), hardware, rates=rates)


def test_few_rows_are_cut_finer_than_many():
    one, many = (planned(f"{LLAMA} train.global_batch={rows}") for rows in (1, 128))
    assert one.slices > many.slices
    assert (many.micro_batch, many.micro_batches) == (1, 128)
    assert many.pipeline.timeline.bubble < 0.07


def test_short_rows_share_a_slice():
    plan = planned("model=llama-8b parallel.pp=8 data.seq_len=128 train.global_batch=2048")
    assert (plan.micro_batch, plan.slices) == (8, 1)


def test_a_slow_link_gets_fewer_stages():
    fast, slow = (
        planned(f"{LLAMA} train.global_batch=1", rates=replace(Rates.assumed("cuda"), link=link))
        for link in (300e9, 0.2e9)
    )
    assert len(slow.pipeline.stages) < len(fast.pipeline.stages)


def test_the_heads_rank_gets_more_layers_if_few_tokens_are_targets():
    plans = (planned(LLAMA, rates=replace(Rates.assumed("cuda"), targets=share)) for share in (1.0, 0.1))
    of_text, of_chats = (sum(len(s.parts) for s in plan.pipeline.stages if s.rank == 0) for plan in plans)
    assert of_chats > of_text


def test_given_sizes_are_kept_and_need_no_measurement():
    plan = planned("parallel.pp=2 parallel.slices=3 parallel.stages=2 train.micro_batch=2 model.layers=8")
    assert (plan.slices, plan.micro_batch, len(plan.pipeline.stages), plan.needs_probe) == (3, 2, 4, False)
    assert planned("parallel.pp=2").needs_probe
    assert not planned("parallel.pp=2", rates=Rates.assumed("cuda")).needs_probe


def test_only_the_last_slice_of_a_row_keeps_its_activations():
    plan = planned("train.recompute=slice parallel.slices=4 train.micro_batch=1 train.global_batch=8")
    assert [action.unit for action in plan.pipeline.timeline.actions if action.kind is Kind.RECOMPUTE] == [
        2,
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.pp=3", "parallel.pp=3 does not divide .* one of 1, 2, 4, 8"),
        ("parallel.pp=4 parallel.tp=4", "parallel.pp=4 times parallel.tp=4 does not divide .* one of 1, 2,"),
        ("parallel.pp=8", "at most 5 pipeline ranks"),
        ("parallel.pp=2 parallel.stages=3", "even number, not 3"),
        ("parallel.pp=2 parallel.stages=0", "parallel.stages=0 is not valid"),
        ("parallel.pp=2 parallel.zero=2", "parallel.zero to 0 or 1"),
        ("train.recompute=slice parallel.offload=true", "train.recompute=full"),
    ],
)
def test_refusals(overrides, message):
    with pytest.raises(StrettoError, match=message):
        planned(overrides)


def test_a_resume_gets_its_schedule_again_unless_the_layout_changed(tmp_path):
    config, facts = job(f"parallel.pp=2 run_dir={tmp_path}")
    rates = replace(Rates.assumed("cuda"), attention=1.234e13)
    plan, unmeasured = make_plan(config, facts, GPUS, rates=rates), make_plan(config, facts, GPUS)
    run_folder.store_plan(config, plan)
    assert make_plan(config, facts, GPUS, rates=run_folder.stored_rates(config, unmeasured)) == plan
    assert run_folder.stored_rates(config, make_plan(config, facts, Hardware.described(4, 80))) is None
    assert json.loads((tmp_path / run_folder.PLAN).read_text())["layout"]["pp"] == 2
    assert run_folder.stored_slices(config, unmeasured) is None


def measured(_, pp, tp):
    config, facts = job(f"parallel.pp={pp} parallel.tp={tp}")
    plan = make_plan(config, facts, Hardware("cpu", 4, GIB))
    return measure_rates(facts.blueprint.architecture, plan, 256, 128, mesh_of(pp, tp))


@pytest.mark.parametrize("layout", [(4, 1), (2, 2)], ids=str)
def test_all_ranks_measure_the_same_rates(ranks, layout):
    first, *others = ranks.run(4, measured, *layout)
    assert others == [first] * 3
    assert first.tokens[-1] == 256
    assert min(*first.matmul, first.attention, first.link, first.latency) > 0
