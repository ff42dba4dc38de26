"""A sweep's jobs share a process, and leave nothing in it."""

import gc
import sys
import threading
from pathlib import Path
from unittest import mock

import pytest
import torch

from stretto.runtime.launch import in_turn
from stretto.training import trainer
from stretto.training.checkpoint.snapshot import Snapshot
from stretto.training.engines import Engine
from tests.commands.jobs import run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="counts in /proc")


def resources():
    # The exchange's pool serves the whole process. It grows on demand, up to a fixed size.
    pooled = sum(thread.name.startswith("stretto-exchange") for thread in threading.enumerate())
    kinds = [type(each) for each in gc.get_objects()]
    return {
        "descriptors": len(list(Path("/proc/self/fd").iterdir())),
        "threads": len(list(Path("/proc/self/task").iterdir())) - pooled,
        "engines": sum(Engine in kind.__mro__ for kind in kinds),
        "snapshots": kinds.count(Snapshot),
    }


def before_each_job(group, *overrides):
    counts, train = [], trainer.train

    def count_and_train(*arguments):
        counts.append(resources())
        return train(*arguments)

    gc.collect()
    with mock.patch.object(trainer, "train", count_and_train):
        printed = run(group, "train", "--multirun", "train.seed=0,1,2,3", *overrides)
    assert printed.count("Saved step 2") == (4 if group is None or group.rank() == 0 else 0), printed
    return counts


@pytest.mark.parametrize(
    ("world", "overrides"),
    [
        (1, "log.tensorboard=true log.sample_tokens=2"),
        (4, "parallel.tp=2 parallel.slices=auto"),
        (4, "parallel.zero=2"),
        (4, "parallel.tp=2 parallel.zero=0 model._target_=tests.commands.jobs.Bigram"),
    ],
)
def test_a_sweep_does_not_grow(ranks, small, tmp_path, world, overrides):
    arguments = [*small, "train.steps=2", f"run_dir={tmp_path}", *overrides.split()]
    for first, second, *later in ranks.run(world, before_each_job, *arguments):
        assert second["engines"] <= first["engines"] and second["snapshots"] <= first["snapshots"]
        # The first job starts what a process starts only once.
        assert len(later) == 2
        assert all(counts[name] <= second[name] for counts in later for name in second), (second, later)


def test_a_signal_stops_a_sweep_and_the_same_command_resumes_it(small, tmp_path):
    sweep = ["--multirun", *small, "train.steps=4", "train.seed=0,1", f"run_dir={tmp_path}"]
    assert "Stopped on request" in run(None, "train", *sweep, signal_at=(0, 1, "SIGTERM"))
    assert not (tmp_path / "train.seed=1").exists()
    printed = run(None, "train", *sweep)
    assert "Resuming after" in printed and printed.count("Saved step 4") == 2


def test_each_job_starts_without_compiled_code():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    double = torch.compile(lambda x: 2 * x, backend=backend)
    for _ in in_turn(range(3)):
        double(torch.ones(2))
        double(torch.ones(2))
    assert len(graphs) == 3
