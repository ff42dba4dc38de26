"""Runs checks in turn, and turns off what fails, so that one fault is blamed on one path."""

import secrets
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from stretto.checking.bench import Finding
from stretto.checking.checks import Check
from stretto.checking.isolation import Failed, Workers, name_ranks
from stretto.checking.job import Job
from stretto.checking.tolerance import Difference, worst
from stretto.checking.worker import Worker
from stretto.comm.mesh import gather

TIME_SHARE = 0.2  # of the timeout, after which a check has hung
START_UP = "start-up"  # the row for workers that do not start


@dataclass(frozen=True)
class Row:
    """How one check ended. It is the same on all ranks."""

    name: str
    result: str  # "ok", "FAILED", "off" or "skipped"
    detail: str = ""
    difference: Difference | None = None  # the one that comes nearest to its limit
    override: str = ""  # that turns a failed path off
    notes: tuple[str, ...] = ()

    @property
    def failed(self) -> bool:
        return self.result == "FAILED"


@dataclass
class Checker:
    """Every rank makes the same calls."""

    job: Job
    workers: Workers
    progress: bool = False
    rows: list[Row] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.seed = gather(secrets.randbits(31), self.workers.control)[0]

    def run(self, checks: Sequence[Check]) -> None:
        for check in checks:
            self.rows.append(self.attempt(check, self.remaining_job(check)))

    def climb(self, ladder: Sequence[Check], ingredients: Sequence[Check] = ()) -> None:
        """Run each check with the later ones' paths turned off.

        If the first fails, its `ingredients` become rungs too, so that the fault gets an override.
        """
        for index, check in enumerate(ladder):
            job = self.remaining_job()
            # Twice, because turning one path off can turn another on: DeepSpeed's engine rules out graphs.
            for later in [*reversed(ladder[index + 1 :])] * 2:
                job = job.having([later.override(job)])
            row = self.attempt(check, job)
            if index == 0 and row.failed and ingredients:
                self.trace(row, [check, *ingredients, *ladder[1:]])
                return
            self.rows.append(row)

    def trace(self, failure: Row, ladder: Sequence[Check], ingredients: Sequence[Check] = ()) -> None:
        """Find the path behind a failure of several together."""
        known = len(self.rows)
        self.climb(ladder, ingredients)
        # A fault that does not come again, such as a race, is a fault all the same.
        if not any(row.failed for row in self.rows[known:]):
            self.rows.append(failure)

    def remaining_job(self, check: Check | None = None) -> Job:
        """The job without the paths that have failed. A `check` keeps its own path on."""
        own = check.override(self.job) if check else None
        return self.job.having(override for override in overrides(self.rows) if override != own)

    def attempt(self, check: Check, job: Job) -> Row:
        if reason := check.switch(job.plan).off_because:
            return Row(check.name, "off", reason)
        if not self.workers.running and not self._failed(START_UP, *check.needs):
            try:
                self.workers.start()
            except Failed as failed:
                self.rows.append(Row(START_UP, "FAILED", str(failed)))
        if broken := self._failed(START_UP, *check.needs):
            return Row(check.name, "skipped", f"it needs {broken[0]}")
        if self.progress and self.workers.rank == 0:
            print(f"Checking {check.name}", file=sys.stderr, flush=True)
        order = partial(Worker.check, run=check.run, job=job, seed=self.seed)
        try:
            findings = self.workers.ask(order, check.patience * TIME_SHARE * self.workers.timeout)
        except Failed as failed:
            return Row(check.name, "FAILED", str(failed), override=self._override(check, job))
        return self._judge(check, job, findings)

    def _override(self, check: Check, job: Job) -> str:
        """It has to suit the user's whole job, where `job` may have later paths turned off."""
        return check.override(self.remaining_job()) or check.override(job)

    def _failed(self, *names: str) -> list[str]:
        return [row.name for row in self.rows if row.failed and row.name in names]

    def _judge(self, check: Check, job: Job, findings: list[list[Finding]]) -> Row:
        """`findings` are by rank."""
        notes = tuple(note for note in findings[0] if isinstance(note, str))
        by_rank = {
            rank: worst(*differences)
            for rank, found in enumerate(findings)
            if (differences := [each for each in found if isinstance(each, Difference)])
        }
        if not by_rank:
            return Row(check.name, "ok", notes=notes)
        difference = worst(*by_rank.values())
        if wrong := [rank for rank, each in by_rank.items() if each.ratio > 1]:
            detail = f"differs{name_ranks(wrong, len(findings))}: {difference.what}"
            return Row(check.name, "FAILED", detail, difference, self._override(check, job), notes)
        return Row(check.name, "ok", difference.what, difference, notes=notes)


def overrides(rows: Sequence[Row]) -> list[str]:
    """Those that turn off all that has failed, one for each key."""
    words = (word for row in rows for word in row.override.split())
    return list({word.partition("=")[0]: word for word in words}.values())
