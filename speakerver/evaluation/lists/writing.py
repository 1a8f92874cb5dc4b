"""Write list files that the parsers in this package read back unchanged."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

_NEEDS_QUOTES = re.compile(r'[\s",;|]')


def write_list(file: Path, rows: Iterable[Sequence[str]]) -> None:
    """Write `rows` with space-separated fields. A field that contains whitespace, a quote or a separator is quoted."""
    with file.open("w", encoding="utf-8", errors="surrogateescape", newline="\n") as lines:
        lines.writelines(" ".join(map(_quote_field, row)) + "\n" for row in rows)


def _quote_field(field: str) -> str:
    return '"' + field.replace('"', '""') + '"' if _NEEDS_QUOTES.search(field) else field
