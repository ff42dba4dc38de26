import json
import math
import re
import sys
from unittest import mock

import pytest
import torch

from stretto import train
from stretto.cli.compose import Composer
from stretto.config import TrainConfig
from stretto.data import Loader, load_tokenizer, prepare
from stretto.nn import initializer, materialize
from stretto.planning.blueprint import Blueprint
from stretto.training.optim import learning_rate
from tests.commands.jobs import assert_same_curves, run
from tests.ranks import DEVICE, assert_near

OWN = "model._target_=tests.commands.jobs."


def test_the_loop_matches_a_textbook_one(finished, small):
    config, tokenizer = Composer(TrainConfig).load(small), load_tokenizer(None)
    model = Blueprint.of(config, tokenizer).build(None)
    materialize(model, initializer(model, config.train.seed), DEVICE)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim > 1)} for p in model.parameters()]
    optimizer, expected = torch.optim.AdamW(groups, betas=(0.9, 0.95)), []
    steps = Loader(prepare(config.data, tokenizer), 5, 5, config.train.seed).steps()
    for number, step in zip(range(1, 11), steps, strict=False):
        (batch,), lr = step.batches, learning_rate(config.optim, number, 10)
        logits = model(batch.ids, offsets=batch.offsets)
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].mT, batch.labels[:, 1:].to(DEVICE))
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for group in optimizer.param_groups:
            group["lr"] = lr
        optimizer.step()
        optimizer.zero_grad()
        expected.append({"step": number, "loss": loss.item(), "grad_norm": norm.item(), "lr": lr})
    assert min(line["grad_norm"] for line in expected) > 0.5
    assert_same_curves(finished.metrics("run"), expected)


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "parallel.slices=2 train.micro_batch=1"),
        (1, "parallel.slices=3 train.micro_batch=2 train.recompute=cheap"),
        (4, "parallel.tp=2 parallel.zero=0 parallel.slices=1 train.micro_batch=2"),
        (4, "parallel.tp=2 parallel.zero=0 parallel.slices=3 train.recompute=full"),
        (4, "parallel.tp=2 train.micro_batch=1"),
        (4, "parallel.tp=4"),
    ],
)
def test_the_layout_does_not_change_the_result(job, finished, world, overrides):
    job("run", *overrides.split(), world=world)
    assert_same_curves(job.metrics("run"), finished.metrics("run"))
    assert_near(job.metrics("run")[-1]["valid_loss"], finished.metrics("run")[-1]["valid_loss"], 1e-4)


def test_sparse_embedding_gradients_change_nothing(job):
    job("dense", "model.tied=false", "train.steps=3")
    output = job("sparse", "model.tied=false", "train.steps=3", "train.sparse_embedding=true", world=4)
    assert "ZeRO-0" in output
    assert_same_curves(job.metrics("sparse"), job.metrics("dense"))


@pytest.mark.parametrize(("world", "override"), [(1, "train.precision=bf16"), (4, "parallel.wire=int8")])
def test_narrower_numbers_stay_close(job, finished, world, override):
    job("run", override, f"parallel.tp={world}", "train.steps=2", world=world)
    losses = [[line["loss"] for line in each.metrics("run")[:2]] for each in (job, finished)]
    assert losses[0] != pytest.approx(losses[1], 1e-6) and losses[0] == pytest.approx(losses[1], 2e-2)


@pytest.mark.parametrize("rows", [5, 1])
def test_uneven_validation_counts_each_row_once(job, tmp_path, rows):
    texts = [{"prompt": "?" * (29 - i), "completion": "abcde"[: i + 1]} for i in range(rows)]
    (tmp_path / "valid.jsonl").write_text("\n".join(map(json.dumps, texts)))
    common = [f"data.valid={tmp_path}/valid.jsonl", "train.steps=2", "train.validate_every=1"]
    assert f"records in {rows} rows" in job("one", *common)
    job("two", *common, "parallel.tp=2", "parallel.zero=0", "train.micro_batch=2", world=4)
    assert_near(*([line["valid_loss"] for line in job.metrics(name)] for name in ("two", "one")), 1e-5)


