"""Kernels that serve only CPUs. Each module mirrors the one of the same name in `stretto.ops`.

They keep tests and small runs quick, and are tuned no further. Most work in blocks that stay in the
cache, and avoid fresh memory, whose first touch is slow.
"""
