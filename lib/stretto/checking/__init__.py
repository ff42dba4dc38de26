"""Compares each fast path with its plain reference, for `stretto.check` and for the proof before step 1.

`checks.py` lists the paths. `checker.py` runs them in worker processes, which may crash or hang.
"""
