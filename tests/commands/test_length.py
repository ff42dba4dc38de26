"""How long a run is, which rows it sees and at what rates, also when it is resumed with other keys."""

import json
import re
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path
from unittest import mock

import pytest

from stretto.config import TrainConfig
from stretto.config.training import StepConfig
from stretto.data import Rows
from stretto.errors import StrettoError
from stretto.planning.length import Length, with_length
from stretto.planning.rates import Rates
from stretto.training import loop
from stretto.training.checkpoint import read_weights
from tests.commands.conftest import write_sums
from tests.commands.jobs import QUIET, assert_same_curves, run

DERIVED = ["train.steps=null", "optim.warmup=null", "data.valid=null"]
RELEASED = Path(__file__).parent / "released-run"


@pytest.fixture
def seen():
    """The rows that jobs in this process have put into batches, in order."""
    indices, batch = [], Rows.batch
    # The planner reads a sample of the rows too, but trains on none.
    with (
        mock.patch.object(Rates, "for_rows", lambda rates, rows: rates),
        mock.patch.object(Rows, "batch", lambda rows, i, n: indices.extend(map(int, i)) or batch(rows, i, n)),
    ):
        yield indices


def rows_in(output):
    return int(re.search(r"in (\d+) rows", output)[1])


def test_own_data_gets_one_epoch_and_a_warm_up_that_lets_it_learn(job, seen):
    output = job("run", *DERIVED, "train.global_batch=4")
    count, lines = rows_in(output), job.metrics("run")
    assert count % 4 and sorted(seen) == list(range(count))
    assert f"{len(lines)} of 4 x 31 tokens (1 epoch)" in output and len(lines) == count // 4 + 1
    assert lines[0]["lr"] == 3e-3 and lines[-1]["loss"] < lines[0]["loss"]


def test_epochs_are_exact_through_other_batch_sizes_and_an_extension(job, seen):
    count = rows_in(job("whole", *DERIVED, "train.epochs=2", "train.global_batch=100"))
    expected = seen.copy()
    assert Counter(expected) == dict.fromkeys(range(count), 2)
    seen.clear()
    job("parts", *DERIVED, "train.epochs=0.5", "train.global_batch=4")
    assert len(seen) == (count + 1) // 2
    job("parts", *DERIVED, "train.epochs=2", "train.global_batch=3", signal_at=(0, 5, "SIGTERM"))
    position = read_weights(job.folder / "parts").info["position"]
    assert seen[:position] == expected[:position]
    seen.clear()  # of the rows that were read ahead
    assert "(2 epochs)" in job("parts", *DERIVED, "train.global_batch=7")  # the run keeps its length
    assert seen == expected[position:]


def test_the_derived_numbers():
    def derived(rows, valid_rows=0, **keys):
        config = TrainConfig(train=StepConfig(**keys))
        config = with_length(config, Length.of(config, rows).steps, valid_rows)
        return config.train.steps, config.optim.warmup, config.train.validate_every

    assert derived(1000) == (150, 20, 15)  # the built-in text
    assert derived(100, epochs=0.07, global_batch=1) == (7, 1, 10)
    assert derived(100, steps=10**6) == (10**6, 20, 500)
    assert derived(100, valid_rows=800, steps=100) == (100, 20, 50)
    with pytest.raises(StrettoError, match=r"train.steps=3 and train.epochs=2"):
        StepConfig(steps=3, epochs=2.0)


@pytest.mark.parametrize(
    "override",
    [
        *(f"train.{key}=100000000000000000000" for key in ("steps", "global_batch", "validate_every")),
        *(f"optim.{key}=1e20" for key in ("lr", "eps", "weight_decay", "decay_fraction")),
        *(f"train.epochs={value}" for value in ("0", "-1", "nan", "inf", "1e20")),
        "optim.warmup=100000000000000000000",
        "checkpoint.resume_from=-1",
        "checkpoint.resume_from=first",
    ],
)
def test_an_absurd_value_is_refused_by_name(override):
    assert f"Error: {override.partition('=')[0]}=" in run(None, "train", "dry_run=true", override)


