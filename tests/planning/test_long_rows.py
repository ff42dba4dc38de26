"""Llama-8B on long rows: the estimate beside measured peaks, what fits, and what a dry run says."""

import re

import pytest

from benchmarks.long_rows import SLICE, Job, estimates_and_peaks
from stretto.planning.estimate import memory
from stretto.planning.hardware import Hardware
from stretto.planning.plan import make_plan
from stretto.planning.summary import summary
from tests.planning.test_plan import chosen, job


def llama(tokens, overrides=""):
    size = f"data.seq_len={tokens} model.max_positions={tokens}"
    return f"model=llama-8b train.global_batch=1 {size} {overrides}"


def summarised(overrides, hardware):
    return summary(job(overrides)[0], chosen(overrides, hardware), {})


def scaled_down(_, overrides):
    return estimates_and_peaks(Job(2**15, 80, f"model.layers=4 {overrides}"), 32, 4)


@pytest.mark.parametrize(
    "overrides",
    [
        f"parallel.pp=4 parallel.slices=8 {SLICE}",
        "parallel.pp=2 parallel.tp=2 parallel.slices=8 model.tied=true",
        "parallel.pp=2 parallel.slices=4 train.global_batch=2 train.recompute=full",
        "parallel.pp=4 parallel.slices=4 lora.rank=64",
    ],
)
def test_the_estimate_is_near_the_measured_peak(ranks, overrides):
    estimates, peaks = zip(*ranks.run(4, scaled_down, overrides)[0], strict=True)
    assert max(estimates) == pytest.approx(max(peaks), 0.1)
    assert all(estimate > 0.95 * peak for estimate, peak in zip(estimates, peaks, strict=True))


def test_a_long_row_on_small_cards_gets_a_pipeline_that_recomputes():
    choice = chosen(llama(2**15), Hardware.described(8, 24))
    assert choice.fits and choice.plan.pp > 1 and choice.plan.recompute in ("full", "slice")


def test_one_gpu_recomputes_slices_when_nothing_else_helps():
    choice = chosen(llama(2**16, "lora.rank=16"), Hardware.described(1, 55))
    assert choice.fits and choice.plan.recompute == "slice"


@pytest.mark.parametrize(("gib", "has_layers"), [(80, True), (21, False)])
def test_a_rank_with_the_embedding_and_the_head_gets_layers_only_if_it_has_room(gib, has_layers):
    config, facts = job(llama(1024, "parallel.pp=16 parallel.stages=2 parallel.slices=4 model.layers=64"))
    plan = make_plan(config, facts, Hardware.described(16, gib))
    held = [facts.parts[part] for stage in plan.pipeline.stages if stage.rank == 0 for part in stage.parts]
    assert sum(memory(facts, plan, 1024).values()) <= plan.hardware.usable
    assert any(part.feeds for part in held) == has_layers


def test_the_summary_shows_the_pipeline():
    keys = "model=llama-1b model.layers=3 parallel.pp=2 parallel.stages=2 parallel.slices=4"
    hardware = Hardware.described(2, 80)
    text = summarised(keys, hardware)
    assert (
        f"2 stages a rank, predicted bubble {chosen(keys, hardware).plan.pipeline.timeline.bubble:.1%}"
        in text
    )
    assert re.search(r"rank 0: embedding, .*head\n +rank 1: 3 layers \(0-3\)\n", text)
    assert "\nslices     256 tokens each\n" in text


def test_the_summary_of_a_long_pipeline_is_short():
    text = summarised(llama(2048, "parallel.pp=16 parallel.stages=1"), Hardware.described(16, 80))
    assert re.findall(r"rank (\d+):", text) == ["0", "1", "15"]


def test_the_summary_advises_no_lora_to_a_job_that_has_it_and_names_a_key_without_effect():
    text = summarised(
        llama(2048, "lora.rank=8 parallel.stages=4 train.recompute=full"), Hardware.described(1, 8)
    )
    assert "no, but with 4 ranks\n" in text
    assert "parallel.stages=4: there is no pipeline without parallel.pp" in text
