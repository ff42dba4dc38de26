import json
import shutil
import sys
from unittest import mock

import pytest
from filelock import FileLock
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from benchmarks.runs import same_result
from stretto.training.checkpoint import read_weights
from tests.commands.conftest import write_sums
from tests.commands.jobs import assert_same_curves

DROPOUT = ["model.dropout=0.2", "model.attention_dropout=0.2", "model.embedding_dropout=0.2"]


@pytest.mark.parametrize(("world", "layout"), [(1, "parallel.slices=2"), (4, "parallel.tp=2")])
def test_three_times_three_steps_are_nine_to_the_bit(job, tmp_path, world, layout):
    common = [*DROPOUT, layout, "train.steps=9", "train.micro_batch=2"]
    job("whole", *common, world=world)
    assert "resumes after step 3" in job("parts", *common, world=world, signal_at=(world - 1, 3, "SIGTERM"))
    assert "resumes after step 6" in job("parts", *common, world=world, signal_at=(0, 6, "SIGUSR1"))
    assert "Resuming after step 6" in job("parts", *common, world=world)
    assert same_result(tmp_path / "parts", tmp_path / "whole")


def test_a_run_resumes_at_other_layouts_and_stages(job, finished):
    job("run", "parallel.tp=4", world=4, signal_at=(0, 3, "SIGINT"))
    job("run", "parallel.slices=3", "train.micro_batch=2", signal_at=(0, 5, "SIGTERM"))
    job("run", "parallel.zero=3", world=4, signal_at=(2, 8, "SIGTERM"))
    assert "Sample:\nThe " in job("run", "parallel.tp=2", "parallel.zero=3", "log.sample_tokens=5", world=4)
    assert_same_curves(job.metrics("run"), finished.metrics("run"))


def test_dropout_differs_between_replicas_micro_batches_and_steps(job, tmp_path):
    """On one row at rate 0 the loss depends on the masks alone, so more masks give another mean."""
    (tmp_path / "one.txt").write_text("One row, every time")
    common = [
        *DROPOUT,
        f"data.train={tmp_path}/one.txt",
        "optim.lr=0",
        "train.steps=2",
        "train.micro_batch=1",
    ]
    job("single", *common, "train.global_batch=1")
    job("passes", *common, "train.global_batch=4")
    job("replicas", *common, "train.global_batch=4", "parallel.zero=0", world=4)
    losses = [line["loss"] for name in ("single", "passes", "replicas") for line in job.metrics(name)]
    assert len({round(loss, 4) for loss in losses}) == 6


def test_a_finished_run_is_left_alone_until_it_gets_more_steps(job, finished, tmp_path):
    shutil.copytree(finished.folder / "run", tmp_path / "run")
    for steps in (10, 4):
        output = job("run", f"train.steps={steps}", "log.sample_tokens=5")
        assert "has reached step 10. Raise train.steps" in output and "Sample:\nThe " in output
        assert job.metrics("run") == finished.metrics("run")
    job("run", "train.steps=12")
    assert [line["step"] for line in job.metrics("run")] == list(range(1, 13))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("model.layers=3", "model.layers was 2 and is now 3"),
        ("model.rope_base=500", "model.rope_base was 10000.0 and is now 500.0"),
        ("lora.rank=2", "lora.rank was 0 and is now 2"),
        ("train.seed=1", "train.seed was 0"),
        ("data.seq_len=16", "data.seq_len was 31"),
        ("data.train={folder}/other.jsonl", "data.train has other contents"),
    ],
)
def test_another_run_is_refused_and_nothing_is_touched(job, finished, tmp_path, override, message):
    def contents():
        files = (path for path in folder.rglob("*.*") if path.is_file() and ".hydra" not in path.parts)
        return {path: path.read_bytes() for path in files}

    folder = shutil.copytree(finished.folder / "run", tmp_path / "run")
    write_sums(tmp_path / "other.jsonl", 36, 5)
    before = contents()
    assert message in job("run", override.format(folder=tmp_path), "train.steps=20", refused=True)
    assert contents() == before


def test_a_second_live_job_is_refused_on_every_rank(job, tmp_path):
    with FileLock(tmp_path / "run/lock"):
        assert "Another job is training" in job("run", world=4, refused=True)
    (tmp_path / "file").touch()
    assert "cannot be written" in job("file", refused=True)


