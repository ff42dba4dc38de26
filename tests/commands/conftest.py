import json
import random

import pytest

from tests.commands.jobs import QUIET, SMALL, Job


def write_sums(path, count, seed):
    """Prompts and completions of many lengths, so that rows differ in their documents and targets."""
    chance = random.Random(seed)
    terms = [[chance.randint(0, 99) for _ in range(chance.randint(1, 6))] for _ in range(count)]
    records = [{"prompt": "+".join(map(str, each)) + "=", "completion": str(sum(each))} for each in terms]
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The overrides of a job whose epoch is three to four steps long."""
    folder = tmp_path_factory.mktemp("sums")
    files = {
        "train": write_sums(folder / "train.jsonl", 36, 0),
        "valid": write_sums(folder / "v.jsonl", 9, 1),
    }
    data = [f"data.{key}={value}" for key, value in {**files, "cache_dir": folder / "cache"}.items()]
    return [*QUIET, *SMALL, *data]


@pytest.fixture
def job(ranks, tmp_path, small):
    return Job(ranks, tmp_path, small)


@pytest.fixture(scope="session")
def finished(ranks, tmp_path_factory, small):
    """The small job, done by one process in the folder "run". Tests only read it."""
    job = Job(ranks, tmp_path_factory.mktemp("finished"), small)
    job("run")
    return job
