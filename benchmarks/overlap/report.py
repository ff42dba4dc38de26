"""Tables and the plot. `python -m benchmarks.overlap.report FILE.json` makes them again from a saved run."""

import itertools
import sys
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.overlap.results import Result, Run
from benchmarks.tables import table

PEERS = {"domino": "Domino", "autotp": "AutoTP", "dtensor": "DTensor", "megatron": "Megatron-Core"}
STYLES = {
    "Stretto, int8": {"color": "#E69F00", "marker": "o", "linewidth": 2.2, "linestyle": "--"},
    "Stretto": {"color": "#D55E00", "marker": "o", "linewidth": 2.2},
    "Domino": {"color": "#0072B2", "marker": "s"},
    "AutoTP": {"color": "#56B4E9", "marker": "^"},
    "Megatron-Core": {"color": "#009E73", "marker": "D"},
    "DTensor": {"color": "#CC79A7", "marker": "v"},
}


def _rate(rate: float) -> str:
    return f"{rate / 1e9:.3g} GB/s" if rate >= 1e9 else f"{rate / 1e6:.0f} MB/s"


def details(result: Result) -> str:
    """Every contender in one case."""
    compute, rows = result.compute.median, []
    for name, timing in result.timings.items():
        rows.append([
            name,
            timing,
            f"{timing.median / result.limit:.2f}",
            f"{(compute + result.wire - timing.median) / result.wire:.0%}",
            "not counted" if timing.sent is None else f"{timing.sent / 1e6:.1f}",
            "not checked" if timing.error is None else f"{timing.error:.0e}",
        ])  # fmt: skip
    rows += [[name, reason, "", "", "", ""] for name, reason in result.absent.items()]
    title = (
        f"**{result.label}, {_rate(result.rate)}**: compute {result.compute} ms, "
        f"wire {result.wire * 1e3:.0f} ms ({result.ring_bytes / 1e6:.1f} MB)"
    )
    header = ["contender", "ms", "step / max(compute, wire)", "wire time saved", "MB sent", "error"]
    return f"{title}\n\n{table(header, rows)}\n"


def _speed_ups(result: Result, peer: str | None) -> str:
    ours = (result.ours(int8=False), result.ours(int8=True))
    if peer is None:
        return "-"
    theirs = result.timings[peer].median
    return " / ".join(f"{theirs / result.timings[name].median:.2f}x" if name else "-" for name in ours)


def summary(run: Run) -> str:
    """One row for each case."""
    rows = []
    for result in run.results:
        exact, int8 = result.ours(int8=False), result.ours(int8=True)
        other = result.fastest(*(PEERS.keys() - {"domino"}))
        rows.append([
            result.label,
            _rate(result.rate),
            f"{result.compute.median * 1e3:.0f}",
            f"{result.wire / result.compute.median:.2f}",
            *(f"{result.timings[name]} ({name})" if name else "-" for name in (exact, int8)),
            f"{result.timings[exact].median / result.limit:.2f}" if exact else "-",
            _speed_ups(result, result.fastest("domino")),
            _speed_ups(result, other) + (f" ({other})" if other else ""),
        ])  # fmt: skip
    header = [
        "case",
        "link",
        "compute ms",
        "wire / compute",
        "exact ms",
        "int8 ms",
        "exact / max(compute, wire)",
    ]
    header += ["exact / int8 against Domino", "exact / int8 against the best other peer"]
    versions = ", ".join(f"{package} {version}" for package, version in run.versions.items())
    return f"On a {run.link}; {versions}. Medians ± median deviation.\n\n{table(header, rows)}\n"


def _draw(axes: Axes, results: list[Result], baseline: str) -> None:
    results = sorted(results, key=lambda result: result.rate)
    lines = {
        "Stretto, int8": [r.ours(int8=True) for r in results],
        "Stretto": [r.ours(int8=False) for r in results],
    }
    lines |= {label: [r.fastest(library) for r in results] for library, label in PEERS.items()}
    rates = [result.rate for result in results]
    for label, names in lines.items():
        if all(names):
            gains = [
                r.timings[baseline].median / r.timings[n].median for r, n in zip(results, names, strict=True)
            ]
            axes.plot(rates, gains, label=label, markersize=5, **STYLES[label])
    axes.axhline(1, color="0.6", linewidth=0.8, zorder=0)
    axes.set_xscale("log")
    axes.minorticks_off()
    ticks = [[*_rate(r.rate).split(), f"({r.wire / r.compute.median:.1f})"] for r in results]
    axes.set_xticks(rates, ["\n".join(tick) for tick in ticks], fontsize=8)
    axes.set_title(results[0].label, fontsize=10)
    axes.margins(x=0.12)
    axes.grid(axis="y", color="0.92")
    axes.spines[["top", "right"]].set_visible(False)


def plot(run: Run, path: Path) -> None:
    """Speed-up over blocking collectives, with a panel for each workload that ran at several speeds."""
    blocking = next((n for n in run.results[0].timings if n.split(":")[:2] == ["stretto", "1"]), None)
    panels = [list(same) for _, same in itertools.groupby(run.results, lambda result: result.label)]
    panels = [results for results in panels if len(results) > 1]
    if not blocking or not panels:
        return
    columns = min(len(panels), 4)
    rows = -(-len(panels) // columns)
    figure = Figure(figsize=(max(3.0 * columns, 7.5), 3.0 * rows + 1), layout="constrained")
    handles, first = {}, None
    for index, results in enumerate(panels):
        axes = figure.add_subplot(rows, columns, index + 1, sharey=first)
        first = first or axes
        _draw(axes, results, blocking)
        handles |= {line.get_label(): line for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles.values(), handles, loc="outside upper center", ncols=len(handles), frameon=False)
    figure.supxlabel(f"Speed of a {run.link} (wire time / compute time)", fontsize=10)
    figure.supylabel("Speed-up over no overlap", fontsize=10)
    figure.savefig(path, dpi=150)


def publish(path: Path) -> None:
    """Print the summary of the run saved at `path`, and draw its plot beside it."""
    run = Run.load(path)
    print(summary(run), flush=True)
    plot(run, path.with_suffix(".png"))


if __name__ == "__main__":
    publish(Path(sys.argv[1]))