def test_data_without_targets_is_refused_on_every_rank(job, tmp_path):
    (tmp_path / "blank.jsonl").write_text('{"text": ""}\n' * 3)
    (tmp_path / "empty.txt").write_text("")
    for name, cause in {
        "blank.jsonl": "nothing to learn",
        "empty.txt": "empty.txt",
        "no.txt": "no.txt",
    }.items():
        assert cause in job("run", f"data.train={tmp_path / name}", world=4, refused=True)
    assert {path.name for path in (tmp_path / "run").iterdir()} == {".hydra", "train.log"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("parallel.tp=3", "does not divide the world size"),
        ("model.vocab_size=100", "257 tokens and the model only 100"),
        ("model.positions=learned model.max_positions=16", "Set data.seq_len=16 or less"),
        ("model.layers=null", "model.layers is not set"),
        ("model.rope_scaling={factor:2}", "needs exactly these keys"),
        ("train.precision=fp8 device=cpu", "fp8 needs"),
        ("train.sparse_embedding=true parallel.zero=1", "needs parallel.zero=0"),
        ("+model.args.scale=2", "Name it with model._target_"),
        ("model._target_=nowhere.Model", "cannot be imported"),
        ("model._target_=math.sqrt", "not a subclass of torch.nn.Module"),
        (f"{OWN}Bigram parallel.slices=auto train.recompute=full", "unexpected keyword argument 'recompute'"),
    ],
)
def test_impossible_jobs_are_refused(job, overrides, message):
    assert message in job("run", *overrides.split(), refused=True)


def test_a_users_class_trains_resumes_and_evaluates(job, tmp_path):
    own = [f"{OWN}Bigram", "+model.args.scale=3.0", "optim.schedule=constant", "log.sample_tokens=5"]
    own.append("parallel.slices=auto")  # the class takes no such argument
    job("one", *own, "train.steps=4")
    assert job.metrics("one")[0]["loss"] == pytest.approx(math.log(257))  # its head starts at zero
    job("four", *own, "train.steps=2", "parallel.tp=2", "parallel.zero=0", world=4)
    job("four", *own, "train.steps=4", "parallel.tp=4", world=4)
    assert_same_curves(job.metrics("four"), job.metrics("one"))
    loss = re.search(r"loss (\S+),", run(None, "evaluate", f"run_dir={tmp_path}/four"))[1]
    assert float(loss) == pytest.approx(job.metrics("one")[-1]["valid_loss"], 1e-4)
    assert "no generate method" in run(None, "generate", f"run_dir={tmp_path}/one", "prompt=a")


def test_a_profile_names_the_parts_of_three_steps(job, tmp_path):
    job("run", "profile=true", "train.steps=7", "parallel.tp=4", world=4)
    events = json.loads((tmp_path / "run/profile/rank3.json").read_text())["traceEvents"]
    updates = [event for event in events if event["name"] == "update" and event["cat"] == "user_annotation"]
    assert len(updates) == 3
    assert len({event["tid"] for event in events if event.get("cat") == "cpu_op"}) > 1
    assert "has reached step 7" in job("run", "train.steps=7")  # the traces are known as the run's own


def test_a_missing_wandb_is_named(job):
    with mock.patch.dict(sys.modules, wandb=None):
        assert "pip install wandb" in job("run", "log.wandb=project", refused=True)


@pytest.mark.parametrize(
    ("preset", "parameters"),
    [
        ("gpt2-124m", 124_439_808),
        ("gptj-6b", 6_050_882_784),
        ("llama-1b", 1_235_814_400),
        ("llama-8b", 8_030_261_248),
        ("llama-70b", 70_553_706_496),
    ],
)
def test_presets_have_the_published_sizes(preset, parameters, capsys):
    train.command(
        [
            f"model={preset}",
            "dry_run=true",
            "cluster.ranks=1024",
            "cluster.gpu_gib=141",
            "parallel.tp=8",
            "parallel.pp=1",
            "parallel.zero=1",
        ]
    )
    output = capsys.readouterr().out
    assert f"{parameters:,} parameters" in output
    assert "TP 8 x DP 128, ZeRO-1 on Stretto's engine" in output
    assert "bf16" in output and "\non         compilation, " in output
