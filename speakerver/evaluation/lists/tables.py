"""Read keys and score files into arrays."""

import os
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from speakerver.arrays import IntArray
from speakerver.datasets.lists import SPACE, Row, normalize_header, read_rows
from speakerver.errors import InputError
from speakerver.evaluation.lists.cells import PARSERS, parse_score
from speakerver.evaluation.lists.layout import (
    DECISION,
    LABEL,
    RECORDING,
    SIDE,
    SPEAKER,
    TRUE_SPEAKER,
    Field,
    LabelSource,
    Layout,
    open_list,
)
from speakerver.evaluation.lists.records import KINDS, Column, SystemScores

type Cells = dict[Field, Any]  # a float array for a score field, and a Column for any other


@dataclass(frozen=True)
class TrialTable:
    """The trials of a file, in order. Absent columns are None. A system's name is "" unless its column has one."""

    file: Path
    layout: Layout
    first_line: int
    trial_count: int
    speaker: Column | None
    recording: Column | None
    kinds: IntArray | None
    systems: list[SystemScores]
    conditions: dict[str, Column]
    has_derived_labels: bool = False  # `kinds` compares the claimed speaker with the true speaker

    def format_location(self, index: int) -> str:
        """Return the line of trial `index`, for an error message. Rereads the file, to avoid storing line numbers."""
        rows = read_rows(self.file) if self.file.is_file() else iter(())
        row = next(islice(dropwhile(lambda row: row.line_number < self.first_line, rows), index, None), None)
        return f"line {row.line_number}" if row else f"trial {index + 1}"

    def create_error(self, index: int, message: str) -> InputError:
        return InputError(f"{self.file}, {self.format_location(index)}: {message}")

    def format_trial(self, index: int) -> str:
        if self.speaker and self.recording:
            return f"'{self.speaker[index]} {self.recording[index]}'"
        return f"trial {index + 1}"


def read_key(
    file: str | Path,
    *,
    columns: str | None = None,
    by: Sequence[str] = (),
    is_recording: Callable[[str], bool] | None = None,
    columns_parameter: str = "columns",
) -> TrialTable:
    """Read the trials and labels in `file`, and those condition columns in `by` that it has."""
    key = _read_trial_table(
        Path(file),
        by,
        *open_list(
            Path(file),
            has_scores=False,
            columns=columns,
            is_recording=is_recording,
            columns_parameter=columns_parameter,
        ),
    )
    if key.kinds is None:
        raise key.create_error(
            0,
            "expected <speaker> <recording> target|nontarget, but found no such label; "
            f"name other layouts with `{columns_parameter}`",
        )
    return key


def read_scores(
    file: str | Path, *, columns: str | None = None, by: Sequence[str] = (), label_source: LabelSource = "key"
) -> TrialTable:
    """Read the scores in `file`, and any speakers, recordings, labels, decisions and condition columns in `by`.

    If `label_source` is "true_speaker" and the file has no labels, a trial is a target if its speaker equals its true
    speaker, as in bob's score files.
    """
    layout, first_row, rows = open_list(Path(file), has_scores=True, columns=columns, label_source=label_source)
    if label_source != "true_speaker" or LABEL in layout.fields or not {SPEAKER, TRUE_SPEAKER} <= set(layout.fields):
        return _read_trial_table(Path(file), by, layout, first_row, rows)
    table = _read_trial_table(Path(file), [TRUE_SPEAKER.name, *by], layout, first_row, rows)
    assert table.speaker, "the layout has a speaker column"
    name = next(name for name in table.conditions if normalize_header(name) == normalize_header(TRUE_SPEAKER.name))
    true_speaker, speaker_codes = table.conditions[name], {name: code for code, name in enumerate(table.speaker.names)}
    true_codes = np.array([speaker_codes.get(name, -1) for name in true_speaker.names])[true_speaker.codes]
    if not (is_target := true_codes == table.speaker.codes).any():  # the column is rather the start of a path
        return table
    kinds = np.where(is_target, KINDS.index("target"), KINDS.index("nontarget")).astype(np.int8)
    return replace(table, kinds=kinds, has_derived_labels=True)


def _read_trial_table(file: Path, by: Sequence[str], layout: Layout, first_row: Row, rows: Iterator[Row]) -> TrialTable:
    by_names = {normalize_header(name): name for name in by}
    conditions = {
        by_names[name]: field
        for field in layout.fields
        if (name := normalize_header(field.name or field.role)) in by_names
    }
    conditions = {name: field for name, field in conditions.items() if field.role != "score"}
    fields = [
        field for field in dict.fromkeys(layout.fields) if field.role != "condition" or field in conditions.values()
    ]
    if not fields:
        raise first_row.create_error("found no trial")
    cells = _read_with_arrow(file, layout, fields, first_row) or _read_by_row(layout, fields, rows)

    def parse_column(field: Field, dtype: type) -> Any:
        column = cells.get(field)
        return column and np.array([PARSERS[field.role](text) for text in column.names], dtype)[column.codes]

    score_fields = [field for field in fields if field.role == "score"]
    accepted = parse_column(DECISION, bool) if len(score_fields) == 1 else None
    first_column = cells[fields[0]]
    return TrialTable(
        file,
        layout,
        first_row.line_number,
        len(first_column.codes if isinstance(first_column, Column) else first_column),
        cells.get(SPEAKER),
        _append_sides(cells[RECORDING], cells[SIDE]) if SIDE in cells else cells.get(RECORDING),
        parse_column(LABEL, np.int8),
        [
            SystemScores(field.name, cells[field], accepted)
            for field in sorted(score_fields, key=lambda field: bool(field.name))
        ],
        {name: cells[field] for name, field in conditions.items()},
    )


