"""The door: from a command line to typed configs."""

from stretto.cli.command import Command

__all__ = ["Command"]
