"""Write a report: a Markdown page, with its numbers as CSV and its figure as SVG."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import matplotlib
import pandas as pd
from matplotlib.figure import Figure

from speakerver.evaluation.report.markdown import write_page
from speakerver.evaluation.report.tables import escape_formula
from speakerver.output import write_directory_atomically


def write_report(
    page: Path, paragraphs: Sequence[str], figure: Figure, tables: Mapping[str, pd.DataFrame], inputs: Sequence[Path]
) -> None:
    """Write `page`, and in its directory `figure` under the same stem and `tables` under their keys."""
    with write_directory_atomically(page.parent, inputs=inputs) as temporary_directory:
        write_page(temporary_directory / page.name, *paragraphs)
        # Keeps SVG text as text, and makes the file reproducible.
        with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": page.name}):
            figure.savefig(temporary_directory / f"{page.stem}.svg", metadata={"Date": None})
        for name, table in tables.items():
            table.round(5).map(escape_formula).to_csv(temporary_directory / name, index=False, encoding="utf-8-sig")
