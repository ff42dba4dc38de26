from dataclasses import replace

import pytest

from stretto.errors import StrettoError
from stretto.overlap.pipeline import Kind
from stretto.planning.rates import Rates
from tests.planning.test_plan import GPUS, chosen

LLAMA = "model=llama-8b parallel.pp=8 data.seq_len=8192 "


def planned(overrides, hardware=GPUS, rates=None):
    return chosen(f"parallel.tp=1 {overrides}", hardware, rates).plan


def test_few_rows_are_cut_finer_than_many():
    one, many = (planned(f"{LLAMA} train.global_batch={rows}") for rows in (1, 128))
    assert one.slices > many.slices
    assert (many.micro_batch, many.micro_batches) == (1, 128)
    assert many.pipeline.timeline.bubble < 0.08


def test_short_rows_share_a_slice():
    plan = planned("model=llama-8b parallel.pp=8 data.seq_len=128 train.global_batch=2048")
    assert (plan.micro_batch, plan.slices) == (8, 1)


def test_a_slow_link_gets_fewer_stages():
    fast, slow = (
        planned(f"{LLAMA} train.global_batch=1", rates=Rates.assumed("cuda").with_links(link, None))
        for link in (300, 0.2)
    )
    assert len(slow.pipeline.stages) < len(fast.pipeline.stages)


def test_the_heads_rank_gets_more_layers_if_few_tokens_are_targets():
    plans = (planned(LLAMA, rates=replace(Rates.assumed("cuda"), targets=share)) for share in (1.0, 0.1))
    of_text, of_chats = (sum(len(s.parts) for s in plan.pipeline.stages if s.rank == 0) for plan in plans)
    assert of_chats > of_text


def test_given_sizes_are_kept():
    plan = planned("parallel.pp=2 parallel.slices=3 parallel.stages=2 train.micro_batch=2 model.layers=8")
    assert (plan.slices, plan.micro_batch, len(plan.pipeline.stages)) == (3, 2, 4)


def test_only_the_last_slice_of_a_row_keeps_its_activations():
    plan = planned(
        "parallel.pp=1 train.recompute=slice parallel.slices=4 train.micro_batch=1 train.global_batch=8"
    )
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
