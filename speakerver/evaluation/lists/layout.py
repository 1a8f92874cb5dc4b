"""Determine the column layout of a trial list or score file, from `columns`, from its header, or from its values."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import Literal, NamedTuple

from speakerver.datasets.lists import (
    NUMBER,
    SAMPLE_LINES,
    SPACE,
    Row,
    get_column_kind,
    has_audio_suffix,
    normalize_header,
    read_rows,
    read_table,
)
from speakerver.datasets.skipped import SkippedInputs
from speakerver.errors import InputError
from speakerver.evaluation.lists.cells import get_label_kind
from speakerver.evaluation.lists.records import DECISIONS

_ROLES = ("speaker", "recording", "side", "label", "score", "decision")
# The source of the labels of a score file that has no label column: a key, its true speakers, or the file as a whole.
type LabelSource = Literal["key", "true_speaker", "file"]
type _Predicate = Callable[[str], object]
_ATTACK = re.compile(r"bonafide|A\d\d")  # ASVspoof's attack ID


class Field(NamedTuple):
    """A column. Its role is "condition" if it has no other. `name` names the condition, or a score column's system."""

    role: str  # one of _ROLES, or "condition"
    name: str = ""


SPEAKER, RECORDING, SIDE, LABEL, SCORE, DECISION = map(Field, _ROLES)
IGNORED, ATTACK = Field("condition"), Field("condition", "attack")
TRUE_SPEAKER = Field("condition", "true_speaker")


@dataclass(frozen=True)
class Layout:
    """The columns of a list. `is_pair_list` means that the speaker column contains enrollment recordings."""

    fields: tuple[Field, ...]
    is_pair_list: bool = False
    is_explicit: bool = False  # from a header or `columns`; rows may then omit trailing cells
    columns_parameter: str = "columns"  # the parameter that names this list's columns, for error messages

    @property
    def conditions(self) -> list[str]:
        return [field.name for field in self.fields if field.role == "condition" and field.name]

    def split_row(self, row: Row) -> list[str]:
        """Return the text of each field in `row`. In a space-separated list, surplus words belong to a path."""
        cells = row.fields
        surplus = len(cells) - len(self.fields)
        if surplus > 0 and row.separator == SPACE and RECORDING in self.fields:
            cells = self._rejoin_paths(row, surplus)
        elif surplus < 0 and self.is_explicit:
            cells = cells + [""] * -surplus
        if len(cells) != len(self.fields) or (
            not all(cells)
            and any(not cell and field.role in _ROLES for cell, field in zip(cells, self.fields, strict=True))
        ):
            expected = " ".join(f"<{field.name or field.role}>" for field in self.fields if field.role in _ROLES)
            hint = "" if self.is_explicit else f"; name other layouts with `{self.columns_parameter}`"
            raise row.create_error(f"expected {expected}, found {row.line.strip()[:200]!r}{hint}")
        return cells

    def _rejoin_paths(self, row: Row, surplus: int) -> list[str]:
        speaker_index, recording_index = self.fields.index(SPEAKER), self.fields.index(RECORDING)
        widths = [1] * len(self.fields)
        if self.is_pair_list and speaker_index < recording_index:
            widths[speaker_index] += next(
                (index for index in range(surplus + 1) if has_audio_suffix(row.fields[speaker_index + index])), 0
            )
        widths[recording_index] += surplus + 1 - widths[speaker_index]
        cells, start = [], 0
        for width in widths:
            cells.append(row.join_fields(start, start + width))
            start += width
        if any(map(has_audio_suffix, cells[recording_index].split()[:-1])):
            raise row.create_error(
                f"unexpected text after the recording in {cells[recording_index]!r}; use `{self.columns_parameter}`"
            )
        return cells


def open_list(
    file: Path,
    *,
    has_scores: bool,
    columns: str | None = None,
    is_recording: Callable[[str], bool] | None = None,
    columns_parameter: str = "columns",
    label_source: LabelSource = "key",
) -> tuple[Layout, Row, Iterator[Row]]:
    """Return the layout of `file`, its first trial row, and an iterator over all its trial rows.

    `columns` is a comma-separated list of column names, which errors call `columns_parameter`. `is_recording` tells
    whether a name is an existing recording. It and `label_source` resolve ambiguous layouts.
    """
    header, rows = read_table(file)
    sample = _Sample(islice(rows, SAMPLE_LINES))
    if not header and len(sample) > 1 and _is_header(sample[0], _Sample(sample[1:]), has_columns=columns is not None):
        header = sample.pop(0)
        if not any(map(get_column_kind, header.fields)):  # it may also be a malformed trial
            skipped = SkippedInputs()
            skipped.add_input(repr(header.line[:200]), f"read as the header of {file}")
            skipped.log_counts("line")
    if not sample:
        raise InputError(f"{file} has no trials")
    if columns is not None:
        layout = _parse_layout(
            re.split(r"\s*,\s*", columns.strip()),
            sample,
            has_scores,
            columns_parameter,
            lambda message: InputError(f"{file}: {message}"),
        )
    elif header:
        layout = _parse_layout(header.fields, sample, has_scores, columns_parameter, header.create_error)
    elif label_source == "file":
        layout = _infer_class_layout(sample)
    else:
        layout = _infer_layout(sample, has_scores, is_recording)
        if label_source == "true_speaker":
            layout = _infer_bob_layout(sample, layout) or layout
    return replace(layout, columns_parameter=columns_parameter), sample[0], chain(sample, rows)


