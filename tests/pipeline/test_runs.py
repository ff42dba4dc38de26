"""Whole runs of `stretto.train` in a pipeline, against one process: training, checkpoints and faults."""

import json
import shutil
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file

from benchmarks.runs import metrics, same_result, wait_until
from stretto import export
from stretto.hf import Pretrained
from stretto.nn import Shard
from stretto.planning import plan
from stretto.planning.blueprint import Blueprint
from stretto.training import loop
from stretto.training.checkpoint import read_weights
from stretto.training.engines import FlatEngine
from tests.commands import jobs
from tests.commands.jobs import QUIET, Job, assert_same_curves
from tests.commands.test_fine_tuning import make_base
from tests.commands.test_length import RELEASED
from tests.commands.test_resume import DROPOUT
from tests.pipeline.own_classes import own
from tests.ranks import assert_near

# The data is packed and its prompts are masked. The last step has fewer rows.
SHORT = ["train.steps=null", "train.epochs=1", "data.valid=null"]
UNTIED = "model.tied=false"
NO_FAST_PATHS = (
    "parallel.overlap_reduction=false parallel.overlap_gather=false train.defer_gradients=false "
    "train.fused_attention=false train.fused_norm=false train.fused_head=false"
)


def tensors(run_dir, kind="weights"):
    saved = read_weights(run_dir)
    names = [key.removeprefix(f"{kind}/") for key in saved.index if key.startswith(f"{kind}/")]
    return {name: saved.read(name).double() for name in names}


def assert_same_run(actual, expected, tolerance=1e-4):
    assert_same_curves(metrics(actual), metrics(expected), tolerance)
    ours, theirs = tensors(actual), tensors(expected)
    assert ours.keys() == theirs.keys()
    for name in theirs:
        assert_near(ours[name], theirs[name], 10 * tolerance, name)
    layouts = (
        {key: (entry["shape"], entry["dtype"]) for key, entry in read_weights(run).index.items()}
        for run in (actual, expected)
    )
    assert next(layouts) == next(layouts)


@pytest.fixture(scope="module")
def alone(ranks, tmp_path_factory, small):
    """`alone(*overrides)` is the folder of that job, done by one process without a pipeline."""
    job, folders = Job(ranks, tmp_path_factory.mktemp("alone"), small), {}

    def alone(*overrides):
        if overrides not in folders:
            folders[overrides] = str(len(folders))
            job(folders[overrides], *overrides, "parallel.slices=1")
        return job.folder / folders[overrides]

    return alone


@pytest.mark.parametrize(
    ("world", "model", "layout"),
    [
        (4, "", "parallel.pp=2 parallel.tp=2 parallel.slices=3 train.micro_batch=2 train.recompute=cheap"),
        (4, "", "parallel.pp=2 parallel.zero=1 train.micro_batch=1 train.recompute=slice"),
        (1, "", "train.recompute=slice train.micro_batch=1 parallel.slices=3"),
        (4, UNTIED, f"parallel.pp=2 parallel.stages=3 {NO_FAST_PATHS}"),
        (4, UNTIED, "parallel.pp=2 parallel.stages=1 train.sparse_embedding=true train.recompute=full"),
    ],
)  # fmt: skip
def test_training_is_that_of_one_process(job, alone, tmp_path, world, model, layout):
    expected = alone(*SHORT, *model.split())
    assert min(line["grad_norm"] for line in metrics(expected)) > 0.5, "nothing is clipped"
    assert read_weights(expected).info["position"] % 5, "the last step is not short"
    job("run", *SHORT, *model.split(), *layout.split(), world=world)
    assert_same_run(tmp_path / "run", expected)


def in_rounds(group, *overrides):
    with mock.patch("stretto.planning.pipeline.LONGEST", 16):
        return jobs.run(group, "train", *overrides)


def test_a_very_long_step_repeats_a_shorter_schedule(ranks, small, alone, tmp_path):
    layout = "parallel.pp=2 parallel.stages=2 parallel.slices=2 train.micro_batch=1 profile=true"
    outputs = ranks.run(4, in_rounds, *small, *SHORT, *layout.split(), f"run_dir={tmp_path}")
    assert "3 micro-batches of 1 row" in outputs[0]
    assert "2 micro-batches as planned" in (tmp_path / "profile/schedule.svg").read_text()
    assert_same_run(tmp_path, alone(*SHORT))


def test_resumes_are_exact_to_the_bit_with_dropout(job, tmp_path):
    """Any rank's SIGTERM saves. The slices are chosen by measured rates, which a resume must keep."""
    common = [*DROPOUT, "parallel.pp=2", "parallel.slices=auto", "train.steps=4", "data.valid=null"]
    assert "resumes after step 3" in job("parts", *common, world=4, signal_at=(3, 3, "SIGTERM"))
    assert "Resuming after step 3" in job("parts", *common, world=4)
    shutil.copytree(tmp_path / "parts", tmp_path / "whole")
    job("whole", *common, "checkpoint.resume_from=0", world=4)
    assert same_result(tmp_path / "parts", tmp_path / "whole")


