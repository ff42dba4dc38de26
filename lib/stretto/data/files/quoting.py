"""Whether the quotes in a TSV file enclose its cells, as pandas and spreadsheets write them, or are text."""

import csv
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from stretto.data.records.values import MAX_RECORD
from stretto.errors import StrettoError

# What makes some program quote a cell. Spreadsheets quote commas and semicolons even between tabs.
NEEDS_QUOTES = re.compile(r'[\t\n",;]|\A\s|\s\Z|\A\Z')


@dataclass
class Signs:
    """What a file shows when it is read as quoted."""

    doubled: bool = False  # a quoted cell holds a doubled quote, which only a program writes
    bare: bool = False  # there is a quote that a program would have escaped
    doubtful: int | None = None  # the first line with quotes that a person may have typed as well


def is_quoted(lines: Callable[[], Iterator[str]], path: Path) -> bool:
    """`lines` reads the file anew. A file that makes sense both ways, with other results, is refused."""
    rows = ((number, line.split("\t")) for number, line in enumerate(lines(), 1) if line.strip())
    _, header = next(rows, (0, []))
    if any(name.startswith('"') for name in header):
        return True
    first = None
    for number, cells in rows:
        if len(cells) != len(header):
            return True
        if first is None and any(cell.startswith('"') for cell in cells):
            first = number
    if first is None:
        return False  # both readings are the same
    signs = _signs(lines(), len(header))
    if signs.doubled != signs.bare:
        return signs.doubled
    if not signs.doubled and signs.doubtful is None:
        return True
    raise StrettoError(
        f"{path}, line {signs.doubtful or first}: a cell opens with a quote, which may enclose the cell or "
        "be part of its text. Set data.quoted=false to read each line as it stands, or data.quoted=true if "
        "pandas, a spreadsheet or the like wrote the file."
    )


def _signs(lines: Iterable[str], columns: int) -> Signs:
    signs, line = Signs(), 1
    written: list[str] = []  # the lines of the row that is being read

    def remembered() -> Iterator[str]:
        for text in lines:
            written.append(text)
            yield text

    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD))
    try:
        for cells in csv.reader(remembered(), delimiter="\t", strict=True):
            row, at = "".join(written), 0
            signs.bare |= bool(row.strip()) and len(cells) != columns
            for cell in cells:
                if row.startswith('"', at):
                    at += cell.count('"') + 2
                    signs.doubled |= '"' in cell
                    if "\n" in cell or not NEEDS_QUOTES.search(cell):
                        signs.doubtful = signs.doubtful or line
                else:
                    signs.bare |= '"' in cell
                at += len(cell) + 1
            line += len(written)
            written.clear()
    except csv.Error:
        signs.bare = True
    return signs
