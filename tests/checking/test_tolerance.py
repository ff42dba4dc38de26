"""Honest rounding passes, and the sample fits. benchmarks/check_tolerance.py is the full sweep."""

from dataclasses import replace

import pytest
import torch

from benchmarks import check_tolerance
from stretto.checking import checks
from stretto.checking.job import Job
from stretto.checking.survey import describe
from stretto.checking.tolerance import worst
from stretto.cli.compose import Composer
from stretto.config import TrainConfig
from stretto.nn.lora import Lora
from stretto.planning.facts import ModelFacts
from stretto.planning.hardware import GIB, Hardware
from tests.checking.tools import BY_NAME
from tests.ranks import DEVICE

DEVICE = torch.empty(0, device=DEVICE).device
GPT_J = ["model.block=parallel_one_norm", "model.norm=layer", "model.qkv_bias=true", "model.head_bias=true"]
QUICK = ["model.vocab_size=4100", "model.hidden_size=48", "train.compile=false"]


def nearest(preset, overrides, seeds, chosen):
    job = check_tolerance.job_of(preset, overrides, DEVICE)
    by_seed = (check_tolerance.differences(job, DEVICE, seed, chosen) for seed in range(seeds))
    return worst(*(each for found in by_seed for differences in found.values() for each in differences))


def test_bf16_kernels_pass_with_room_to_spare():
    assert nearest("tiny", QUICK, 4, checks.KERNELS).ratio < 0.7


@pytest.mark.parametrize(
    "overrides",
    [
        [],
        GPT_J,
        ["lora.rank=4", "lora.targets=[v_proj,down_proj]"],
        ["model.qk_norm=true", "model.window=9", "train.recompute=cheap"],
    ],
    ids=str,
)
def test_bf16_steps_pass_with_room_to_spare(overrides):
    assert nearest("tiny", [*QUICK, *overrides], 3, [check_tolerance.WHOLE_STEP]).ratio < 0.7


def test_tensors_of_a_few_values_pass():
    tiny_norms = ["model.qk_norm=true", "model.head_size=4", "model.layers=1", "data.seq_len=2"]
    assert nearest("tiny", [*tiny_norms, "train.compile=false"], 8, [check_tolerance.WHOLE_STEP]).ratio < 1


@pytest.mark.parametrize("preset", check_tolerance.PRESETS[1:])
def test_every_presets_widths_pass(preset):
    names = "attention: whole rows", "norm"
    assert nearest(preset, ["data.seq_len=32"], 1, [BY_NAME[name] for name in names]).ratio < 0.7


SEVENTY_B = ["model.hidden_size=8192", "model.ffn_size=28672", "model.heads=64", "model.layers=80"]


PLAIN = ["parallel.pp=1", "train.recompute=none"]


def job_on(ranks, gib, *overrides):
    config = Composer(TrainConfig).load(
        ["model=llama-8b", "data.seq_len=4096", "train.micro_batch=2", *PLAIN, *overrides]
    )
    return Job.of(*describe(config), Hardware.described(ranks, gib))


@pytest.mark.parametrize(
    "job",
    [(1, 80), (8, 24, "parallel.tp=8"), (1, 24, "lora.rank=16"), (8, 80, "parallel.tp=8", *SEVENTY_B)],
    ids=str,
)
def test_a_job_that_fits_is_sampled_at_its_own_sizes(job):
    """The run can then reuse the compiled code."""
    job = job_on(*job)
    ours, sample = job.shape, job.sample.blueprint.architecture
    assert (sample.hidden_size, sample.ffn_size, sample.heads) == (
        ours.hidden_size,
        ours.ffn_size,
        ours.heads,
    )
    assert (job.sample.rows, job.sample.length) == (2, 4096)


def test_a_job_that_fits_only_by_recomputing_is_sampled_at_its_own_sizes():
    sample = job_on(1, 24, "lora.rank=8", "train.recompute=full", "train.micro_batch=4").sample
    assert (sample.blueprint.architecture.layers, sample.rows, sample.length) == (2, 4, 4096)


@pytest.mark.parametrize("gib", [8, 24, 80])
def test_the_sample_of_a_70b_model_fits_one_card(gib):
    job = job_on(1, gib, *SEVENTY_B, "data.seq_len=131072")
    shape, parameters = job.sample.blueprint.architecture, ModelFacts.of(job.sample.blueprint, 1).parameters
    assert (shape.hidden_size, shape.head_size) == (8192, 128)
    engine, references = 18, 2 + 4 + 4 + 4  # bytes for each parameter
    assert (engine + references) * parameters.trained < 0.7 * gib * GIB


def test_the_sample_has_the_jobs_kind_of_lora():
    job = check_tolerance.job_of("tiny", [*QUICK, "model.layers=4"], DEVICE)
    lora = Lora(4, 8.0, targets={"decoder.blocks.3.attention.qkv.2": (4, 8.0)}, tokens=(4000,))
    job = Job.of(job.config, replace(job.facts.blueprint, lora=lora), job.hardware)
    (found,) = check_tolerance.differences(job, DEVICE, 0, [check_tolerance.WHOLE_STEP]).values()
    compared = {each.what for each in found}
    assert {
        "gradient of decoder.blocks.0.attention.qkv.lora_a_2",
        "gradient of embedding.lora_rows",
    } <= compared
    assert worst(*found).ratio < 0.7