class _Sample(list[Row]):
    """The first rows of a list, from which its layout is inferred."""

    def is_true_of_most_rows(self, predicate: Callable[[list[str]], object]) -> bool:
        return 2 * sum(bool(predicate(row.fields)) for row in self) > len(self)

    def is_true_of_column(self, index: int, predicate: _Predicate) -> bool:
        """Return whether `predicate` is true of the cell at `index`, which may be negative, in most rows."""
        return self.is_true_of_most_rows(lambda cells: -len(cells) <= index < len(cells) and predicate(cells[index]))


def _is_header(first: Row, later_rows: _Sample, *, has_columns: bool) -> bool:
    """Return whether `first` is a header with too few known names for `read_table`, such as `label,ours,baseline`."""

    def is_value(text: str) -> bool:
        return bool(NUMBER.fullmatch(text)) or has_audio_suffix(text)

    if any(map(is_value, first.fields)):
        return False
    if has_columns and not any(map(get_label_kind, first.fields)):
        return any(
            later_rows.is_true_of_column(index, lambda text: is_value(text) or get_label_kind(text))
            for index in range(len(later_rows[0].fields))
        )
    has_value_column = any(get_column_kind(name) in ("label", "score") for name in first.fields)
    return has_value_column and any(map(NUMBER.fullmatch, later_rows[0].fields))


def _parse_layout(
    names: Sequence[str],
    sample: _Sample,
    has_scores: bool,
    columns_parameter: str,
    create_error: Callable[[str], InputError],
) -> Layout:
    fields: list[Field] = []
    for name in names:
        role = {"first": "speaker", "second": "recording"}.get(kind := get_column_kind(name), kind)
        has_role = role in _ROLES and Field(role) not in fields and (has_scores or role not in ("score", "decision"))
        fields.append(Field(role) if has_role else Field("condition", name if normalize_header(name) else ""))
    if has_scores:
        for index in _find_score_columns(fields, sample):
            fields[index] = Field("score", names[index].removeprefix("score:"))
    roles = {field.role for field in fields}
    needs_ids = "side" in roles or not roles & {"label", "score"}  # otherwise, trial IDs are optional
    required_roles = ({"speaker", "recording"} if needs_ids else set()) | ({"score"} if has_scores else set())
    if missing_roles := required_roles - roles:
        raise create_error(
            f"no column is named {' or '.join(map(repr, sorted(missing_roles)))}; name them with `{columns_parameter}`"
        )
    if not {"speaker", "recording"} <= roles:  # either alone identifies no trial
        fields = [Field("condition", field.role) if field in (SPEAKER, RECORDING) else field for field in fields]
    is_pair_list = SPEAKER in fields and (
        get_column_kind(names[fields.index(SPEAKER)]) == "first"
        or sample.is_true_of_column(fields.index(SPEAKER), has_audio_suffix)
    )
    return Layout(tuple(fields), is_pair_list, is_explicit=True)


def _find_score_columns(fields: list[Field], sample: _Sample) -> list[int]:
    """Return the indices of additional score columns: those named like scores or, without any, all numeric columns."""
    numeric_indices = [
        index for index, field in enumerate(fields) if field.name and sample.is_true_of_column(index, NUMBER.fullmatch)
    ]
    score_indices = [index for index in numeric_indices if re.search("score|llr", fields[index].name, re.IGNORECASE)]
    if score_indices or SCORE in fields:
        return score_indices
    # An integer column is more likely an index, a fold or an age.
    return [
        index
        for index in numeric_indices
        if not all(row.fields[index : index + 1] and row.fields[index].isdigit() for row in sample)
    ] or numeric_indices


def _infer_layout(sample: _Sample, has_scores: bool, is_recording: Callable[[str], bool] | None) -> Layout:
    if fields := _infer_fields_without_ids(sample, has_scores):
        return Layout(fields)
    tail = _infer_trailing_fields(sample, has_scores)
    head: tuple[Field, ...] = ()
    if has_scores and SCORE not in tail:
        if sample.is_true_of_most_rows(lambda cells: len(cells) > 2 and NUMBER.fullmatch(cells[0])):
            head = (SCORE,)
        else:
            tail = (SCORE, *tail)  # the first row then raises an error for its missing score
    elif LABEL not in tail and _has_leading_label(sample, len(tail), is_recording):
        head = (LABEL,)
    has_two_paths = sample.is_true_of_most_rows(lambda cells: sum(map(has_audio_suffix, cells)) > 1)
    is_pair_list = has_two_paths or sample.is_true_of_column(len(head), has_audio_suffix)
    # Both recordings of a pair may be given as Kaldi utterance IDs.
    if head == (LABEL,) and is_recording and not is_pair_list and not sample.is_true_of_column(-1, has_audio_suffix):
        is_pair_list = is_recording(sample[0].fields[1])
    return Layout((*head, SPEAKER, RECORDING, *tail), is_pair_list)


