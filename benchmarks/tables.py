"""Markdown tables."""

from collections.abc import Iterable, Sequence


def row(cells: Sequence[object]) -> str:
    return "| " + " | ".join(map(str, cells)) + " |"


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))
