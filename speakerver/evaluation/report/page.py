"""Write a report: a self-contained HTML page, the plots, metrics.json and the tables."""

import base64
import io
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path

import jinja2
import matplotlib.style
from matplotlib.backends.backend_pdf import PdfPages
from matplotlib.figure import Figure

from speakerver import output
from speakerver.evaluation.report import advice, formatting, plots, tables
from speakerver.evaluation.report.analysis import Report
from speakerver.evaluation.report.fonts import FontSelection

MAX_ROWS_ON_PAGE = 100
_STYLE = {
    "pdf.fonttype": 42,  # publishers reject Type 3 fonts
    "svg.hashsalt": "speakerver",  # makes the SVG deterministic
    "text.parse_math": False,
    "legend.fontsize": 9,
}


@contextmanager
def stage_report(directory: Path, inputs: output.Inputs = ()) -> Iterator[Path]:
    """Yield a staging directory for a report. On success, its files replace those of the report in `directory`."""
    with output.write_directory_atomically(directory, inputs=inputs) as staging_directory:
        yield staging_directory
        written_names = {file.name for file in staging_directory.iterdir()}
    for file in filter(tables.is_report_table, directory.iterdir()):
        if file.name not in written_names:  # a stale table from an earlier report
            file.unlink()


def write_report(report: Report, directory: Path) -> None:
    """Write report.html, the plots, metrics.json and the tables into `directory`, which must exist."""
    fonts = FontSelection([report.title, *(system.name for system in report.systems)])
    with _draw_figures(report, fonts) as figures:
        figures["det"][0].savefig(directory / "det.png", dpi=150)
        for name, page_figures in figures.items():
            with PdfPages(directory / f"{name}.pdf", metadata={"CreationDate": None}) as pages:
                for figure in page_figures:
                    pages.savefig(figure)
        images = {} if fonts.missing else _encode_figures(figures)
    if fonts.missing:
        report.notes.append(
            f"No installed font has {''.join(sorted(fonts.missing))[:20]}, so the PNG and PDF figures number such "
            "systems and omit such a title. Install a font that has them, such as one of Noto's."
        )
        with _draw_figures(report, fonts.to_browser_fonts(), svg_fonts="none") as figures:
            images = _encode_figures(figures)
    page = _load_template().render(
        report=report, advice=advice, formatting=formatting, images=images, max_rows=MAX_ROWS_ON_PAGE
    )
    (directory / "report.html").write_text(page, encoding="utf-8", errors="replace")
    metrics_json = json.dumps(report.to_json(), indent=2, ensure_ascii=False, allow_nan=False)
    (directory / "metrics.json").write_text(metrics_json + "\n", encoding="utf-8", errors="replace")
    tables.write_tables(report, directory)


def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "percent": formatting.format_percent,
        "thousands": "{:,}".format,
        "prose": _format_parameters,
    }
    return environment.from_string(files(__package__).joinpath("report.html.jinja").read_text(encoding="utf-8"))


def _format_parameters(message: str) -> str:
    """Return `message` with parameters as prose: `name_pattern` as "the “name pattern” option"."""
    return re.sub(r"`([a-z][a-z_]*)(?:='(\w+)')?`", _format_parameter, message)


def _format_parameter(match: re.Match[str]) -> str:
    return f"the “{match[1].replace('_', ' ')}” option" + (f" with “{match[2]}”" if match[2] else "")


@contextmanager
def _draw_figures(report: Report, fonts: FontSelection, svg_fonts: str = "path") -> Iterator[dict[str, list[Figure]]]:
    """Yield the figures by name; save them within the `with` block. The user's matplotlib settings are ignored."""
    style = {**_STYLE, "font.family": fonts.families, "svg.fonttype": svg_fonts}
    with matplotlib.style.context(["default", style]), warnings.catch_warnings():
        if svg_fonts == "none":
            warnings.filterwarnings("ignore", "Glyph .* missing from font")
        yield {
            "det": [plots.plot_det(report, fonts)],
            "histograms": plots.plot_histograms(report, fonts),
            "calibration": [plots.plot_calibration(report, fonts)],
        }


def _encode_figures(figures: dict[str, list[Figure]]) -> dict[str, list[str]]:
    def to_data_url(figure: Figure) -> str:
        figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
        return "data:image/svg+xml;base64," + base64.b64encode(buffer.getvalue()).decode()

    return {name: list(map(to_data_url, page_figures)) for name, page_figures in figures.items()}
