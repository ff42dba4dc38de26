"""The report of `stretto.check`: plain text that reads well in a terminal and in a Markdown code block."""

from collections import Counter
from collections.abc import Sequence

from stretto.checking.checker import Row, overrides
from stretto.checking.job import Job
from stretto.planning.advice import has_room, other_keys
from stretto.planning.overrides import as_typed
from stretto.planning.rates import Rates
from stretto.planning.space import Space

INDENT = 13  # columns for the headings


def report(machines: Sequence[dict[str, str]], job: Job | None, rows: Sequence[Row]) -> str:
    """`machines` has each rank's description."""
    lines = {heading: _by_rank([each.get(heading, "none") for each in machines]) for heading in machines[0]}
    lines["measured"] = "\n".join(note for row in rows for note in row.notes)
    lines |= _job(job) if job else {}
    head = [
        key.ljust(INDENT) + text.replace("\n", "\n" + INDENT * " ") for key, text in lines.items() if text
    ]
    return "\n".join([*head, "", table(rows), "", verdict(rows, job)])


def table(rows: Sequence[Row]) -> str:
    cells = [("path", "result", "error", "limit", "detail"), *map(_cells, rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def verdict(rows: Sequence[Row], job: Job | None = None) -> str:
    failed, passed = [row for row in rows if row.failed], sum(row.result == "ok" for row in rows)
    if not failed:
        return f"All {passed} checks passed."
    lines = [f"{len(failed)} of {len(failed) + passed} checks failed."]
    if overrides(rows):
        lines += _advice(overrides(rows), job)
    if essential := [row.name for row in failed if not row.override]:
        lines.append(f"No key turns off: {', '.join(essential)}. Suspect the installation or the machine.")
    if any("busy or unavailable" in row.detail for row in failed):
        lines.append("Checks run in a second process, which a GPU in exclusive-process mode does not allow.")
    if any("out of memory" in row.detail for row in failed):
        lines.append("Checks need up to 70% of a GPU's memory. See with nvidia-smi what else is using it.")
    if any(row.name in ("collectives", "pipeline: messages") for row in failed):
        lines.append("On GPUs, try NCCL_P2P_DISABLE=1, and see what NCCL_DEBUG=INFO says.")
    if any(row.detail.startswith("hung") for row in failed):
        lines.append("If this machine is only slow, raise parallel.timeout.")
    return "\n".join(lines)


def _advice(words: list[str], job: Job | None) -> list[str]:
    """A job may fit only by its stages or slices, and then needs more changes to do without them."""
    lines = [f"To turn off what failed, add: {' '.join(words)}"]
    if job is None or job.plan.pipeline is None:
        return lines
    space, rates = (
        Space(job.having(words).asked, job.facts.blueprint, job.hardware),
        Rates.assumed(job.hardware.device),
    )
    if has_room(space, rates):
        return lines
    if changes := other_keys(space, rates, fixed=[word.partition("=")[0] for word in words]):
        return [f"To turn off what failed and still fit, add: {' '.join(words + as_typed(changes))}"]
    return [*lines, "By the estimate, the job then needs more devices or shorter rows to fit."]


def _cells(row: Row) -> tuple[str, ...]:
    numbers = (f"{row.difference.error:.1e}", f"{row.difference.limit:.1e}") if row.difference else ("", "")
    return row.name, row.result, *numbers, row.detail + (f"; off with {row.override}" if row.override else "")


def _by_rank(values: list[str]) -> str:
    counts = Counter(values)
    if len(counts) == 1:
        return values[0]
    return "\n".join(f"{value} ({count} of {len(values)} ranks)" for value, count in counts.items())


def _job(job: Job) -> dict[str, str]:
    plan, sample, lora = job.plan, job.sample, job.config.lora.rank
    shapes = [
        f"{each.layers} x width {each.hidden_size}, {each.heads} heads ({each.kv_heads} KV) "
        f"of {each.head_size}, feed-forward {each.ffn_size}, vocabulary {each.vocab_size}"
        + (f", {kinds} kinds of layer" if (kinds := len(set(each.all_layers()))) > 1 else "")
        for each in (job.shape, sample.blueprint.architecture)
    ]
    kind = (f", LoRA of rank {lora}" if lora else "") + ("" if job.facts.builtin else ", own class")
    stages = f" in {len(job.pipeline.stages)} stages and {job.pipeline.slices} slices" if job.pipeline else ""
    # A pipeline's plan is cut down like the sample.
    slices = job.config.parallel.slices if plan.pipeline else plan.slices
    rows = f"up to {job.config.train.micro_batch}" if plan.pipeline else plan.micro_batch
    return {
        "layout": f"PP {plan.pp} x TP {plan.tp} x DP {plan.replicas}, ZeRO-{plan.zero}, slices {slices}, "
        f"wire {plan.wire}, {plan.precision}, recompute {plan.recompute}",
        "job": f"{shapes[0]}; {rows} x {job.config.data.seq_len} tokens{kind}",
        "sample": f"{shapes[1]}; {sample.rows} x {sample.length} tokens{stages}",
    }
