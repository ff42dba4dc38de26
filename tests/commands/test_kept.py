"""The checkpoints that a run keeps, and what a user can do with them."""

import json
import os
import re
import shutil
import signal
from pathlib import Path
from unittest import mock

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.runs import same_result
from stretto.errors import StrettoError
from stretto.training import loop, validation
from stretto.training.checkpoint import folders, read_weights
from stretto.training.health import Health
from tests.commands.conftest import write_sums
from tests.commands.jobs import assert_same_curves, run

EACH_STEP = ["train.validate_every=1", "checkpoint.keep=1"]


def kept(run_dir):
    return sorted(map(folders.step_of, folders.listed(run_dir / "checkpoints")))


def scores(*losses):
    return mock.patch.object(loop, "mean_loss", side_effect=losses)


def test_the_best_is_kept_across_resumes_and_for_each_validation_set(job, tmp_path):
    folder = tmp_path / "run"
    with scores(3.0, 1.0, 2.0, 2.5):
        assert "lowest at step 2 (1.0000)" in job("run", *EACH_STEP, "train.steps=4")
    assert kept(folder) == [2, 4]
    with scores(1.5, 1.0):
        job("run", *EACH_STEP, "train.steps=6")
    assert kept(folder) == [2, 6] and read_weights(folder, "best").step == 2
    with scores(5.0, 4.0, 4.5):
        job("run", *EACH_STEP, "train.steps=9", f"data.valid={write_sums(tmp_path / 'v.jsonl', 4, 7)}")
    assert kept(folder) == [2, 8, 9] and read_weights(folder, "best").step == 8


def test_any_kept_step_is_evaluated_and_a_missing_one_lists_them(job, tmp_path):
    job("run", "train.steps=3", "train.validate_every=1", "checkpoint.every=1")
    losses = [line["valid_loss"] for line in job.metrics("run")]
    for step, expected in (("2", losses[1]), ("latest", losses[2]), ("best", min(losses))):
        output = run(None, "evaluate", f"run_dir={tmp_path}/run", f"step={step}")
        assert float(re.search(r"loss (\S+),", output)[1]) == pytest.approx(expected, 1e-5)
    assert "keeps steps 2, 3 (best)" in run(None, "generate", f"run_dir={tmp_path}/run", "step=1", "prompt=a")
    job("bare", "train.steps=1", "data.valid=null")
    assert "none of them was validated" in run(
        None, "generate", f"run_dir={tmp_path}/bare", "step=best", "prompt=a"
    )


def test_going_back_loses_nothing_and_happens_once(job, tmp_path):
    folder, keys = (
        tmp_path / "run",
        ["checkpoint.every=2", "log.tensorboard=true", "train.steps=6", "lora.rank=2"],
    )
    job("run", *keys, "checkpoint.keep=3", "train.validate_every=0")
    first = shutil.copytree(folder, tmp_path / "first")
    assert "keeps steps 2, 4, 6" in job("run", *keys, "checkpoint.resume_from=3", refused=True)
    back = [*keys, "checkpoint.resume_from=2", "optim.lr=1e-3", "checkpoint.keep=1"]
    assert "Going back to step 2" in job("run", *back, signal_at=(0, 4, "SIGTERM"))
    assert "Resuming after step 4" in job("run", *back)  # as a scheduler restarts it
    assert "has reached step 6" in job("run", *back)
    assert kept(folder) == [2, 6] and kept(folder / "abandoned/1") == [4, 6]
    assert same_result(folder / "abandoned/1", first)
    assert "perplexity" in run(None, "evaluate", f"run_dir={folder}/abandoned/1", "step=4")
    lines = job.metrics("run")
    assert lines[:2] == job.metrics("first")[:2] and lines[2]["lr"] < 1e-3
    points = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("loss")
    assert [point.value for point in points] == pytest.approx([line["loss"] for line in lines])
    assert "Going back to step 2" in job("run", *back, "optim.lr=1e-4", "train.steps=2")  # another experiment
    assert len(job.metrics("run")) == 2 and len(list(folder.glob("checkpoints/frozen-*"))) == 1


