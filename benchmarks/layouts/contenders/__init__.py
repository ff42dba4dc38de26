"""A contender is named `kind:option:option`.

  stretto:KEY=VALUE:...    stretto.train with these overrides; it chooses what they leave open
  pipeline:SCHEDULE        torch's gpipe, 1f1b, interleaved, interleaved-zb, zbv or dualpipev. Options:
                           stages=N a rank, where it interleaves; plain-head, which does not fuse the loss
  fsdp                     FSDP2. Option: keep, which does not reshard after the forward pass
  ulysses                  DeepSpeed's sequence parallelism on FSDP2. Options: keep; degree=N ranks a row
  ddp                      torch's DistributedDataParallel
  tp                       tensor and sequence parallelism over all ranks, in Megatron's manner

Every peer also takes the option recompute. These names stand for several contenders:

  ours                     Stretto's pipeline over all ranks; in a case with gib, also with recomputed slices
  peers                    those that can be the best in the case, outright or within a card's memory
  all-peers                every kind of peer
  grid                     Stretto with no keys, and its rivals in a case of --grid
"""

import functools
import importlib
import re
from collections.abc import Callable

from benchmarks.layouts.cases import parse_case, without_card
from benchmarks.layouts.grid import AUTO, GRID, Cell
from benchmarks.layouts.meter import Meter
from benchmarks.layouts.problem import Problem
from benchmarks.layouts.results import Course

SCHEDULES = ("gpipe", "1f1b", "interleaved", "interleaved-zb", "zbv", "dualpipev")
_COUNT = "[1-9][0-9]*"
# Each module is imported only when asked for. Values: the class, and the form of its options.
KINDS = {
    "stretto": ("ours.Stretto", r"(:[^:=\s]+=[^:\s]+)*"),
    "pipeline": ("pipeline.Pipeline", f":({'|'.join(SCHEDULES)})(:stages={_COUNT}|:plain-head|:recompute)*"),
    "fsdp": ("fsdp.FSDP", "(:keep|:recompute)*"),
    "ulysses": ("ulysses.Ulysses", f"(:keep|:degree={_COUNT}|:recompute)*"),
    "ddp": ("ddp.DDP", "(:recompute)?"),
    "tp": ("tp.TensorParallel", "(:recompute)?"),
}
ALL_PEERS = [
    *(f"pipeline:{name}" for name in SCHEDULES),
    "fsdp",
    "fsdp:keep",
    "ulysses",
    "ulysses:keep",
    "ddp",
    "tp",
]
_PIPELINES = ["pipeline:interleaved-zb:plain-head", "pipeline:zbv:plain-head"]
BEST_PEERS = {
    "8x8k": [*_PIPELINES, "fsdp", "fsdp:keep", "fsdp:recompute", "ddp"],
    "8x8k-slow": _PIPELINES,
    "8x8k-fast": ["fsdp:keep", "ddp"],
    "1x32k": ["ulysses:keep", "ulysses:recompute", "tp"],
    "2x32k": ["ulysses:keep"],
    "tied-3b": ["pipeline:zbv:plain-head", "fsdp:keep", "ddp"],
    "real-8x512": [*_PIPELINES, "pipeline:dualpipev:plain-head", "ddp"],
    "real-1x4k": ["pipeline:gpipe", "pipeline:zbv:plain-head", "ulysses:keep", "tp"],
}


def chosen(case: str, names: list[str]) -> list[str]:
    """The contenders that `names` stand for in a case. Raises a ValueError if one is unknown."""
    job, best = parse_case(case), BEST_PEERS.get(without_card(case))
    ours, cell = f"stretto:parallel.pp={job.ranks}", GRID.get(case, Cell([], []))
    groups = {
        "ours": [ours, f"{ours}:train.recompute=slice"] if job.gib else [ours],
        "peers": best or ALL_PEERS,
        "all-peers": [*ALL_PEERS, *(best or [])],
        "grid": [AUTO, *cell.by_hand, *cell.peers],
    }
    found = list(dict.fromkeys(member for name in names for member in groups.get(name, [name])))
    for name in found:
        if not any(re.fullmatch(kind + options, name) for kind, (_, options) in KINDS.items()):
            raise ValueError(f"{name} is not a contender. --help lists them and their options.")
    return found


def load(name: str) -> Callable[[Problem, Meter], Course]:
    """A function that trains as that contender, on every rank. It may raise `CannotRun`, on all alike."""
    kind, *words = name.split(":")
    module, _, attribute = KINDS[kind][0].partition(".")
    contender = getattr(importlib.import_module(f"{__name__}.{module}"), attribute)
    options = {key: value for key, _, value in (word.partition("=") for word in words)}
    return functools.partial(_train, contender, options)


def _train(contender: type, options: dict[str, str], problem: Problem, meter: Meter) -> Course:
    return contender(problem, options).train(meter)
