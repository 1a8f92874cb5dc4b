"""Helpers for writing Markdown reports."""

import platform
import re
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path

from speakerver import output


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join("| " + " | ".join(map(str, row)) + " |" for row in [header, ["---"] * len(header), *rows])


def escape_markdown(text: str) -> str:
    """Escape Markdown syntax in `text`, and collapse its whitespace."""
    return re.sub(r"([\\`*_\[\]<>|&$~#])", r"\\\1", " ".join(text.split()))


def describe_machine(*packages: str) -> str:
    """Return the processor, the core count, and the versions of Python, numba and `packages`."""
    from speakerver.mlp.training import get_thread_count

    info = Path("/proc/cpuinfo")
    match = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = ", ".join(f"{name} {version(name)}" for name in ("numba", *packages))
    processor = match[1] if match else platform.processor()
    return f"{processor}, {get_thread_count(None)} cores; Python {platform.python_version()}, {versions}"


def write_page(file: Path, *paragraphs: str) -> None:
    with output.write_atomically(file, output.TEXT) as temporary_file:
        temporary_file.write_text("\n\n".join(paragraphs) + "\n", encoding="utf-8", errors="replace")
