"""What a user reads of the planner: the summary, a dry run for a described cluster, and the notice."""

import json
import re

import pytest

from benchmarks.planner import read_summary
from stretto.planning.formatting import duration
from stretto.training.forecast import Forecast
from tests.commands.jobs import run

LLAMA = "model=llama-8b model.layers=8 data.seq_len=4096 train.global_batch=16 train.steps=1000"
SHAPE = {
    "model_type": "llama",
    "vocab_size": 1000,
    "hidden_size": 512,
    "intermediate_size": 1024,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
}


@pytest.fixture
def dry(tmp_path):
    def summary(overrides):
        keys = f"device=auto train.precision=auto dry_run=true run_dir={tmp_path}/run {overrides}"
        printed = run(None, "train", *keys.split())
        assert not (tmp_path / "run").exists()
        return {"error": printed} if printed.startswith("Error") else read_summary(printed)

    return summary


def seconds(text):
    number, unit = re.search(r"([\d.]+) (ms|s|min|h|days)\b", text).groups()
    return float(number) * {"ms": 1e-3, "s": 1, "min": 60, "h": 3600, "days": 86400}[unit]


def gib(text):
    return float(re.search(r"([\d.]+) GiB", text)[1])


def test_the_links_decide_and_the_chosen_keys_repeat_the_choice_anywhere(dry):
    cluster = f"{LLAMA} cluster.ranks=4 cluster.gpu_gib=80"
    slow, fast = (dry(f"{cluster} cluster.bus_gbs={rate}") for rate in (1, 1000))
    assert "PP 4 x TP 1" in slow["layout"] and "PP" not in fast["layout"]
    assert seconds(slow["time"]) > seconds(fast["time"])
    pinned = dry(f"{cluster} cluster.bus_gbs=1000 {slow['chosen']}")
    assert all(pinned[key] == slow[key] for key in ("layout", "plan", "steps"))
    others = slow["others"].splitlines()
    assert len(others) == 3 and all(
        seconds(line.partition(": ")[2]) > seconds(slow["time"]) for line in others
    )


def test_the_run_takes_its_steps_and_a_faster_card_takes_less(dry):
    slow, fast = (dry(f"{LLAMA} cluster.gpu_gib=80 {key}") for key in ("", "cluster.tflops=300"))
    step, whole = slow["time"].splitlines()
    assert seconds(whole) == pytest.approx(1000 * seconds(step), rel=0.01)
    assert seconds(fast["time"]) == pytest.approx(seconds(step) / 2, rel=0.1)
    assert slow["assumed"] == "cluster.tflops=150" and "assumed" not in fast


def test_a_nodes_host_holds_its_share_of_a_checkpoint_and_of_offload(dry):
    job = f"{LLAMA} cluster.gpu_gib=80 cluster.ranks=4 parallel.tp=1 parallel.pp=1"
    one, two = dry(job), dry(f"{job} cluster.gpus_per_node=2 parallel.offload=true")
    count = int(re.search(r"([\d,]+) parameters", one["model"])[1].replace(",", "")) / 2**30
    assert "4 GPUs in 2 nodes" in two["hardware"] and "cluster.network_gbs=12.5" in two["assumed"]
    assert gib(one["host"]) == pytest.approx(12 * count + 4 * 4, abs=0.1)
    assert gib(two["host"]) == pytest.approx((12 + 16) * count / 2 + 2 * 4, abs=0.1)
    staged = dry(f"{LLAMA} cluster.gpu_gib=80 cluster.ranks=4 parallel.pp=4 cluster.gpus_per_node=2")
    assert 12 * count / 2 <= gib(staged["host"]) - 2 * 4 < 12 * count * 0.8


def test_every_piece_of_advice_makes_the_job_fit(dry):
    job = f"{LLAMA} cluster.ranks=2 cluster.gpu_gib=24 parallel.pp=1"
    verdict = dry(job)["fits"]
    advice = re.findall(r"with (.*)", verdict)
    assert verdict.startswith("no, but with ") and "cluster.ranks=" in verdict and len(advice) > 1
    assert [dry(f"{job} {overrides}")["fits"] for overrides in advice] == ["yes"] * len(advice)


