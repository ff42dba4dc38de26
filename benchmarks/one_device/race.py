"""Contenders in turns on one case."""

import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median

from benchmarks.one_device.cases import Case
from benchmarks.one_device.clock import Result
from benchmarks.one_device.contenders import Contender, measure


@dataclass
class Record:
    """A contender's rounds. The first starts with no compiled kernels, and the others find its."""

    contender: Contender
    results: list[Result] = field(default_factory=list)
    first_steps: list[float] = field(default_factory=list)
    absence: str | None = None

    @property
    def rate(self) -> float:
        return median(result.tokens_per_s for result in self.results)

    @property
    def memory_gib(self) -> float:
        return max(result.memory_gib for result in self.results)


def race(
    case: Case,
    contenders: Sequence[Contender],
    rounds: int,
    log: Path,
    preloaded: bool = False,
    warm_start: bool = False,
) -> Iterator[Record]:
    """The contenders take turns, so that a machine's drift touches all alike. Each is yielded as it ends.

    With `warm_start`, Stretto starts again after a single round, to time its first step with cached kernels.
    """
    records = [Record(contender) for contender in contenders]
    with tempfile.TemporaryDirectory() as caches:

        def run(i: int, case: Case) -> Result | None:
            outcome = measure(records[i].contender, case, Path(caches, str(i)), log, preloaded)
            if isinstance(outcome, str):
                records[i].absence = outcome
                return None
            records[i].first_steps.append(outcome[1])
            return outcome[0]

        for rounds_left in reversed(range(rounds)):
            for i, record in enumerate(records):
                if not record.absence and (result := run(i, case)):
                    record.results.append(result)
                if rounds == 1 and warm_start and record.contender.ours and record.results:
                    run(i, replace(case, warmup=1, steps=1))
                if not rounds_left:
                    yield record
