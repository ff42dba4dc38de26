"""Chooses `data.seq_len` so that conversations and completions stay whole."""

from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from stretto.data.store.packing import WINDOW
from stretto.data.tokens.documents import DOCUMENT

SHORTEST = 128
MULTIPLE = 64
# One freak record must not set the memory and the step count of the whole run. A document is an outlier if
# it is longer than ORDINARY, and also more than FACTOR times as long as 99% of the documents.
ORDINARY = 4096
FACTOR = 4


def measure(folder: Path) -> dict[str, Any]:
    """For meta.json: the lengths of the documents that should stay whole, rounded up and counted."""
    counts: Counter[int] = Counter()
    longest = 0
    with (folder / "documents.bin").open("rb") as file:
        while len(documents := np.fromfile(file, DOCUMENT, WINDOW)):
            lengths = (documents["stop"] - documents["start"])[documents["whole"] == 1]
            counts.update((lengths + -lengths % MULTIPLE).tolist())
            longest = max(longest, int(lengths.max(initial=0)))
    return {"lengths": sorted(counts.items()), "longest": longest}


def choose(
    metas: list[dict[str, Any]], others: list[dict[str, Any]], limit: int | None
) -> tuple[int, list[str]]:
    """The length for some entries of tokens, and the summary's note on it.

    Each of `metas` has its own outliers. `others`, the validation data, are judged together with them.
    """
    pooled: Counter[int] = Counter()
    for meta in (*metas, *others):
        pooled.update(dict(meta["lengths"]))
    wanted = max(SHORTEST, _longest_ordinary(pooled), *(_longest_ordinary(dict(m["lengths"])) for m in metas))
    seq_len = min(wanted, limit or wanted)
    if not pooled:
        return seq_len, []
    longest = max(meta["longest"] for meta in (*metas, *others))
    if longest <= seq_len:
        reason = "to hold every conversation whole"
    elif seq_len == limit:
        reason = "as the model's limit, and longer conversations are cut"
    else:
        outliers = sum(count for length, count in pooled.items() if length > seq_len)
        enough = min(max(pooled), limit or max(pooled))
        reason = (
            f"to hold all but {outliers:,} far longer conversations, which are cut; "
            f"remove those, or set data.seq_len={enough}"
        )
    return seq_len, [f"data.seq_len={seq_len} was chosen {reason}"]


def _longest_ordinary(counts: dict[int, int]) -> int:
    if not counts:
        return 0
    lengths = sorted(counts)
    running = np.cumsum([counts[length] for length in lengths])
    usual = lengths[np.searchsorted(running, running[-1] * 99 // 100)]
    return max(length for length in lengths if length <= max(ORDINARY, FACTOR * usual))
