"""Keeps Python's garbage collector from stalling a job."""

import gc
from collections.abc import Iterator


def with_short_collections(steps: Iterator[int]) -> Iterator[int]:
    """From the second step on, collections leave out all that exists by then, which is mostly imported code.

    A full collection takes tenths of a second. In a pipeline all ranks wait for it, and each has its own.
    """
    try:
        for index, step in enumerate(steps):
            if index == 0:
                gc.collect()
                gc.freeze()
            yield step
    finally:
        gc.unfreeze()
