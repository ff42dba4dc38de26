"""The trainer: its loop, engines and checkpoints."""