def test_a_run_moves_between_layouts_and_goes_back_to_its_best_step(job, alone, tmp_path):
    (tmp_path / "words.txt").write_text("xyzzy" * 5)  # the more it learns of sums, the worse
    common = [
        f"data.valid={tmp_path}/words.txt",
        "train.validate_every=2",
        "checkpoint.keep=1",
        "train.steps=7",
        "optim.lr=0.02",
    ]
    expected = alone(*common)
    for step, layout in [
        (2, "parallel.pp=4"),
        (3, "parallel.zero=3"),
        (4, "parallel.pp=2 parallel.tp=2 parallel.stages=4"),
        (5, "parallel.pp=2 parallel.zero=1"),
        (6, "parallel.tp=2 parallel.zero=2"),
        (None, "parallel.pp=2 parallel.zero=0 parallel.slices=auto"),
    ]:
        job("run", *common, *layout.split(), world=4, signal_at=(0, step, "SIGTERM"))
    assert_same_run(tmp_path / "run", expected)
    kept = [sorted(path.name for path in run.glob("checkpoints/*")) for run in (tmp_path / "run", expected)]
    best = read_weights(expected, "best").step
    assert kept[0] == kept[1] and best < 7
    output = job("run", *common, "parallel.pp=4", "checkpoint.resume_from=best", world=4)
    assert f"Resuming after step {best}" in output
    assert_same_run(tmp_path / "run", expected)


def test_a_run_of_the_first_release_goes_on_in_a_pipeline(ranks, tmp_path):
    folder = shutil.copytree(RELEASED, tmp_path / "run")
    model = ["model.hidden_size=4", "model.heads=1", "model.layers=1", "model.ffn_size=4"]
    data = [f"data.{key}={folder}/sums.jsonl" for key in ("train", "valid")]
    keys = [*QUIET, *model, *data, "train.global_batch=3", "parallel.pp=2", "parallel.slices=2"]
    Job(ranks, tmp_path, keys)("run", world=4, signal_at=(0, 5, "SIGTERM"))
    later = [json.loads(line) for line in (folder / "later.jsonl").read_text().splitlines()]
    assert_same_curves(metrics(folder), later)


def noting_reads(group, *overrides):
    """The pretrained weights that this rank loads."""
    with mock.patch.object(Pretrained, "fill", autospec=True, side_effect=Pretrained.fill) as fill:
        assert "Error" not in jobs.run(group, "train", *overrides, signal_at=(0, 2, "SIGTERM"))
    return {call.args[1].name for call in fill.call_args_list if isinstance(call.args[1], Shard)}


@pytest.mark.parametrize(
    ("tied", "keys", "layouts"),
    [
        (True, "lora.targets=q_proj data.new_tokens=zork", ["pp=2 tp=2", "pp=2"]),
        (False, "lora.targets=down_proj lora.also_train=lm_head", ["pp=4", "pp=2 zero=0"]),
    ],
)  # fmt: skip
def test_lora_on_a_pretrained_model_trains_saves_and_exports(ranks, small, tmp_path, tied, keys, layouts):
    """In the second case the embedding's rank has nothing to train."""
    base = make_base(tmp_path / "base", tied=tied)
    (tmp_path / "text.txt").write_text("A zork is a zork, of course. " * 20)
    common = [key for key in small if not key.startswith(("model.", "data.train", "data.valid"))]
    common += [f"model.pretrained={base}", f"data.train={tmp_path}/text.txt", "lora.rank=2", *keys.split()]
    common += ["train.steps=4", "checkpoint.every=1", "optim.lr=0.01"]
    job, run = Job(ranks, tmp_path, common), tmp_path / "run"
    first, second = ([f"parallel.{key}" for key in layout.split()] for layout in layouts)
    job("alone")
    reads = ranks.run(4, noting_reads, *common, *first, f"run_dir={run}")
    assert reads[0] and reads[-1] and not reads[0] & reads[-1]
    job("run", *second, world=4)
    assert_same_run(run, tmp_path / "alone")
    assert [path.name for path in run.glob("checkpoints/frozen-*")] == ["frozen-00000001"]
    for adapter, file in ((False, "model.safetensors"), (True, "adapter_model.safetensors")):
        for name in ("run", "alone"):
            export.command(
                [f"run_dir={tmp_path / name}", f"out={tmp_path}/{name}-{adapter}", f"adapter={adapter}"]
            )
        exports = (load_file(tmp_path / f"{name}-{adapter}" / file) for name in ("run", "alone"))
        torch.testing.assert_close(*exports, rtol=1e-3, atol=1e-4)


