"""The tables: one for each case, and one for the planner's choices in all."""

from benchmarks.layouts.cases import Case, without_card
from benchmarks.layouts.grid import AUTO, GRID
from benchmarks.layouts.results import Result
from benchmarks.tables import table

MIB, GIB = 2**20, 2**30
DISTURBED = 0.1  # the share of the cores that other processes may use before a remark says so
CARDS = (24, 80)  # GiB


def title(result: Result) -> str:
    case, link = result.case, f"{result.rate / 1e6:,.1f} MB/s" if result.rate else "no limit"
    name = without_card(result.name)
    job = f"**{name}**: {case.model}, {case.rows} x {case.length:,} tokens, {case.ranks} ranks"
    if case.wire_ratio:
        link += f", at which TP's wire time is {case.wire_ratio:g} times its compute"
    if not case.is_scaled:
        return f"{job} on real cores, {link}."
    nodes = f" in {case.nodes} nodes {case.network:g} GB/s apart" if case.nodes > 1 else ""
    return (
        f"{job}{nodes}, {case.link:g} GB/s. Scaled to {case.gflops:g} GFLOP/s and {link}, the limit is "
        f"{case.seconds(case.flops):.2f} s. Host time is {'hidden' if result.hides_host else 'counted'}."
    )


def _real_gib(result: Result) -> float:
    return max(map(result.case.real_bytes, result.measurement.memory)) / GIB


def _share_of_cores(result: Result, seconds: float) -> float:
    return seconds / result.cores / result.measurement.median


def _cells(result: Result, best_peer: float | None) -> dict[str, str]:
    case, measured = result.case, result.measurement
    cells = {
        "contender": result.label,
        "step, s": f"{measured.median:.2f}",
        "predicted, s": f"{result.course.predicted:.2f}" if result.course.predicted else "",
        "spread": f"{(max(measured.seconds) - min(measured.seconds)) / measured.median:.0%}",
        "against the best peer": f"{best_peer / measured.median:.2f}" if best_peer else "",
        "sent, MB": f"{measured.sent / 1e6:.1f}",
        "peak, MiB": f"{max(rank.peak for rank in measured.memory) / MIB:.1f}" if measured.memory else "",
    }
    if case.is_scaled:
        cells |= {
            "on real cards, GiB": f"{_real_gib(result):.1f}" if measured.memory else "",
            "share of the limit": f"{case.seconds(case.flops) / measured.median:.0%}",
            "charged, s": f"{case.seconds(measured.flops):.2f}",
            "host's share": f"{measured.host / measured.median:.0%}",
        }
    return cells | {
        "cores busy": f"{_share_of_cores(result, measured.cpu):.0%}",
        "notes": result.course.note,
    }


def _fastest_that_fit(ranked: list[Result], card: float) -> str:
    fitting = [result for result in ranked if _real_gib(result) <= card]
    ours, peer = (next((r for r in fitting if r.is_ours == side), None) for side in (True, False))
    words = [
        f"{result.label} takes {result.measurement.median:.2f} s" if result else f"no {kind} fits"
        for result, kind in ((ours, "layout of Stretto's"), (peer, "peer"))
    ]
    ratio = f": {peer.measurement.median / ours.measurement.median:.2f}x" if ours and peer else ""
    return f"- Within {card:g} GiB of tensors, of those above, {' and '.join(words)}{ratio}."


def _section(case: Case, results: list[Result]) -> str:
    ranked = sorted((r for r in results if r.measurement), key=lambda r: r.measurement.median)
    best_peer = next((r.measurement.median for r in ranked if not r.is_ours), None)
    rows = [_cells(result, best_peer) for result in ranked]
    cards = sorted({*CARDS, *(r.case.gib for r in results if r.case.gib)})
    # Whoever's memory is unknown might be the fastest that fits.
    is_known = case.is_scaled and ranked and all(r.measurement.memory for r in ranked)
    remarks = [_fastest_that_fit(ranked, card) for card in cards] if is_known else []
    remarks += [f"- {r.label} cannot run: {r.course.note}" for r in results if not r.measurement]
    remarks += [
        f"- **Run {result.label} again**: other processes used {share:.0%} of the cores."
        for result in ranked
        if (share := _share_of_cores(result, result.measurement.machine - result.measurement.cpu)) > DISTURBED
    ]
    remarks.append(f"- These jobs took {sum(result.wall for result in results):.0f} s in all.")
    body = [table(list(rows[0]), [list(row.values()) for row in rows])] if rows else []
    return "\n\n".join([title(results[0]), *body, "\n".join(remarks)])


def _choice(auto: Result, results: list[Result]) -> dict[str, str]:
    """Its rivals are those that fit the card that it planned for."""
    seconds, card = auto.measurement.median, auto.case.gib
    rivals = [r for r in results if r.measurement and r.contender != AUTO]
    rivals = [r for r in rivals if not card or (r.measurement.memory and _real_gib(r) <= card)]

    def against(ours: bool) -> str:
        times = [r.measurement.median for r in rivals if r.is_ours == ours]
        return f"{seconds / min(times):.2f} ({len(times)})" if times else ""

    return {
        "case": auto.name + (", held out" if auto.name in GRID and GRID[auto.name].held_out else ""),
        "chosen": auto.course.note.partition(";")[0],
        "step, s": f"{seconds:.2f}",
        "predicted": f"{auto.course.predicted / seconds - 1:+.0%}",
        "over the best by hand (of)": against(True),
        "over the best peer (of)": against(False),
        "planning, s": f"{auto.course.planning:.1f}",
    }


def report(results: list[Result]) -> str:
    sections: dict[tuple[Case, bool], list[Result]] = {}
    for result in results:
        sections.setdefault((result.case.on_any_card, result.hides_host), []).append(result)
    tables = [_section(case, members) for (case, _), members in sections.items()]
    choices = [
        _choice(result, members)
        for members in sections.values()
        for result in members
        if result.contender == AUTO and result.measurement and result.course.predicted
    ]
    if choices:
        tables += ["**With no layout keys**", table(list(choices[0]), [list(c.values()) for c in choices])]
    return "\n\n".join(tables)
