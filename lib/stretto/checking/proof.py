"""Before step 1: the checks of the paths that the job uses, unless they have passed here before."""

import contextlib
import hashlib
import os
import time
from dataclasses import replace
from pathlib import Path

import stretto
from stretto.checking import checks, machine
from stretto.checking.checker import Checker, Row
from stretto.checking.isolation import Workers
from stretto.checking.job import Job
from stretto.checking.report import table, verdict
from stretto.comm.mesh import Mesh, gather
from stretto.config import TrainConfig
from stretto.data.store import cache
from stretto.errors import StrettoError
from stretto.planning.facts import ModelFacts
from stretto.planning.overrides import as_typed
from stretto.planning.plan import Plan
from stretto.runtime.progress import announce


def prove(config: TrainConfig, facts: ModelFacts, plan: Plan, mesh: Mesh) -> None:
    """Every rank calls it, and all raise or none. All work is done in other processes."""
    if not (plan.hardware.device == "cuda" if config.train.prove is None else config.train.prove):
        return
    job = Job.of(config, facts.blueprint, plan.hardware, layout=plan.layout)
    record = cache.root(config.data) / "proofs" / _key(job, mesh)
    if all(gather(os.path.exists(record), mesh.control)):  # noqa: PTH110 (`Path.exists` may raise)
        return
    announce("Comparing the fast paths with their references, once for this machine and shape.")
    start = time.monotonic()
    with contextlib.closing(Workers(job.config, mesh.control)) as workers:
        rows = _run(job, workers)
    if failed := [row for row in rows if row.failed]:
        layout = " ".join(as_typed(plan.layout.overrides()))
        raise StrettoError(
            "A check of the fast paths fails on this machine, so the job stops before its first step.\n\n"
            f"{table(failed)}\n\n{verdict(rows, job)}\n"
            "For a bug report, run the same command with stretto.check in the place of stretto.train, "
            f"and with this run's layout: {layout}\n"
            "train.prove=false trains without this comparison."
        )
    announce(f"They agree ({time.monotonic() - start:.0f} s).")
    with contextlib.suppress(OSError):  # the next run then proves itself again
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()


def _run(job: Job, workers: Workers) -> list[Row]:
    """All paths of a step are tried at once. Only if that fails are they added one by one, to find which."""
    checker = Checker(job, workers)
    checker.run([check for check in (*checks.KERNELS, *checks.TRANSFERS) if check.used(job)])
    job = checker.remaining_job()
    top = [check for check in checks.LADDER if not check.switch(job.plan).off_because][-1]
    if (together := checker.attempt(top, job)).failed:
        checker.trace(together, checks.LADDER, checks.INGREDIENTS)
    return checker.rows


def _key(job: Job, mesh: Mesh) -> str:
    """All that a verdict depends on. The length of the run, its data and its weights are not among it."""
    machines = gather(
        cache.key(machine.software(), machine.devices(mesh.device), _source_digest()), mesh.control
    )
    plan = replace(job.plan, micro_batches=min(job.plan.micro_batches, 2))
    return cache.key(sorted(set(machines)), repr((plan, job.shape, job.sample, job.facts.builtin)))


def _source_digest() -> str:
    """Stretto's code changes more often than its version does."""
    files = sorted(Path(stretto.__file__).parent.rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
