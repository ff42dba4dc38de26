"""The cells on which the planner is judged, each with the layouts and the peers that can be the best in it."""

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


_ZBV = "pipeline:zbv:plain-head"
GRID = {
    "8x8k": Cell(_hand("pp=8"), [_ZBV]),
}
