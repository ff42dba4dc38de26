"""Kill a random rank at random moments. The run must resume each time, and end as if nothing had happened."""

import argparse
import collections
import itertools
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.runs import ENVIRONMENT, JOB, LAUNCH, metrics, same_result, wait_until
from benchmarks.tables import table

STEPS_PER_KILL = 12  # well above what an attempt gets through


def start(run_dir, ranks, restarts, overrides):
    environment = os.environ | ENVIRONMENT | {"RANKS": str(ranks), "RESTARTS": str(restarts)}
    with run_dir.with_suffix(".log").open("w") as log:
        command = [LAUNCH / "single_node.sh", *JOB, *overrides, f"run_dir={run_dir}"]
        return subprocess.Popen(command, env=environment, stdout=log, stderr=log)


def changed_since(paths, moment):
    try:
        return any(path.stat().st_mtime > moment for path in paths)
    except FileNotFoundError:  # a draft was published just now
        return False


def await_moment(kind, job, run_dir, chance):
    began = time.time()
    if kind == "start-up":
        end = began + chance.uniform(0, 4)
        wait_until(lambda: time.time() > end or changed_since(run_dir.glob("metrics.jsonl"), began), job)
        return
    wait_until(lambda: changed_since(run_dir.glob("metrics.jsonl"), began), job)
    step = len(metrics(run_dir)) + chance.randint(1, 4)
    wait_until(lambda: len(metrics(run_dir)) >= step, job)
    if kind == "save":
        began = time.time()
        wait_until(lambda: changed_since(run_dir.glob("checkpoints/*.partial"), began), job)
    time.sleep(chance.uniform(0, 0.01 if kind == "save" else 0.05))


def torment(job, run_dir, ranks, kills, chance):
    """Kill one rank of each attempt. Returns how many kills fell on each kind of moment."""
    seen, tally = set(), collections.Counter()

    def next_attempt():
        fresh = [child for child in psutil.Process(job.pid).children() if child not in seen]
        return len(fresh) == ranks and fresh

    for kind in itertools.islice(itertools.cycle(["save", "step", "start-up"]), kills):
        workers = wait_until(next_attempt, job)
        seen.update(workers)
        await_moment(kind, job, run_dir, chance)
        chance.choice(workers).kill()
        tally[kind] += 1
    return tally


def soak(folder, kills, ranks=2, pp=1, seed=0, overrides=()):
    """Returns the tally of kills, and whether the result is that of an undisturbed run."""
    layout = [f"parallel.pp={pp}", f"parallel.tp={min(ranks // pp, 2)}"]
    if pp > 1:  # four rows in two slices each, so that a kill finds transfers under way
        layout.append("train.micro_batch=1")
    overrides = [f"train.steps={STEPS_PER_KILL * (kills + 1)}", *layout, *overrides]
    for name, count in (("calm", 0), ("killed", kills)):
        job = start(folder / name, ranks, count, overrides)  # exactly one restart for each kill
        try:
            tally = torment(job, folder / name, ranks, count, random.Random(seed))
            job.wait(600)
        finally:
            job.terminate()
            if job.wait():
                sys.exit(f"The {name} run failed:\n{(folder / f'{name}.log').read_text()}")
    return tally, same_result(folder / "killed", folder / "calm")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=30)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--pp", type=int, default=1, help="pipeline ranks; the others form TP groups of two")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("overrides", nargs="*", help="for stretto.train, such as parallel.zero=3")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        tally, same = soak(Path(folder), **vars(options))
    header = ["kills", *(f"during {kind}" for kind in tally), "same losses and weights"]
    print(table(header, [[tally.total(), *tally.values(), same]]))
    sys.exit(not same)


if __name__ == "__main__":
    main()