def test_a_longer_run_warms_up_again_in_the_same_way_across_resumes(job, tmp_path):
    keys = ["optim.warmup=null", "data.valid=null", "train.global_batch=1"]
    job("whole", *keys, "train.steps=4")
    shutil.copytree(tmp_path / "whole", tmp_path / "parts")
    assert "warms up again from 0.0003, over 5 steps" in job(
        "whole", *keys, "train.steps=30", signal_at=(0, 11, "SIGTERM")
    )
    for stop in (6, 11):
        job("parts", *keys, "train.steps=30", signal_at=(0, stop, "SIGTERM"))
    assert_same_curves(job.metrics("parts"), job.metrics("whole"), 1e-6)
    rates = [line["lr"] for line in job.metrics("whole")[3:]]
    assert all(0 < after - before < 3e-3 / 5 for before, after in pairwise(rates[:6]))
    assert rates[5] > 0.8 * 3e-3 and rates[5] > rates[6]


def test_a_dry_run_counts_steps_and_answers_without_the_data(small, tmp_path):
    def planned(*overrides):
        return run(None, "train", *small, *DERIVED, "dry_run=true", f"run_dir={tmp_path}/run", *overrides)

    output = planned("train.epochs=3", "train.global_batch=1")
    assert f"{3 * rows_in(output)} of 1 x 31 tokens (3 epochs)" in output
    output = planned(f"data.train={tmp_path}/elsewhere", "data.seq_len=null", "model.max_positions=512")
    assert "not read" in output and "assuming data.seq_len=512" in output and "fits       yes" in output
    assert not (tmp_path / "run").exists()


def test_a_dry_run_plans_the_resume_of_its_run_and_a_new_run_beside_another(small, finished):
    job = [*small, *DERIVED, "dry_run=true", f"run_dir={finished.folder}/run"]
    assert re.search(r"after step 10\n.*steps +10 of", run(None, "train", *job), re.DOTALL)
    assert re.search(r"plans a new one.*\(1 epoch\)", run(None, "train", *job, "model.layers=3"), re.DOTALL)


def test_a_chosen_row_length_stays_and_evaluation_scores_the_held_out_records(job, tmp_path):
    data = write_sums(tmp_path / "all.jsonl", 60, 3)
    keys = [f"data.train={data}", "data.valid=null", "data.valid_fraction=0.2", "train.steps=2"]
    job("run", *keys, "data.seq_len=40")
    assert "x 40 tokens" in job("run", *keys, "data.seq_len=null", "train.steps=3")
    loss = re.search(r"loss (\S+),", run(None, "evaluate", f"run_dir={tmp_path}/run"))[1]
    assert float(loss) == pytest.approx(job.metrics("run")[-1]["valid_loss"], 1e-5)
    write_sums(data, 60, 4)
    assert "no longer gives the records" in run(None, "evaluate", f"run_dir={tmp_path}/run")


def test_a_run_of_the_first_release_goes_on_with_the_defaults_it_began_with(tmp_path):
    """That release wrote the folder, and `later.jsonl` is how it went on. Never write them again."""
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    job = [
        *QUIET,
        *[
            "model.hidden_size=4",
            "model.heads=1",
            "model.layers=1",
            "model.ffn_size=4",
            "train.global_batch=3",
        ],
        f"data.train={folder}/sums.jsonl",
        f"data.valid={folder}/sums.jsonl",
        f"data.cache_dir={tmp_path}/cache",
        f"run_dir={folder}",
    ]
    assert read_weights(folder, "best").step == 2
    with mock.patch.object(loop, "mean_loss", return_value=9.0):
        output = run(None, "train", *job, signal_at=(0, 5, "SIGTERM"))
    assert "150 of 3 x 128 tokens" in output and "at step 20" in output
    ours, theirs = (
        map(json.loads, (folder / name).read_text().splitlines()) for name in ("metrics.jsonl", "later.jsonl")
    )
    assert_same_curves(list(ours), list(theirs))
    assert read_weights(folder, "best").step == 2  # its loss competes with the later ones