@pytest.mark.parametrize(
    "name", ["metrics.jsonl", "run.json", "tokenizer/tokenizer.json", "base/config.json"]
)
def test_a_users_files_are_never_written_over(job, tmp_path, name):
    path = tmp_path / "run" / name
    path.parent.mkdir(parents=True)
    path.write_text('{"step": 5}\n')
    assert "A run would write over" in job("run", refused=True)
    files = {file for file in tmp_path.glob("run/**/*") if file.is_file() and ".hydra" not in file.parts}
    assert files == {path, tmp_path / "run/train.log"}
    path.rename(tmp_path / "run/mine.json")
    job("run", "train.steps=1")
    assert (tmp_path / "run/mine.json").read_text() == '{"step": 5}\n'


def test_a_fresh_start_keeps_nothing_of_a_job_that_never_saved(job, finished, tmp_path):
    folder = shutil.copytree(finished.folder / "run", tmp_path / "run")
    shutil.rmtree(folder / "checkpoints")
    (folder / "tokenizer/chat_template.jinja").write_text("another model's")
    job("run", "train.steps=1")
    assert len(job.metrics("run")) == 1 and not (folder / "tokenizer/chat_template.jinja").exists()


def test_a_scrap_among_the_metrics_costs_no_other_line(job, finished, tmp_path):
    path = shutil.copytree(finished.folder / "run", tmp_path / "run") / "metrics.jsonl"
    before = path.read_bytes().replace(b'{"step": 3', b"\0" * 10)
    path.write_bytes(before)
    job("run", "train.steps=11")
    assert json.loads(path.read_bytes().removeprefix(before))["step"] == 11


def test_validation_data_that_is_also_trained_on_is_pointed_out(job, tmp_path):
    (tmp_path / "all").mkdir()
    files = [write_sums(tmp_path / f"all/{seed}.jsonl", 9, seed) for seed in (0, 1)]
    common = ["train.steps=1", f"data.valid={files[1]}"]
    assert "not held out" in job("both", *common, f"data.train={tmp_path}/all")
    assert "not held out" not in job("apart", *common, f"data.train={files[0]}")


@pytest.mark.parametrize(("every", "saved"), [(1, 3), (2, 2), (3, 3)])
def test_a_loss_that_is_not_finite_reaches_no_checkpoint(job, tmp_path, every, saved):
    troubled = [
        "model._target_=tests.commands.jobs.Troubled",
        "+model.args.trouble=poison",
        "parallel.zero=0",
    ]
    output = job("run", *troubled, "parallel.tp=2", f"checkpoint.every={every}", world=4, refused=True)
    assert "At step 4, loss is not finite" in output and "optim.lr" in output
    assert read_weights(tmp_path / "run").step == saved
    assert [line["step"] for line in job.metrics("run")] == [1, 2, 3]


def test_after_a_crash_every_curve_has_each_step_once(job, finished, tmp_path):
    wandb = mock.MagicMock()
    wandb.init.return_value.step = 0
    options = ["checkpoint.every=6", "log.tensorboard=true", "log.wandb=project"]
    with mock.patch.dict(sys.modules, wandb=wandb):
        job("run", *options, signal_at=(0, 8, "SIGTERM"))
        # The newest checkpoint is damaged, and the last line was cut short.
        next(tmp_path.glob("run/checkpoints/step-*8/*.distcp")).write_bytes(b"damaged")
        with (tmp_path / "run/metrics.jsonl").open("a") as file:
            file.write('{"step": 9, "lo')
        wandb.init.return_value.step = 9
        assert "Resuming after step 6" in job("run", *options)
    assert_same_curves(job.metrics("run"), finished.metrics("run"), 1e-6)
    board = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    for name in ("loss", "grad_norm", "tokens_per_s", "utilisation", "memory_gib"):
        assert [point.step for point in board.Scalars(name)] == list(range(1, 11))
    assert [call.kwargs["step"] for call in wandb.init.return_value.log.call_args_list] == list(range(1, 11))
    assert len({call.kwargs["id"] for call in wandb.init.call_args_list}) == 1
