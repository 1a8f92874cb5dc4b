"""Write the tables of a report as CSV, Markdown and LaTeX."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any, NamedTuple

from speakerver.evaluation.metrics.breakdown import MisclassifiedTrial
from speakerver.evaluation.metrics.labels import SuspectLabel
from speakerver.evaluation.metrics.rankings import SpeakerErrors, UndecidedRecording
from speakerver.evaluation.metrics.summary import MetricsSummary
from speakerver.evaluation.report import formatting, markdown
from speakerver.evaluation.report.analysis import Report
from speakerver.evaluation.report.findings import ShortEnrollment
from speakerver.evaluation.report.plots import select_plotted_corners

_LATEX_ESCAPES = str.maketrans(
    {character: "\\" + character for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "–": "--"}
)
# Spreadsheets may trim leading whitespace, and East Asian locales accept the full-width signs.
_FORMULA_START = re.compile(r"[\t\r\n]|\s*[-=+@\uff1d\uff0b\uff0d\uff20]")
# The headers of the tables that can be empty, by JSON key.
_HEADERS = {
    name: [field.name for field in fields(row_type)]
    for row_type, names in (
        (MisclassifiedTrial, ["worst_false_accepts", "worst_false_rejects", "false_accepts", "false_rejects"]),
        (SpeakerErrors, ["false_accepts_by_profile", "false_accepts_by_impostor", "false_rejects_by_speaker"]),
        (UndecidedRecording, ["no_decisions"]),
        (SuspectLabel, ["suspect_labels"]),
        (ShortEnrollment, ["short_enrollments"]),
    )
    for name in names
} | {"data_issues": ["code", "issue", "item"], "failures_to_enroll": ["speaker", "reason"]}


class _Table(NamedTuple):
    caption: str
    header: list[str]
    rows: list[list[str]]
    text_columns: int


def write_tables(report: Report, directory: Path) -> None:
    tables = {
        "metrics": [_flatten_summary(system, report) for system in report.systems],
        "det": list(_generate_det_points(report)),
    }
    tables |= {"differences": list(map(asdict, report.differences))} if report.differences else {}
    for name, records in (tables | report.collect_tables()).items():
        _write_csv(directory, name, list(records[0]) if records else _HEADERS[name], map(dict.values, records))
    for name, systems in report.error_trials.items():
        _write_csv(directory, name, _HEADERS[name], (row for trials in systems for row in trials.generate_rows()))
    if report.failures_to_enroll is not None:
        _write_csv(directory, "failures_to_enroll", _HEADERS["failures_to_enroll"], report.failures_to_enroll.items())
    text_tables = list(_generate_text_tables(report))
    for name, format_text in (("tables.md", _format_markdown), ("tables.tex", _format_latex)):
        (directory / name).write_text("\n".join(map(format_text, text_tables)), encoding="utf-8", errors="replace")


def _write_csv(directory: Path, name: str, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    file = directory / (re.sub(r"[\W_]+", "-", name).strip("-") + ".csv")
    with file.open("w", encoding="utf-8-sig", errors="replace", newline="") as lines:
        writer = csv.writer(lines, lineterminator="\n")
        writer.writerow(map(escape_formula, header))
        writer.writerows(map(escape_formula, row) for row in rows)


def is_report_table(file: Path) -> bool:
    """Return whether `file` is one of the CSV files that `write_tables` writes for only some reports."""
    if header := _HEADERS.get(file.stem.replace("-", "_")):
        pattern = ",".join(header) + "\n"
    elif re.fullmatch(r"by-.*|differences", file.stem):
        pattern = r"system,.*,eer\b|first,second,eer_difference,"
    else:
        return False
    if not (file.is_file() and file.suffix == ".csv"):
        return False
    with file.open("rb") as lines:
        return bool(re.match(f"\ufeff({pattern})".encode(), lines.readline(1000)))


def _flatten_summary(system: MetricsSummary, report: Report) -> dict[str, Any]:
    record = asdict(system)
    del record["notes"], record["detection_costs"], record["operating_point"]
    if report.failures_to_enroll is not None:
        record["failures_to_enroll"] = len(report.failures_to_enroll)
    for cost in system.detection_costs[1:]:
        record |= {f"min_dcf_{cost.p_target:g}": cost.min_dcf, f"actual_dcf_{cost.p_target:g}": cost.actual_dcf}
    return record | asdict(system.operating_point)


def _generate_det_points(report: Report) -> Iterator[dict[str, Any]]:
    header = ("system", "threshold", "false_accept_rate", "false_reject_rate")
    for system, curve in zip(report.systems, report.curves, strict=True):
        corners = select_plotted_corners(curve)
        columns = (
            values[corners].tolist()
            for values in (curve.compute_thresholds(), curve.false_accepts, curve.false_rejects)
        )
        yield from (dict(zip(header, (system.name, *point), strict=True)) for point in zip(*columns, strict=True))


def escape_formula(cell: object) -> object:
    """Prefix a string such as "=A1" with an apostrophe, so that spreadsheets do not evaluate it as a formula."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA_START.match(cell) else cell


def _generate_text_tables(report: Report) -> Iterator[_Table]:
    """Yield the Markdown and LaTeX tables: the summary, with a row per system, and all breakdowns but by speaker."""
    first = report.systems[0]
    priors = [f"minDCF ({cost.p_target:g})" for cost in first.detection_costs]
    rows = [
        [
            system.name,
            _format_percentage_points(system.eer),
            "–"
            if system.eer_low is None
            else f"{_format_percentage_points(system.eer_low)} to {_format_percentage_points(system.eer_high)}",
            *(f"{cost.min_dcf:.3f}" for cost in system.detection_costs),
            "–" if system.cllr is None else f"{system.cllr:.3f}",
        ]
        for system in report.systems
    ]
    caption = f"{report.title}: {first.targets:,} target and {first.nontargets:,} nontarget trials"
    yield _Table(caption, ["System", "EER (%)", "95% interval", *priors, "Cllr"], rows, 1)
    if report.kinds:
        rows = [
            [
                row.system,
                formatting.KIND_NAMES[row.kind],
                f"{row.trials:,}",
                f"{row.accepted:,}",
                _format_percentage_points(row.accept_rate),
            ]
            for row in report.kinds
        ]
        yield _Table("By kind of trial", ["System", "Kind", "Trials", "Accepted", "Accepted (%)"], rows, 2)
    for name, table in report.breakdowns.items():
        if name != "speaker":
            header, *rows = formatting.format_breakdown_rows(table)
            yield _Table(f"{table.title}, with the errors at the threshold in use", header, rows, 2)


def _format_percentage_points(rate: float | None) -> str:
    return formatting.format_percent(rate).removesuffix("%")


def _format_markdown(table: _Table) -> str:
    header, *rows = ([markdown.escape_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    return f"**{markdown.escape_markdown(table.caption)}**\n\n{markdown.format_table(header, rows)}\n"


def _format_latex(table: _Table) -> str:
    def escape_latex(text: str) -> str:
        return " ".join(text.split()).translate(_LATEX_ESCAPES)

    header, *rows = (" & ".join(map(escape_latex, row)) + r" \\" for row in (table.header, *table.rows))
    columns = ("l" * table.text_columns).ljust(len(table.header), "r")
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{escape_latex(table.caption)}}}",
        rf"\begin{{tabular}}{{{columns}}}",
    ]
    return "\n".join([*lines, r"\hline", header, r"\hline", *rows, r"\hline", r"\end{tabular}", r"\end{table}", ""])
