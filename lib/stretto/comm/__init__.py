"""Groups of ranks, and what travels between them."""

from stretto.comm.group import Group, GroupLike
from stretto.comm.partial import Partial

__all__ = ["Group", "GroupLike", "Partial"]
