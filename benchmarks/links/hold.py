"""Kernels that occupy a few multiprocessors for a set time, as a collective's kernel would."""

import triton
import triton.language as tl
from triton.language.extra.cuda import globaltimer


@triton.jit
def stamp(clock):
    """Write the time, in nanoseconds, to `clock` [1]."""
    tl.store(clock, globaltimer())


@triton.jit(do_not_specialize=["nanoseconds"])
def hold(clock, nanoseconds):
    """Spin until `nanoseconds` after the time in `clock` [1]."""
    end = tl.load(clock) + nanoseconds
    now = globaltimer()
    while now < end:
        now = globaltimer()