def test_a_config_json_is_enough(dry, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE))
    (tmp_path / "text.txt").write_text("Some text.")
    job = f"model.pretrained={tmp_path} cluster.gpu_gib=80 cluster.ranks=2 data.seq_len=512"
    found = dry(f"{job} train.steps=7 lora.rank=2 lora.targets=[q_proj]")
    assert "8,192 trained, 4 layers of width 512" in found["model"] and found["fits"] == "yes"
    assert "for all steps" in found["time"] and "peak 0.0005" in found["rate"]
    unread = dry(f"{job} data.train={tmp_path}/text.txt")
    assert "there is no tokenizer" in unread["data"] and "for all steps" not in unread["time"]


@pytest.mark.parametrize(
    ("settings", "target", "count"),
    [
        (SHAPE | {"model_type": "phi3"}, "qkv_proj", "16,384"),  # a Llama has this shape too
        (
            {"model_type": "gemma3", "text_config": SHAPE | {"head_dim": 64}},
            "model.language_model.layers.0.mlp.up_proj",
            "3,072",
        ),
    ],
    ids=["phi3", "gemma3"],
)
def test_a_config_json_alone_keeps_its_familys_names_for_lora(dry, tmp_path, settings, target, count):
    (tmp_path / "config.json").write_text(json.dumps(settings))
    job = f"model.pretrained={tmp_path} cluster.gpu_gib=80 data.seq_len=64 lora.rank=2 lora.targets={target}"
    found = dry(job)
    assert f"{count} trained" in found.get("model", found)


@pytest.mark.parametrize(
    ("overrides", "words"),
    [("ranks=6", "6 GPUs: "), ("ranks=12", "in 2 nodes"), ("ranks=12 cluster.gpus_per_node=5", "in 3 nodes")],
)
def test_any_number_of_ranks_finds_nodes(dry, overrides, words):
    assert words in dry(f"cluster.gpu_gib=80 data.seq_len=64 cluster.{overrides}")["hardware"]


def test_this_machines_device_is_timed_and_its_links_are_described(dry):
    found = dry("device=cpu data.seq_len=32 cluster.ranks=2 cluster.bus_gbs=0.25")
    assert "2 CPU ranks" in found["hardware"] and "bus 0.25 GB/s" in found["hardware"]
    assert "host" not in found and "assumed" not in found


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("cluster.ranks=2 parallel.tp=3", "does not divide the world size, 2"),
        ("cluster.bus_gbs=0", "cluster.bus_gbs=0.0 is not valid"),
        ("cluster.tflops=nan", "cluster.tflops=nan is not valid"),
        ("cluster.gpus_per_node=0", "Set it to 1 or more"),
    ],
)
def test_a_cluster_that_cannot_be_is_refused(dry, overrides, message):
    assert message in dry(f"cluster.gpu_gib=80 {overrides}")["error"]


@pytest.mark.parametrize(
    ("steps", "told_at", "words"),
    [
        ([60, 9, 9, *[1.2] * 20], None, ""),  # compilation and warm-up
        ([1, 1, 1, *[5, 5, 5, 5, 1] * 4], None, ""),  # stalls
        ([60, *[2] * 20], 8, "takes 2 s, 2 times the predicted 1 s"),
        ([*[1] * 10, *[3] * 20], 15, "Something else may be using"),
        ([0.5] * 20, 8, "takes 500 ms, 0.5 times"),
    ],
)
def test_a_step_far_from_the_prediction_is_reported_once(steps, told_at, words):
    forecast = Forecast(1.0)
    notices = {number: notice for number, step in enumerate(steps, 1) if (notice := forecast.notice(step))}
    assert list(notices) == [told_at] * bool(told_at) and words in notices.get(told_at, "")


def test_a_run_prints_that_notice(job, monkeypatch):
    monkeypatch.setattr("stretto.training.loop.Forecast", lambda predicted: Forecast(1e-9))
    assert job("run").count("times the predicted") == 1


def test_durations():
    spans = (0.01234, 61, 600, 7200, 86400 * 1234)
    assert [*map(duration, spans)] == ["12.3 ms", "61 s", "10 min", "2 h", "1,230 days"]