def _infer_class_layout(sample: _Sample) -> Layout:
    """Return the layout of a file with the scores of one class. As in pyeer, the score is the last column."""
    first = sample[0]
    if first.separator == "," and all(re.fullmatch(r"[-+]?\d+(,\d+)?", row.line.strip()) for row in sample):
        raise first.create_error(
            f"{first.line.strip()!r} may be one score or two columns; write decimal points, or use `columns`"
        )
    return Layout((*[IGNORED] * (len(first.fields) - 1), SCORE))


def _infer_bob_layout(sample: _Sample, default: Layout) -> Layout | None:
    """Return bob's layout, `<claimed id> [<model>] <true id> <probe> <score>`, unless `default` has labels."""
    field_counts = {len(row.fields) for row in sample}
    if field_counts not in ({4}, {5}) or default.fields[-1] != SCORE:
        return None
    if LABEL in default.fields and not (default.fields[0] == LABEL and _has_numeric_speaker_ids(sample)):
        return None
    return Layout((SPEAKER, *[IGNORED] * (field_counts.pop() - 4), TRUE_SPEAKER, RECORDING, SCORE))


def _has_numeric_speaker_ids(sample: _Sample) -> bool:
    """Return whether a first column that starts with 0 or 1, like a label, has other integers later in the file."""
    if not all(row.fields[0].isdecimal() and row.fields[-3].isdecimal() for row in sample):
        return False
    file = sample[0].file
    rows = read_rows(file) if file.is_file() and len({row.fields[0] for row in sample}) == 1 else sample
    return any(row.fields[0].isdecimal() and row.fields[0] not in ("0", "1") for row in rows)


def _infer_fields_without_ids(sample: _Sample, has_scores: bool) -> tuple[Field, ...]:
    """Return the fields of a list without speaker and recording columns, or () for any other list."""
    predicates: dict[Field, _Predicate] = {SCORE: NUMBER.fullmatch, LABEL: get_label_kind, ATTACK: _ATTACK.fullmatch}
    forms = [(SCORE, LABEL), (LABEL, SCORE), (ATTACK, LABEL, SCORE), (SCORE,)] if has_scores else [(LABEL,)]

    def has_form(form: tuple[Field, ...], cells: list[str]) -> bool:
        return len(cells) == len(form) and all(predicates[field](text) for field, text in zip(form, cells, strict=True))

    return next((form for form in forms if sample.is_true_of_most_rows(partial(has_form, form))), ())


def _infer_trailing_fields(sample: _Sample, has_scores: bool) -> tuple[Field, ...]:
    """Return the fields that follow the speaker and the recording, inferred from right to left."""
    predicates: dict[Field, _Predicate] = {LABEL: get_label_kind}
    if has_scores:
        predicates |= {DECISION: lambda text: text.lower() in DECISIONS, SCORE: NUMBER.fullmatch}
    tail: tuple[Field, ...] = ()

    def is_true_before_tail(predicate: _Predicate) -> bool:
        return sample.is_true_of_most_rows(
            lambda cells: len(cells) > 2 + len(tail) and predicate(cells[-1 - len(tail)])
        )

    if has_scores and (statistic_count := _count_numbers_after_label(sample[0].fields)):
        tail = (IGNORED,) * statistic_count
    while field := next(
        (field for field, predicate in predicates.items() if field not in tail and is_true_before_tail(predicate)), None
    ):
        tail = (field, *tail)
    if (
        has_scores
        and SCORE not in tail
        and tail[:1] == (LABEL,)
        and sample.is_true_of_column(-len(tail), NUMBER.fullmatch)
    ):
        return (SCORE, *tail[1:])  # scores of 0 and 1, which also parse as labels
    return (ATTACK, *tail) if LABEL in tail and is_true_before_tail(_ATTACK.fullmatch) else tail


def _count_numbers_after_label(cells: list[str]) -> int:
    """Count the numbers after `<score> <label>`, where WeSpeaker writes its score normalization statistics."""
    count = next((index for index, text in enumerate(reversed(cells)) if not NUMBER.fullmatch(text)), 0)
    if len(cells) > count + 3 and get_label_kind(cells[-count - 1]) and NUMBER.fullmatch(cells[-count - 2]):
        return count
    return 0


def _has_leading_label(sample: _Sample, trailing_count: int, is_recording: Callable[[str], bool] | None) -> bool:
    """Return True for `1 a.wav b.wav` and `1 ann b.wav`, and False for speaker "1" with recording `my take.wav`."""
    if not sample.is_true_of_most_rows(lambda cells: len(cells) > 2 + trailing_count and get_label_kind(cells[0])):
        return False
    first = sample[0]
    return not (is_recording and is_recording(first.join_fields(1, len(first.fields) - trailing_count)))
