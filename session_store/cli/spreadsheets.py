"""Prints CSV that a spreadsheet opens as it is, and in which it takes no text for a formula or a number."""

import contextlib
import csv
import io
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence

from session_store.terminal import printable

# A spreadsheet would calculate these, or turn them into a number, a date or a truth value, and lose digits.
_NOT_TAKEN_AS_TEXT = re.compile(r"\s*([=+\-@＝＋－＠']|[\d\s.,:/eE+\-%]+$|(?i:true|false)\s*$)")


@contextlib.contextmanager
def spreadsheet(headings: Sequence[str]) -> Iterator[Callable[[Iterable[object]], None]]:
    """Columns whose heading ends in `_utc` hold our own times, which are meant to be read as such."""
    # Without a byte order mark, Excel does not read UTF-8.
    out = io.TextIOWrapper(sys.stdout.buffer, encoding="utf-8-sig", newline="")
    writer = csv.writer(out)

    def add_row(cells: Iterable[object]) -> None:
        named = zip(headings, cells, strict=True)
        writer.writerow([_as_text(c) if isinstance(c, str) and not name.endswith("_utc") else c for name, c in named])

    try:
        writer.writerow(headings)
        yield add_row
    finally:
        out.detach()


def _as_text(text: str) -> str:
    shown = "\n".join(map(printable, text.split("\n")))
    return f"'{shown}" if _NOT_TAKEN_AS_TEXT.match(text) else shown
