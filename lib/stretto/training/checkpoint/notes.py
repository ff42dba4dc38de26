"""What a run knows about each checkpoint, which can grow after the checkpoint is written."""

import json
import re
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from stretto.runtime.files import write_text
from stretto.training.checkpoint.folders import NOTES, step_of

METRICS = "metrics.jsonl"  # in the run's folder


@dataclass
class Notes:
    valid_loss: float | None = None
    valid_data: str | None = None  # the fingerprint of the rows that gave that loss
    unvalidated: dict[str, float] | None = None  # the step's metrics, if a signal cut its validation short
    before_decay: bool = False  # the last step of a wsd schedule's plateau
    diverged: bool = False  # a resume passes it over

    @classmethod
    def of(cls, folder: Path) -> "Notes":
        try:
            return cls(**json.loads((folder / NOTES).read_bytes()))
        except (OSError, ValueError, TypeError):  # format 1 has no notes
            return cls(_logged_loss(folder))

    def write(self, folder: Path) -> None:
        write_text(folder / NOTES, json.dumps(asdict(self)) + "\n")


def _logged_loss(folder: Path) -> float | None:
    with suppress(OSError):
        metrics = (folder.parents[1] / METRICS).read_bytes()
        if line := re.search(rb'\{"step": %d,[^{}\n]*"valid_loss": ([\d.e+-]+)\}' % step_of(folder), metrics):
            return float(line[1])
    return None
