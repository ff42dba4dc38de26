"""Checkpoints in one format for every engine and layout: see docs/checkpoint-format.md."""

from stretto.training.checkpoint.manager import Checkpoints
from stretto.training.checkpoint.notes import Notes
from stretto.training.checkpoint.saved import Saved, read_newest_manifest, read_weights

__all__ = ["Checkpoints", "Notes", "Saved", "read_newest_manifest", "read_weights"]
