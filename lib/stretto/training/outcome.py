"""The one number by which a sweeper compares runs."""

import json
from collections import deque
from pathlib import Path

from stretto.runtime.progress import is_first_rank
from stretto.training.run_folder import METRICS


def final_loss(run_dir: str) -> float | None:
    """The last step's validation loss, or else its training loss. Only rank 0 has the metrics."""
    path = Path(run_dir, METRICS)
    if not (is_first_rank() and path.exists()):
        return None
    with path.open("rb") as lines:
        steps = [json.loads(line) for line in deque(lines, maxlen=1)]
    return steps[0].get("valid_loss", steps[0]["loss"]) if steps else None
