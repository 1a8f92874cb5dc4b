"""Parse list files whose fields are separated by spaces, tabs, commas or semicolons, with or without a header."""

import csv
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, pairwise
from pathlib import Path

from speakerver.datasets.directories import AUDIO_SUFFIXES
from speakerver.errors import InputError

type NumberedLine = tuple[int, str]

SPACE = " "
SEPARATORS = "\t;,|"  # in order of precedence: a list with semicolons may also have decimal commas
SAMPLE_LINES = 50
TITLE_LINES = 5
NUMBER = re.compile(r"[-+−]?((\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)

# The header names of each kind of column, as `normalize_header` returns them.
_COLUMN_NAMES = {
    "speaker": "speaker speakerid speakername spk spkid name model modelid claim claimedspeaker clientid "
    "enroll enrol enrollid enrollment enrolment",
    "recording": "recording recordingid path file filename filepath wav wavpath audio audiofile audiopath "
    "test testid segment segmentid utt uttid utterance "
    "testfile testpath testwav",
    # The two recordings of a pair.
    "first": "file1 path1 wav1 audio1 utt1 utterance1 recording1 enrollfile enrollpath enrollwav",
    "second": "file2 path2 wav2 audio2 utt2 utterance2 recording2",
    "label": "label key target targettype istarget truth type",
    "score": "score scores llr",
    "decision": "decision",
    "side": "side channel",
    "text": "text words transcript transcription sentence prompt digits digitstring",
    "start": "start begin",
    "end": "end stop",
    "sex": "sex gender",
}
_COLUMN_KINDS = {name: kind for kind, names in _COLUMN_NAMES.items() for name in names.split()}
_QUOTED_OR_DECIMAL = re.compile(r'"[^"]*"|(?<= )[-+]?\d+,\d+(?!\S)|^[-+]?\d+,\d+(?= )')
_QUOTED_FIELD = re.compile(r'"((?:[^"]|"")*)"')
_WORD = re.compile(r'"((?:[^"]|"")*)"(?!\S)|\S+')


@dataclass(frozen=True, slots=True)
class Row:
    """A line of a list file, split into fields. `line_number` is its 1-based line number."""

    file: Path
    line_number: int
    line: str
    separator: str
    fields: list[str]

    def create_error(self, message: str) -> InputError:
        return InputError(f"{self.file}, line {self.line_number}: {message}")

    def join_fields(self, start: int, stop: int) -> str:
        """Return the original text of `fields[start:stop]`, such as a path with spaces or a sentence."""
        if stop - start <= 1 or self.separator != SPACE:
            return self.separator.join(self.fields[start:stop])
        words = list(_WORD.finditer(self.line))
        return self.line[words[start].start() : words[stop - 1].end()]

    def parse_header(self) -> dict[str, int]:
        """Return the index of each known kind of column, or an empty dictionary if this row is not a header."""
        columns: dict[str, int] = {}
        for index, field in enumerate(self.fields):
            if kind := get_column_kind(field):
                columns.setdefault(kind, index)
        if not ("first" in columns and {"second", "recording"} & columns.keys()):  # `speaker utt1 target` is a trial
            columns = {kind: index for kind, index in columns.items() if kind not in ("first", "second")}
        # `test a.wav target` is not a header, but a trial of a speaker named "test".
        is_data = any(has_audio_suffix(field) or NUMBER.fullmatch(field) for field in self.fields)
        is_data = is_data or "nontarget" in self.fields
        return columns if len(columns) >= 2 + ("target" in self.fields) and not is_data else {}


def read_rows(file: Path, separator: str | None = None) -> Iterator[Row]:
    """Yield the non-empty rows of `file`. By default, `separator` is detected from the first `SAMPLE_LINES` lines."""
    return split_lines(file, read_lines(file), separator)


def split_lines(file: Path, lines: Iterator[NumberedLine], separator: str | None = None) -> Iterator[Row]:
    """Like `read_rows`, for the `lines` that `read_lines(file)` yields."""
    sample = list(islice(lines, SAMPLE_LINES))
    separator = separator or _detect_separator([line for _, line in sample])
    unquoted_lines = (_QUOTED_FIELD.sub("", line) for _, line in sample)
    column_count = next((line.count(separator) + 1 for line in unquoted_lines if separator in line), 1)
    # Each line is paired with its successor, which decides whether a quoted field continues.
    line_pairs = pairwise(chain(sample, lines, [(0, "")]))
    for (number, line), (_, next_line) in line_pairs:
        if '"' not in line:
            fields = line.split() if separator == SPACE else [field.strip() for field in line.split(separator)]
        elif separator == SPACE:
            fields = [_unquote_field(word[0]) for word in _WORD.finditer(line)]
        elif separator == "\t" and _is_complete_tsv_row(line, next_line, column_count):
            fields = [_unquote_field(field.strip()).strip() for field in line.split(separator)]
        else:
            row = Row(file, number, line, separator, [])
            fields = _parse_csv_record(row, (numbered_line for numbered_line, _ in line_pairs), column_count)
        while fields and not fields[-1]:  # spreadsheets pad rows with empty cells
            fields.pop()
        if fields:
            yield Row(file, number, line, separator, fields)


def read_table(file: Path) -> tuple[Row | None, Iterator[Row]]:
    """Return the header row of `file` or None, and its data rows."""
    return split_header(read_rows(file))


def split_header(rows: Iterator[Row]) -> tuple[Row | None, Iterator[Row]]:
    """Return the header row or None, and the data rows. Skips single-field title rows above the header."""
    first_rows = list(islice(rows, TITLE_LINES + 1))
    for index, row in enumerate(first_rows):
        if row.parse_header():
            return row, chain(first_rows[index + 1 :], rows)
        if len(row.fields) > 1 and not row.line.startswith("#"):
            break
    return None, chain(first_rows, rows)


def normalize_header(header: str) -> str:
    """Return `header` in lowercase, without spaces or punctuation."""
    return re.sub(r"[\W_]", "", header).lower()


def get_column_kind(header: str) -> str:
    """Return the kind of the column named `header`, or "" for an unknown name."""
    return _COLUMN_KINDS.get(normalize_header(header), "")


def parse_number(text: str) -> float:
    """Parse a float, accepting a decimal comma and a Unicode minus sign. Raises `ValueError` for NaN."""
    if not NUMBER.fullmatch(text) or "nan" in text.lower():
        raise ValueError(f"{text!r} is not a number")
    return float(text.replace(",", ".").replace("−", "-"))


def has_audio_suffix(field: str) -> bool:
    return field[field.rfind(".") :].lower() in AUDIO_SUFFIXES


def read_lines(file: Path) -> Iterator[NumberedLine]:
    """Yield each non-blank line of `file` with its 1-based line number."""
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                if "\0" in line:
                    raise UnicodeError
                if not line.isspace():
                    yield number, line.rstrip("\n")
    except UnicodeError:
        raise InputError(f"{file} is not UTF-8 text; save it as UTF-8 (in a spreadsheet, 'CSV UTF-8')") from None
    except OSError as error:
        raise InputError(f"cannot read {file}: {error.strerror}") from None


def _detect_separator(sample: list[str]) -> str:
    stripped_lines = [_QUOTED_OR_DECIMAL.sub("", line).strip() for line in sample]
    for separator in SEPARATORS:
        if 2 * sum(_is_field_separator(separator, line) for line in stripped_lines) > len(sample):
            return separator
    return SPACE


def _is_field_separator(separator: str, line: str) -> bool:
    """Return whether `separator` delimits the first field. In `a.wav one, two`, a space does and the comma does not."""
    first_field, delimiter, _ = line.partition(separator)
    return bool(delimiter) and not any(map(has_audio_suffix, first_field.split()[:-1]))


def _unquote_field(field: str) -> str:
    return match[1].replace('""', '"') if (match := _QUOTED_FIELD.fullmatch(field)) else field


def _is_complete_tsv_row(line: str, next_line: str, column_count: int) -> bool:
    """Return whether no quoted field in `line` contains a tab or a line break. Common Voice's quotes are literals."""
    if line.count('"') % 2 == 0:
        return line.count("\t") + 1 == column_count
    return not next_line or _are_separate_rows(line, next_line, "\t", column_count)


def _are_separate_rows(line: str, later_line: str, separator: str, column_count: int) -> bool:
    """Return whether both lines have an audio path in the same column or, without any, `column_count` fields."""
    fields, later_fields = ([field.strip(' "') for field in text.split(separator)] for text in (line, later_line))
    path_indices = [index for index, field in enumerate(fields) if has_audio_suffix(field)]
    if any(index < len(later_fields) and has_audio_suffix(later_fields[index]) for index in path_indices):
        return True
    # Only tabs are counted beside a path, since the second line of a quoted sentence may well contain commas.
    return (separator == "\t" or not path_indices) and min(len(fields), len(later_fields)) >= column_count > 1


def _parse_csv_record(row: Row, later_lines: Iterable[NumberedLine], column_count: int) -> list[str]:
    """Return the fields of the record that starts at `row.line`. A quoted field may span lines, but not other rows."""
    has_open_quote = row.line.count('"') % 2 == 1

    def generate_lines() -> Iterator[str]:
        yield row.line + "\n"
        for number, line in later_lines if has_open_quote else ():
            if _are_separate_rows(row.line, line, row.separator, column_count):
                raise csv.Error(f"its quotation mark is not closed before the row on line {number}")
            yield line + "\n"

    reader = csv.reader(generate_lines(), delimiter=row.separator, skipinitialspace=True, strict=has_open_quote)
    try:
        return [field.strip() for field in next(reader)]
    except csv.Error as error:
        raise row.create_error(f"a quoted field is malformed ({error})") from None