def as_if_fp8(group, *overrides):
    """A CPU can multiply in fp8, though too slowly for a user to be given it."""
    with mock.patch.object(plan, "precision_on", return_value="fp8"):
        return jobs.run(group, "train", *overrides)


@pytest.mark.parametrize("narrow", ["train.precision=bf16", "parallel.wire=int8", "fp8"])
def test_narrower_numbers_stay_close(ranks, small, alone, tmp_path, narrow):
    sizes = ["model.hidden_size=32", "model.heads=2", "model.ffn_size=32", "train.steps=3", "data.valid=null"]
    keys = [*small, *sizes, "parallel.pp=2", "parallel.tp=2", f"run_dir={tmp_path}"]
    outputs = (
        ranks.run(4, as_if_fp8, *keys) if narrow == "fp8" else ranks.run(4, jobs.run, "train", *keys, narrow)
    )
    assert narrow.rpartition("=")[2] in outputs[0]
    ours, exact = metrics(tmp_path), metrics(alone(*sizes))
    assert_same_curves(ours, exact, 0.1 if narrow == "fp8" else 0.02)
    assert ours[0]["grad_norm"] != pytest.approx(exact[0]["grad_norm"], 1e-5)


def test_buffers_and_frozen_weights_come_from_the_rank_that_changes_them(job, alone, tmp_path):
    """The class is on the meta device, so each rank also draws its own starting weights."""
    keys = [*own("Changed", "keeping_state"), "+model.args.device=meta", "checkpoint.every=1"]
    keys += ["train.steps=3", "data.valid=null"]
    job("run", *keys, "parallel.pp=4", world=4, signal_at=(0, 2, "SIGTERM"))
    job("run", *keys, "parallel.pp=2", "parallel.tp=2", world=4)
    assert_same_run(tmp_path / "run", alone(*keys))
    for run in (tmp_path / "run", alone(*keys)):
        model = Blueprint.from_json((saved := read_weights(run)).info["blueprint"]).build(None)
        saved.load_buffers(model)
        tokens = saved.step * 5 * 31
        assert [int(block.feed_forward.tokens) for block in model.decoder.blocks] == [tokens] * 2
        assert saved.read("decoder.blocks.1.feed_forward.seen") == tokens


def with_known_memory(group, *overrides):
    with mock.patch.object(loop, "peak_memory", return_value=[1, 2, 5, 3][group.rank()] * 2**30):
        jobs.run(group, "train", *overrides)


def test_the_metrics_cover_all_stages(ranks, small, alone, tmp_path):
    ranks.run(4, with_known_memory, *small, *SHORT, "parallel.pp=4", f"run_dir={tmp_path}")
    assert_same_run(tmp_path, alone(*SHORT))
    for ours, theirs in zip(metrics(tmp_path), metrics(alone(*SHORT)), strict=True):
        assert ours["memory_gib"] == 5
        flops = [line["tflops_per_rank"] / line["tokens_per_s"] for line in (ours, theirs)]
        assert 4 * flops[0] == pytest.approx(flops[1])


def poisoned(group, *overrides):
    """Whether the update of a step with a bad gradient left this rank's state as it was."""
    step, unchanged = FlatEngine.step, []

    def watched(engine, lr):
        before = [view.values.clone() for view in engine.views()]
        norm = step(engine, lr)
        unchanged.append(all(map(torch.equal, before, (view.values for view in engine.views()))))
        return norm

    with mock.patch.object(FlatEngine, "step", watched):
        return jobs.run(group, "train", *overrides), unchanged


def test_a_gradient_that_is_not_finite_on_one_stage_stops_every_update(ranks, small, tmp_path):
    keys = [*small, *own("Changed", "bad_gradient"), "parallel.pp=4", "checkpoint.every=1", "data.valid=null"]
    for output, unchanged in ranks.run(4, poisoned, *keys, "parallel.slices=1", f"run_dir={tmp_path}"):
        assert "At step 2, grad_norm is not finite" in output and unchanged == [False, True]
    assert read_weights(tmp_path).step == 1


def test_a_rank_that_raises_in_mid_schedule_ends_the_job(start, small, tmp_path):
    keys = [
        *small,
        *own("Changed", "raising"),
        UNTIED,
        "parallel.pp=2",
        "parallel.stages=1",
        "parallel.slices=5",
    ]
    job = start("launch/single_node.sh", *keys, f"run_dir={tmp_path}", RANKS="2")
    wait_until(lambda: metrics(tmp_path), job)
    output = job.communicate(timeout=30)[0]
    assert job.returncode and output.partition("Error on rank ")[2].startswith("1:\nTraceback")
    assert "ZeroDivisionError: the original error" in output.partition("Root Cause")[2]