def test_a_job_that_is_killed_while_it_goes_back_loses_nothing(job, tmp_path):
    keys = ["checkpoint.every=1", "checkpoint.keep=3", "train.steps=3", "data.valid=null"]
    job("run", *keys)
    rename = Path.rename

    def rename_and_die(path, target):
        rename(path, target)
        raise StrettoError("killed")

    with mock.patch.object(Path, "rename", rename_and_die):
        job("run", *keys, "checkpoint.resume_from=1", refused=True)
    assert "Resuming after step 1" in job("run", *keys, "checkpoint.resume_from=1")
    assert sorted(map(kept, tmp_path.glob("run/abandoned/*"))) == [[2], [3]]
    assert same_result(tmp_path / "run", tmp_path / "run/abandoned/1")


def test_a_wsd_run_is_extended_from_before_its_decay(job, tmp_path):
    keys = ["optim.schedule=wsd", "optim.decay_fraction=0.4", "checkpoint.keep=1", "data.valid=null"]
    job("long", *keys, "train.steps=8")
    job("run", *keys, "train.steps=5")
    assert kept(tmp_path / "run") == [3, 5]
    job("run", *keys, "train.steps=8", "checkpoint.resume_from=3")
    assert same_result(tmp_path / "run", tmp_path / "long")


def interrupted_validation(group, *overrides):
    """Trains with a signal to the last rank in the first validated micro-batch, and counts those."""
    batches, count = validation.validation_batches, []

    def signalling(*arguments):
        for batch in batches(*arguments):
            yield batch
            count.append(batch)
            if group.rank() == group.size() - 1:
                os.kill(os.getpid(), signal.SIGTERM)

    with mock.patch.object(validation, "validation_batches", signalling):
        return run(group, "train", *overrides), len(count)


def test_a_signal_cuts_a_validation_short_and_the_resume_makes_up_for_it(job, ranks, small, tmp_path):
    keys = ["train.steps=1", "train.micro_batch=1", f"data.valid={write_sums(tmp_path / 'v.jsonl', 40, 7)}"]
    results = ranks.run(4, interrupted_validation, *small, *keys, f"run_dir={tmp_path}/run")
    assert "resumes after step 1" in results[0][0] and [count for _, count in results] == [1] * 4
    assert "valid_loss" not in job.metrics("run")[0]
    job("run", *keys)
    job("whole", *keys)
    (ours,), (theirs,) = job.metrics("run"), job.metrics("whole")
    assert ours["valid_loss"] == pytest.approx(theirs["valid_loss"], 1e-4)
    assert read_weights(tmp_path / "run", "best").step == 1
    assert "has reached step 1" in job("run", *keys)


@pytest.mark.parametrize(
    ("rate", "steps", "cause"), [(3, 30, "has diverged"), (3, 6, "has diverged"), (1e14, 30, "")]
)
def test_the_advice_after_a_divergence_works(job, tmp_path, rate, steps, cause):
    keys = [
        "optim.schedule=constant",
        "optim.warmup=0",
        "checkpoint.every=1",
        "checkpoint.keep=1",
        "data.valid=null",
    ]
    job("run", *keys, "train.steps=3")
    output = job("run", *keys, f"train.steps={steps}", f"optim.lr={rate}", refused=True)
    assert cause in output and "last healthy checkpoint is step 3" in output and "Lower optim.lr" in output
    assert "Resuming after step 3" in job("run", *keys, "train.steps=5")
    job("calm", *keys, "train.steps=5")
    assert same_result(tmp_path / "run", tmp_path / "calm")


def test_a_run_that_diverges_at_once_starts_again(job, finished):
    assert "No checkpoint is known to be healthy" in job(
        "run", "optim.lr=10", "checkpoint.every=1", refused=True
    )
    assert "Starting a new run" in job("run")
    assert_same_curves(job.metrics("run"), finished.metrics("run"), 1e-6)


def test_a_loss_that_stays_high_is_pointed_out_and_its_advice_works(job, tmp_path):
    losses, observe = [1.0] * 3 + [4.0] * 4, Health.observe
    keys = ["train.steps=7", "checkpoint.every=1", "checkpoint.keep=1", "data.valid=null"]
    with mock.patch.object(Health, "observe", lambda self, n, _, size: observe(self, n, losses[n - 1], size)):
        output = job("run", *keys)
    assert "Since step 4 the loss" in output and kept(tmp_path / "run") == [2, 7]
    advice = re.search(r"checkpoint.resume_from=\d+", output)[0]
    assert "Resuming after step 2" in job("run", *keys, "train.steps=3", advice)


def ruinous_rate_at(step):
    rate = loop.learning_rate
    return mock.patch.object(loop, "learning_rate", lambda *at: 1e14 if at[1] == step else rate(*at))


