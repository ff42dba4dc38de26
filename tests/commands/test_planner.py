"""Jobs without layout keys, on hardware whose rates the tests make up."""

import json
from dataclasses import replace
from unittest import mock

import pytest

from stretto.planning.measuring import measure_rates
from stretto.planning.rates import LinkSpeed, Rates
from stretto.training import trainer
from tests.commands.jobs import assert_same_curves, run

AUTO = ["parallel.tp=auto", "parallel.pp=auto", "parallel.slices=auto"]
# Only matmuls and messages take time.
FAST = replace(
    Rates.assumed("cpu", 1e-6), tokens=(1,), matmul=(1e6,), attention=1e15, host=0.0, stream=1e15, update=1e15
)
FAST = replace(FAST, bus=LinkSpeed(1e12, 0.0), network=LinkSpeed(1e12, 0.0))
SLOW = replace(FAST, bus=LinkSpeed(300.0, 0.0))


def train_at(group, rates, *overrides, **options):
    """Returns what was printed, this rank's layout, and whether it measured."""
    measure = mock.Mock(return_value=rates)
    with mock.patch.object(trainer, "_train", wraps=trainer._train) as train:
        output = run(group, "train", *overrides, measure=measure, **options)
    assert "Error: " not in output, output
    return output, train.call_args.args[0].plan.layout, measure.called


@pytest.fixture
def train(ranks, small, tmp_path):
    def train(rates, *overrides, world=4, **options):
        keys = [*small, *AUTO, *overrides, f"run_dir={tmp_path / 'run'}"]
        outputs, layouts, measured = zip(*ranks.run(world, train_at, rates, *keys, **options), strict=True)
        assert len(set(layouts)) == len(set(measured)) == 1
        return outputs[0], layouts[0], measured[0]

    return train


def test_a_job_measures_chooses_and_trains_what_one_process_does(job, finished, tmp_path):
    printed = job("run", *AUTO, world=4, measure=measure_rates)
    layout = json.loads((tmp_path / "run/plan.json").read_text())["layout"]
    assert f"parallel.pp={layout['pp']} parallel.tp={layout['tp']} " in printed and "\nothers " in printed
    assert_same_curves(job.metrics("run"), finished.metrics("run"))


def test_a_resume_keeps_its_plan_until_its_keys_or_its_hardware_change(train, job, finished):
    _, first, _ = train(SLOW, signal_at=(0, 2, "SIGTERM"))
    assert first.pp == 4
    output, kept, measured = train(FAST, "train.fused_norm=false", signal_at=(0, 4, "SIGTERM"))
    assert kept == first and not measured and "kept from the run so far" in output
    _, other, measured = train(FAST, "parallel.pp=1", signal_at=(0, 7, "SIGTERM"))
    assert other.pp == 1 and measured
    _, alone, measured = train(FAST, "parallel.pp=1", world=1)
    assert alone[:3] == (1, 1, 1) and measured
    assert_same_curves(job.metrics("run"), finished.metrics("run"))
