"""Real processes, started as users start them."""

import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from torch.distributed.launcher import LaunchConfig

from benchmarks.runs import ENVIRONMENT, metrics, wait_until
from benchmarks.soak import soak
from stretto.training.checkpoint import read_weights
from tests.commands.jobs import assert_same_curves

TROUBLED = ["model._target_=tests.commands.jobs.Troubled", "parallel.tp=2", "parallel.slices=2"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@pytest.fixture
def start(tmp_path):
    """Starts a launcher, and leaves none running."""
    started = []

    def start(*command, **environment):
        environment = os.environ | ENVIRONMENT | {"CUDA_VISIBLE_DEVICES": ""} | environment
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
        started.append(subprocess.Popen([*map(str, command)], env=environment, **pipes))
        return started[-1]

    yield start
    for process in started:
        process.terminate()
        process.communicate(timeout=60)


def end_of(process, succeeds=True):
    output = process.communicate(timeout=240)[0]
    assert (process.returncode == 0) == succeeds, output
    return output


def test_the_default_job_learns_without_the_heavy_libraries(start, tmp_path):
    places = [f"run_dir={tmp_path}/run", f"data.cache_dir={tmp_path}/cache"]
    shorter = ["train.steps=10", "train.global_batch=2", "log.sample_tokens=10"]
    output = end_of(start("launch/default.sh", *places, *shorter, PYTHONPROFILEIMPORTTIME="1"))
    imported = {line.split()[-1] for line in output.splitlines() if line.startswith("import time:")}
    assert "hydra" in imported and not imported & {"deepspeed", "transformers", "datasets"}
    assert output.count("TP 2 x DP 1") == output.count("Sample:\nThe ") == 1
    assert "slices 2," in output and re.search(r"^on +.*overlapped exchanges", output, re.MULTILINE)
    assert metrics(tmp_path / "run")[-1]["valid_loss"] < 4.5


def test_a_sweep_on_three_ranks_matches_one_process(start, small, finished, tmp_path):
    sweep = ["--multirun", "parallel.tp=3", "parallel.slices=1,2,3", f"run_dir={tmp_path}"]
    end_of(start("launch/single_node.sh", *small, *sweep, RANKS="3"))
    for slices in (1, 2, 3):
        assert_same_curves(metrics(tmp_path / f"parallel.slices={slices}"), finished.metrics("run"))


def test_bad_input_is_reported_once(start):
    output = end_of(start("launch/single_node.sh", "train.step=1", RANKS="2"), succeeds=False)
    ours, _, torchruns = output.partition("Traceback")
    assert ours.count("Error: There is no key train.step. Did you mean train.steps?") == 1
    assert "no key train.step" in torchruns.partition("Root Cause")[2]


def test_one_rank_raising_ends_the_job_with_its_error_on_top(start, small, tmp_path):
    job = start(
        "launch/single_node.sh",
        *small,
        *TROUBLED,
        "+model.args.trouble=raise",
        f"run_dir={tmp_path}",
        RANKS="2",
    )
    wait_until(lambda: len(metrics(tmp_path)) == 2, job)
    output = job.communicate(timeout=30)[0]
    assert job.returncode
    assert output.partition("Error on rank ")[2].startswith("1:\nTraceback")
    assert "ZeroDivisionError: the original error" in output.partition("Root Cause")[2]


def test_a_stuck_rank_ends_the_job_without_a_launchers_help(start, small, tmp_path):
    arguments = [*small, *TROUBLED, "+model.args.trouble=hang", "parallel.timeout=8", f"run_dir={tmp_path}"]
    world = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    ranks = [start(sys.executable, "-m", "stretto.train", *arguments, RANK=rank, **world) for rank in "01"]
    for rank in ranks:
        assert "Lost contact with another rank" in end_of(rank, succeeds=False)
    assert len(metrics(tmp_path)) == 2


def test_the_deepspeed_launcher_with_a_late_rank_makes_one_folder(start, small, finished, tmp_path):
    launcher = [sys.executable, "-m", "deepspeed.launcher.runner", "--hostfile", tmp_path / "none"]
    launcher += ["--num_accelerators", 2, "--master_addr", "127.0.0.1", "--master_port", free_port()]
    run_dir = f"run_dir={tmp_path}/${{now:%H-%M-%S}}"
    end_of(start(*launcher, "--module", "tests.commands.late", *small, run_dir, "parallel.tp=2"))
    (folder,) = tmp_path.iterdir()
    assert_same_curves(metrics(folder), finished.metrics("run"))


FINALISING = """
import atexit, os
from stretto.train import command

class Worker:  # stands for a Gloo thread that drops its tensor late
    def __del__(self, abort=os.abort):
        abort()

worker = Worker()
atexit.register(print, "tidied up")
command.main()
"""


def test_a_rank_that_succeeded_cannot_abort_on_its_way_out(start):
    rank = start(sys.executable, "-c", FINALISING, "--cfg", "job", WORLD_SIZE="2", PYTHONUNBUFFERED="")
    assert end_of(rank).endswith("tidied up\n")


@pytest.mark.parametrize("script", ["single_node.sh", "multi_node.sh"])
def test_torchrun_leaves_ten_minutes_to_save_after_a_signal(start, tmp_path, monkeypatch, script):
    if not hasattr(LaunchConfig, "shutdown_timeout"):
        pytest.skip("this torchrun has no setting for it")
    python = tmp_path / "python"
    python.write_text("#!/bin/sh\nenv\n")
    python.chmod(0o755)
    printed = end_of(start(f"launch/{script}", PYTHON=str(python), RANKS="1", NODES="1", NODE="0", HEAD="x"))
    for key, value in re.findall(r"^(TORCH_ELASTIC\w+)=(.*)", printed, re.MULTILINE):
        monkeypatch.setenv(key, value)
    assert LaunchConfig(1, 1, 1).shutdown_timeout == 600


SRUN = """#!/usr/bin/env bash
[ "$2" = --cpus-per-task=6 ] || exit 9
shift 2
for task in 0 1; do SLURM_PROCID=$task SLURM_LOCALID=$task "$@" & tasks+=($!); done
trap 'kill -USR1 "${tasks[@]}"' USR1
wait
for task in "${tasks[@]}"; do wait "$task" || exit; done
"""
SCONTROL = """#!/usr/bin/env bash
if [ "$1" = show ]; then echo 127.0.0.1; else echo "scontrol $*"; fi
"""


def test_under_a_mock_slurm_the_warning_saves_and_requeues(start, small, tmp_path):
    for name, text in {"srun": SRUN, "scontrol": SCONTROL}.items():
        Path(tmp_path, name).write_text(text)
        Path(tmp_path, name).chmod(0o755)
    slurm = {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "2", "SLURM_JOB_NODELIST": "here", "PORT": free_port()}
    slurm["SLURM_CPUS_PER_TASK"] = "6"
    arguments = [*small, "parallel.tp=2", "train.steps=2000", f"run_dir={tmp_path}/run"]
    job = start("launch/slurm.sh", *arguments, PATH=f"{tmp_path}:{os.environ['PATH']}", **slurm)
    wait_until(lambda: metrics(tmp_path / "run"), job)
    job.send_signal(signal.SIGUSR1)
    output = end_of(job)
    assert output.endswith("scontrol requeue 7\n") and "Stopped on request" in output
    assert read_weights(tmp_path / "run").step == len(metrics(tmp_path / "run")) < 2000


def test_a_short_soak(tmp_path):
    tally, same = soak(
        tmp_path, kills=2, overrides=[f"data.cache_dir={tmp_path}/cache", "model.hidden_size=24"]
    )
    assert same and tally == {"save": 1, "step": 1}
