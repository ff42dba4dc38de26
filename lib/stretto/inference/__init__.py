"""Using a finished model: load a run, then evaluate, generate or export."""