def test_restarts_of_a_diverging_job_do_not_fill_the_disk(job, tmp_path):
    folder, keys = tmp_path / "run", ["checkpoint.every=1", "data.valid=null", "train.steps=4"]
    with ruinous_rate_at(2):
        for _ in range(3):
            assert "last healthy checkpoint is step 1" in job("run", *keys, refused=True)
    assert "after step 1" in job("run", *keys, "dry_run=true")
    assert "Resuming after step 1" in job("run", *keys, "optim.lr=1e-4")
    assert [kept(attempt) for attempt in folder.glob("abandoned/*")] == [[2]]


def test_the_advice_after_a_divergence_allows_for_an_earlier_request(job):
    with ruinous_rate_at(2):
        output = job("run", "checkpoint.every=1", "checkpoint.resume_from=0", refused=True)
    assert "run again without checkpoint.resume_from: the run goes on from there" in output


def test_a_run_that_starts_again_keeps_one_copy_of_its_base(job, tmp_path):
    folder, keys = tmp_path / "run", ["lora.rank=2", "data.valid=null", "checkpoint.resume_from=0"]
    job("run", *keys, "train.steps=1")
    assert "from the beginning" in job("run", *keys, "train.steps=2", "dry_run=true")
    job("run", *keys, "train.steps=2")
    (frozen,) = folder.glob("checkpoints/frozen-*")
    assert read_weights(folder).step == 2 and read_weights(folder / "abandoned/1").step == 1
    (frozen / "__0_0.distcp").write_text("damaged")
    job("run", *keys, "train.steps=3")
    assert read_weights(folder).step == 3


def test_a_checkpoints_own_folder_leads_to_its_run(finished):
    output = run(None, "evaluate", f"run_dir={finished.folder}/run/checkpoints/step-00000010")
    assert "run at step 10" in run(None, "evaluate", *re.search(r"Set (\S+) (step=\d+)", output).groups())


def test_one_bad_batch_at_the_end_is_no_divergence(job, tmp_path):
    losses, observe = [3.0, 3.0, 30.0], Health.observe
    with mock.patch.object(Health, "observe", lambda self, n, _, size: observe(self, n, losses[n - 1], size)):
        assert "Warning: Since step 3" in job("run", "train.steps=3", "data.valid=null")
    assert "Resuming after step 3" in job("run", "train.steps=4", "data.valid=null")


@pytest.mark.parametrize(
    ("first", "later", "high", "ruined"),
    [(0.3, 2.0, False, False), (42, 30, False, False), (1, 8, True, False), (11, 18, True, True)],
)
def test_a_first_loss_that_is_low_by_chance_is_told_from_a_bad_first_step(first, later, high, ruined):
    health = Health()
    for step, loss in enumerate([first] + [later] * 20, 1):
        health.observe(step, loss, 50_000)
    assert (health.healthy, health.ruined) == (0 if high else 20, 20 * ruined)


def test_a_spike_that_passes_is_no_divergence():
    health = Health()
    for step, loss in enumerate([5.0, 3.0, 2.0, 30.0, 12.0, 4.0, 2.0], 1):
        health.observe(step, loss, 257)
    assert (health.healthy, health.high, health.ruined) == (6, 0, 0)


@pytest.mark.parametrize(
    "name",
    ["checkpoints/step-7.partial/a.txt", "checkpoints/step-00000011.partial/a.txt", "profile/rank0.json"],
)
@pytest.mark.parametrize("resumed", [False, True])
def test_a_strangers_files_are_refused(job, finished, tmp_path, name, resumed):
    if resumed:
        shutil.copytree(finished.folder / "run", tmp_path / "run")
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text("mine")
    assert "A run would write over" in job("run", "train.steps=11", "profile=true", refused=True)
    assert path.read_text() == "mine"


def test_pruning_leaves_what_a_user_put_among_the_checkpoints(job, finished, tmp_path):
    root = shutil.copytree(finished.folder / "run", tmp_path / "run") / "checkpoints"
    (root / "step-7").mkdir()
    mine = [root / "step-7/a.json", root / "step-00000010/a.json"]
    for path in mine:
        path.write_text("1")
    job("run", "train.steps=12", "checkpoint.keep=1", "checkpoint.every=1")
    assert [json.loads(path.read_text()) for path in mine] == [1, 1]
