"""`stretto.check` and the proof before step 1, as a user meets them."""

import getpass
import json
import re
from unittest import mock

import pytest
import torch

from benchmarks.runs import metrics
from stretto import check, train
from stretto.checking import machine, proof, survey
from stretto.checking.isolation import Failed, Failure, Workers
from stretto.cli.compose import Composer
from stretto.comm.mesh import Mesh
from stretto.config import TrainConfig
from stretto.errors import StrettoError
from stretto.overlap.gradients import WeightGradients
from stretto.planning.facts import ModelFacts
from tests.checking.tools import CPU, SMALL, InProcess, attention_gradient_off, job_of
from tests.ranks import WORLD


@pytest.fixture
def in_process():
    with mock.patch.object(proof, "Workers", InProcess), mock.patch.object(survey, "Workers", InProcess):
        yield


def test_the_report_names_a_fault_and_its_override(in_process, capsys, tmp_path):
    with attention_gradient_off(), pytest.raises(StrettoError, match="attention: whole rows"):
        check.command([*SMALL, f"run_dir={tmp_path / 'run'}", "data.train=/no/such/data"])
    report = capsys.readouterr().out
    assert re.search(
        r"attention: packed +FAILED +\S+ +\S+ +differs: gradient of k; off with train.fused", report
    )
    assert re.search(r"fused head +ok +\d.\de-\d\d +\d.\de-\d\d", report)
    assert re.search(r"CUDA graphs +off +no GPU", report)
    assert all(
        re.search(f"^{heading} ", report, re.M) for heading in ("versions", "driver", "compiler", "measured")
    )
    assert not re.search(rf"\s/\w|\b{getpass.getuser()}\b", report)
    assert not list(tmp_path.iterdir())
    with attention_gradient_off():
        check.command([*SMALL, *report.partition("add: ")[2].split()])
    assert "checks passed" in capsys.readouterr().out


def test_a_gpu_that_cannot_start_is_a_row(capsys):
    def refuse(workers):
        raise Failed(Failure("raised", "RuntimeError: the devices are busy or unavailable"), "")

    with mock.patch.object(Workers, "start", refuse), pytest.raises(StrettoError, match="start-up"):
        check.command(SMALL)
    assert re.search(r"^versions +torch.*start-up +FAILED.*exclusive-process", capsys.readouterr().out, re.S)


def test_a_pretrained_model_needs_only_its_config(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "vocab_size": 128256}
    llama = {"model_type": "llama", "num_hidden_layers": 32, "max_position_embeddings": 1000, **sizes}
    (tmp_path / "config.json").write_text(json.dumps(llama))
    config = Composer(TrainConfig).load([f"model.pretrained={tmp_path}", "lora.rank=8", "data.seq_len=null"])
    config, blueprint = survey.describe(config)
    facts = ModelFacts.of(blueprint, 1)
    assert (config.data.seq_len, facts.blueprint.architecture.ffn_size) == (1000, 14336)
    assert 0 < facts.parameters.trained < facts.parameters.frozen / 100


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Trains in a new folder, and returns what was printed."""
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "cache"))
    (tmp_path / "text.txt").write_text("The quick brown fox jumps over the lazy dog. " * 20)
    quiet = ["train.steps=2", "log.sample_tokens=0", "log.tensorboard=false", "train.prove=true"]

    def run(name, *overrides):
        paths = [f"data.train={tmp_path / 'text.txt'}", f"run_dir={tmp_path / name}"]
        train.command([*SMALL, *quiet, *paths, *overrides])
        return capsys.readouterr().out

    return run


def test_the_proof_changes_nothing_in_the_run_and_is_remembered(run, tmp_path):
    dropout = ["model.dropout=0.1", "model.attention_dropout=0.1"]
    assert "They agree" in run("proved", *dropout)
    assert "Comparing" not in run("again", *dropout, "train.steps=1", "train.seed=5", "optim.lr=0.1")
    assert "Comparing" not in run("plain", *dropout, "train.prove=null", "train.micro_batch=3")
    proved, plain = (
        [(x["loss"], x["grad_norm"]) for x in metrics(tmp_path / name)] for name in ("proved", "plain")
    )
    assert proved == plain


def queue_off():
    """A fault that only a whole step shows."""
    stand_in = WeightGradients.stand_in

    def too_large(queue, parts, *sizes):
        weight = stand_in(queue, parts, *sizes)
        weight.grad_slot.register_hook(lambda grad: grad * 1.05)
        return weight

    return mock.patch.object(WeightGradients, "stand_in", too_large)


def test_the_job_stops_and_its_advice_gets_past_the_proof(in_process, run, tmp_path):
    with attention_gradient_off(), queue_off():
        with pytest.raises(
            StrettoError, match=r"attention: packed(?s:.*)deferred weight gradients"
        ) as refusal:
            run("first")
        assert not list(tmp_path.glob("cache/proofs/*")) and not list(tmp_path.glob("first/checkpoints/*"))
        advice = re.search("add: (.*)", str(refusal.value))[1].split()
        assert advice == ["train.fused_attention=false", "train.defer_gradients=false"]
        assert "Saved step 2" in run("first", *advice)


def prove(*overrides, mesh=None):
    """Whether the proof ran."""
    job = job_of("train.prove=true", *overrides, ranks=mesh.world if mesh else 1)
    with mock.patch.object(proof, "_run", return_value=[]) as checks, mock.patch.object(proof, "Workers"):
        proof.prove(job.config, job.facts, job.plan, mesh or Mesh(1, CPU))
    return checks.called


def test_a_verdict_holds_for_one_shape_and_one_version(tmp_path, monkeypatch):
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path))
    assert prove() and not prove()
    for change in ("model.heads=3", "data.seq_len=48", "lora.rank=2", "train.precision=bf16"):
        assert prove(change)
    for owner, name, value in (
        (torch, "__version__", "9.9"),
        (proof, "_source_digest", lambda: "edited"),
        (machine, "devices", lambda device: {"device": "another"}),
    ):
        with mock.patch.object(owner, name, value):
            assert prove()


def test_a_cache_that_cannot_be_written_is_no_failure(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("STRETTO_CACHE", str(tmp_path / "file"))
    assert prove() and prove()


def prove_on_nodes(group, folder):
    """The last rank moves to a new node, whose cache is empty."""
    with Mesh(1, CPU) as mesh:
        nodes = ["old", "old", "new" if mesh.rank == mesh.world - 1 else "old"]
        return [prove(f"data.cache_dir={folder / node / str(mesh.rank)}", mesh=mesh) for node in nodes]


def test_all_ranks_prove_if_one_lacks_the_record(ranks, tmp_path):
    assert ranks.run(WORLD, prove_on_nodes, tmp_path) == [[True, False, True]] * WORLD


def test_a_users_class_is_proved_on_its_own_route(in_process, run):
    """It gets plain autograd, so a fault of the queue is none of its concern."""
    with queue_off():
        assert "They agree" in run("own", "model._target_=tests.commands.jobs.Bigram")
