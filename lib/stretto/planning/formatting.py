"""Sizes, times and rates as a summary writes them."""

from stretto.planning.hardware import GIB


def size(count: float) -> str:
    return f"{count / GIB:,.1f} GiB" if count >= GIB else f"{count / 2**20:,.1f} MiB"


def duration(seconds: float) -> str:
    for name, unit, least in (("days", 86400, 2), ("h", 3600, 1.5), ("min", 60, 2), ("s", 1, 1)):
        if seconds >= least * unit:
            return f"{digits(seconds / unit)} {name}"
    return f"{digits(1000 * seconds)} ms"


def arithmetic(multiply_adds: float) -> str:
    """A rate."""
    flops = 2 * multiply_adds
    return f"{digits(flops / 1e12)} TFLOP/s" if flops >= 1e12 else f"{digits(flops / 1e9)} GFLOP/s"


def digits(value: float) -> str:
    """Three significant ones, without an exponent for large numbers."""
    rounded = float(f"{value:.3g}")
    return f"{rounded:,.0f}" if rounded >= 100 else f"{rounded:g}"


def counted(count: int, one: str, many: str | None = None) -> str:
    return f"{count:,} {one if count == 1 else many or one + 's'}"
