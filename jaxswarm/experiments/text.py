"""Rows as CSV and as Markdown, with users' text kept as text."""

import csv
import io
import re
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]


def as_csv(rows: Rows) -> str:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    buffer = io.StringIO()
    csv.writer(buffer).writerows(map(_defused, line) for line in _lines(rows))
    return buffer.getvalue()


def as_markdown(rows: Rows) -> str:
    """A table that is aligned in a terminal too; floats have five significant digits."""
    lines = [list(map(_shown, line)) for line in _lines(rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join("| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines)


def _lines(rows: Rows) -> list[list[Any]]:
    header: list[Any] = list(dict.fromkeys(name for row in rows for name in row))
    return [header] + [[row.get(name) for name in header] for row in rows]


def _defused(value: Any) -> Any:
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else value


def _shown(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:.5g}"
    # An underscore inside a word and a bracket without a link after it are not markup.
    markup = r"[\\|<>*`&]|\](?=\()|(?<![^\W_])_|_(?![^\W_])"
    return re.sub(markup, r"\\\g<0>", " ".join(str(value).split()))