def _append_sides(recording: Column, side: Column) -> Column:
    """Append NIST's side to the recording names, as in "call:b", so that channels are distinct. Side A is implicit."""
    suffixes = side.rename_values("" if name.lower() == "a" else f":{name.lower()}" for name in side.names)
    if suffixes.names == [""]:
        return recording
    side_count = len(suffixes.names)
    unique_codes, codes = np.unique(recording.codes.astype(np.int64) * side_count + suffixes.codes, return_inverse=True)
    return Column(
        codes,
        [recording.names[code // side_count] + suffixes.names[code % side_count] for code in unique_codes.tolist()],
    )


def _read_by_row(layout: Layout, fields: list[Field], rows: Iterator[Row]) -> Cells:
    """The reference parser. It accepts irregular files, and gives the line number of an error."""
    scores = [(layout.fields.index(field), array("d")) for field in fields if field.role == "score"]
    texts = [(layout.fields.index(field), array("i"), dict[str, int]()) for field in fields if field.role != "score"]
    decimal_marks: dict[str, int] = {}
    for row in rows:
        cells = layout.split_row(row)
        try:
            for index, codes, codes_by_text in texts:
                if (text := cells[index]) not in codes_by_text:
                    PARSERS.get(layout.fields[index].role, len)(text)
                    codes_by_text[text] = len(codes_by_text)
                codes.append(codes_by_text[text])
            for index, values in scores:
                values.append(parse_score(text := cells[index]))
                if "." in text or "," in text:
                    decimal_marks.setdefault("." if "." in text else ",", row.line_number)
                if len(decimal_marks) > 1:
                    raise ValueError(f"{text!r} has a different decimal mark from line {min(decimal_marks.values())}")
        except ValueError as error:
            is_inferred_label = not layout.is_explicit and layout.fields[index] == LABEL
            hint = f"; name other layouts with `{layout.columns_parameter}`" if is_inferred_label else ""
            raise row.create_error(f"{error}{hint}") from None
    score_cells: Cells = {layout.fields[index]: np.array(values) for index, values in scores}
    return score_cells | {
        layout.fields[index]: Column(np.array(codes), list(codes_by_text)) for index, codes, codes_by_text in texts
    }


def _has_quotes(file: Path) -> bool:
    with file.open("rb") as stream:
        return any(b'"' in chunk for chunk in iter(lambda: stream.read(1 << 20), b""))


def _read_with_arrow(file: Path, layout: Layout, fields: list[Field], first_row: Row) -> Cells | None:
    """The fast parser. It returns the same as `_read_by_row`, or None if the file is irregular or invalid."""
    if not file.is_file():  # a pipe can be read only once
        return None
    names = {str(layout.fields.index(field)): field for field in fields}
    text_type, is_space_separated = pa.dictionary(pa.int32(), pa.string()), first_row.separator == SPACE
    types = {name: pa.float64() if field.role == "score" else text_type for name, field in names.items()}
    valid_text = re.compile(r'[^\s"\0]+' if is_space_separated else r'(?!\s)[^"\r\n\0]+(?<!\s)')
    cells: Cells = {}
    try:
        # Use a native file: Arrow's threads release a Python file late, which aborts an exiting process.
        with file.open(encoding="utf-8", newline="") as lines, pa.OSFile(os.fsencode(file)) as stream:
            stream.seek(sum(len(line.encode()) for line in islice(lines, first_row.line_number - 1)))
            table = pyarrow.csv.read_csv(
                stream,
                pyarrow.csv.ReadOptions(column_names=list(map(str, range(len(layout.fields)))), block_size=1 << 25),
                pyarrow.csv.ParseOptions(
                    delimiter=first_row.separator, quote_char=False if is_space_separated else '"'
                ),
                pyarrow.csv.ConvertOptions(column_types=types, include_columns=list(names), null_values=[]),
            )
            # Arrow merges the rows between two unbalanced quotation marks, even in a column that it skips.
            if (
                not is_space_separated
                and _has_quotes(file)
                and table.num_rows != sum(not line.isspace() for line in lines)
            ):
                return None
        for name, field in names.items():  # through DLPack, because `to_numpy` imports pandas
            column, table = table[name], table.drop_columns(name)
            if field.role == "score":
                cells[field] = np.concatenate([np.from_dlpack(chunk) for chunk in column.chunks])
                if np.isnan(cells[field]).any():
                    return None
                continue
            chunks = column.unify_dictionaries().chunks
            texts = chunks[0].dictionary.to_pylist()
            allow_empty = field.role == "condition" and not is_space_separated
            if not all(map(valid_text.fullmatch, filter(None, texts) if allow_empty else texts)):
                return None
            for text in texts if field.role in PARSERS else ():
                PARSERS[field.role](text)
            cells[field] = Column(np.concatenate([np.from_dlpack(chunk.indices) for chunk in chunks]), texts)
    except ValueError:  # Arrow's errors are ValueErrors too
        return None
    del column
    pa.default_memory_pool().release_unused()
    return cells
