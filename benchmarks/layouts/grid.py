"""The cells on which the planner is judged, each with the layouts and peers that can be its best."""

from typing import NamedTuple

AUTO = "stretto"  # with no keys at all
_SHORT = {"pp": "parallel", "tp": "parallel", "zero": "parallel", "slices": "parallel", "stages": "parallel"}


class Cell(NamedTuple):
    by_hand: list[str]
    peers: list[str]
    held_out: bool = False  # its shape or its link was not looked at while the planner was made


def _hand(*layouts: str) -> list[str]:
    """Each is written as in "pp=4 tp=2 micro_batch=1"."""
    return [
        ":".join([AUTO, *(f"{_SHORT.get(word.partition('=')[0], 'train')}.{word}" for word in words.split())])
        for words in layouts
    ]


_ZBV, _INTERLEAVED = "pipeline:zbv:plain-head", "pipeline:interleaved-zb:plain-head"
GRID = {
    "8x8k": Cell(_hand("pp=8", "pp=4 tp=1", "pp=1 tp=1"), [_INTERLEAVED, _ZBV, "fsdp:keep"]),
    "8x8k-fast": Cell(_hand("pp=8", "pp=1 tp=2"), ["fsdp:keep"]),
    "1x32k": Cell(_hand("pp=8", "pp=8 slices=16 stages=4", "pp=4 tp=2"), ["ulysses:keep"]),
    "tied-1b:rows=64:length=1024": Cell(
        _hand("pp=1 tp=1", "pp=2 tp=1", "pp=4 tp=1 micro_batch=2 stages=4", "pp=8"), ["ddp", "fsdp:keep"]
    ),
    "two-nodes:length=2048:gflops=0.25": Cell(_hand("pp=8", "pp=4 tp=1", "pp=2 tp=2"), [_ZBV]),
    "8x8k-slow": Cell(_hand("pp=8", "pp=4 tp=1"), [_ZBV], held_out=True),
    "tied-3b:gflops=0.25": Cell(_hand("pp=8", "pp=1 tp=1"), ["fsdp:keep"], held_out=True),
    "real-8x512": Cell(_hand("pp=1 tp=1", "pp=2"), [_ZBV, "ddp"]),
    "real-1x4k": Cell(_hand("pp=2 slices=16 stages=2"), ["ulysses:keep"]),
}
