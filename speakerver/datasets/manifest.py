"""Read manifests: a row per recording, with its speaker and optionally its transcript, times and speaker's sex.

A manifest is a table with a header, JSON Lines as in NeMo, or lines of `<speaker> <path>` as in sherpa-onnx.
"""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import chain, islice, zip_longest
from pathlib import Path

from speakerver.audio.clip import Clip
from speakerver.datasets.directories import canonicalize_clip, is_audio_file, resolve_listed_path
from speakerver.datasets.lists import (
    SPACE,
    NumberedLine,
    Row,
    get_column_kind,
    has_audio_suffix,
    normalize_header,
    read_lines,
    split_header,
    split_lines,
)
from speakerver.datasets.locating import locate_rows
from speakerver.datasets.segments import parse_segments
from speakerver.errors import InputError

type _Record = tuple[Row, dict[str, str]]  # a row, and its cells by column name

_NEMO_PLACEHOLDER_LABELS = ("infer", "UNK")


@dataclass(frozen=True)
class ManifestEntry:
    speaker: str
    clip: Clip
    text: str
    sex: str
    cells: dict[str, str]  # all fields of the row, by header name


def read_manifest(file: Path) -> list[ManifestEntry]:
    records = _read_records(file)
    names = list(dict.fromkeys(name for _, cells in records for name in cells))
    # In reverse, so that the first column of each kind takes precedence.
    names_by_kind = {get_column_kind(name): name for name in reversed(names)}
    normalized_names = {normalize_header(name): name for name in reversed(names)}
    speaker_column, path_column = (names_by_kind.get(kind) for kind in ("speaker", "recording"))
    speakers, locations = [], []
    for row, cells in records:
        cells.update({name: "" for name in names if name not in cells})
        if not (speaker_column and path_column and cells[speaker_column] and cells[path_column]):
            raise row.create_error("the speaker or the path is missing")
        speakers.append(cells[speaker_column])
        locations.append(cells[path_column])
    files = locate_rows({location: row for location, (row, _) in zip(locations, records, strict=True)}, file.parent)
    clips = parse_segments(
        [(row, {key: cells[name] for key, name in normalized_names.items()}) for row, cells in records],
        [files[location].path for location in locations],
    )
    entries = []
    line_numbers: dict[Clip, int] = {}
    for (row, cells), speaker, location, clip in zip(records, speakers, locations, clips, strict=True):
        if (first_line := line_numbers.setdefault(canonicalize_clip(clip), row.line_number)) != row.line_number:
            raise row.create_error(f"{location} is already on line {first_line}")
        text, sex = (cells[names_by_kind[kind]] if kind in names_by_kind else "" for kind in ("text", "sex"))
        entries.append(ManifestEntry(speaker, clip, text, sex, cells))
    return entries


def is_json_lines(file: Path) -> bool:
    """Return whether `file` starts with a JSON object. False for a pipe, which can be read only once."""
    return file.is_file() and _starts_with_json(list(islice(read_lines(file), 1)))


def _starts_with_json(lines: list[NumberedLine]) -> bool:
    return bool(lines) and lines[0][1].lstrip().startswith("{")


def _read_records(file: Path) -> list[_Record]:
    lines = read_lines(file)
    first_lines = list(islice(lines, 1))
    lines = chain(first_lines, lines)
    if _starts_with_json(first_lines):
        return [_parse_json_record(Row(file, number, line, SPACE, [])) for number, line in lines]
    header, rows = split_header(split_lines(file, lines))
    if header and {"speaker", "recording"} <= header.parse_header().keys():
        return list(_parse_table_records(header, rows))
    all_rows = [] if header else list(rows)
    # The first column of Kaldi's wav.scp is not a speaker.
    if not all_rows or file.suffix == ".scp" or not _is_speaker_and_path(all_rows[0], require_audio=True):
        raise InputError(
            f"{file} is not a manifest: it needs a header with the columns 'speaker' and 'path', "
            "lines of <speaker> <path>, or JSON Lines with 'audio_filepath' and 'label'"
        )
    for row in all_rows:
        if not _is_speaker_and_path(row, require_audio=False):
            raise row.create_error(f"expected <speaker> <path>, found {row.line.strip()[:200]!r}")
    return [(row, {"speaker": row.fields[0], "path": row.join_fields(1, len(row.fields))}) for row in all_rows]


def _parse_table_records(header: Row, rows: Iterable[Row]) -> Iterator[_Record]:
    for row in rows:
        if len(row.fields) > len(header.fields):
            raise row.create_error(
                f"{len(row.fields)} fields, but the header has {len(header.fields)}; quote any separator"
            )
        cells: dict[str, str] = {}
        for name, text in zip_longest(header.fields, row.fields, fillvalue=""):
            cells.setdefault(name, text)
        yield row, cells


def _is_speaker_and_path(row: Row, *, require_audio: bool) -> bool:
    """Return whether `row` is a name and a path, as opposed to a trial, a pair of recordings or a transcript."""
    if len(row.fields) < 2 or (len(row.fields) > 2 and row.separator != SPACE):
        return False
    if any(map(has_audio_suffix, row.fields[:-1])):
        return False
    location = row.join_fields(1, len(row.fields))
    return (
        not require_audio
        or has_audio_suffix(location)
        or is_audio_file(resolve_listed_path(row.file.parent, location).path)
    )


def _parse_json_record(row: Row) -> _Record:
    try:
        # Numbers stay text, so that the label 7.10 is not changed to 7.1.
        values = json.loads(row.line, parse_float=str, parse_int=str, parse_constant=str)
    except (ValueError, RecursionError) as error:
        raise row.create_error(f"expected one JSON object per line ({getattr(error, 'msg', error)})") from None
    if not isinstance(values, dict):
        raise row.create_error("expected one JSON object per line")
    cells = {name: str(value) for name, value in values.items() if isinstance(value, str | bool)}
    if "label" in cells and not cells.keys() & {"speaker", "speaker_id"}:
        if cells["label"] in _NEMO_PLACEHOLDER_LABELS:
            raise row.create_error(f"the label {cells['label']!r} is NeMo's placeholder, not a speaker")
        cells = {"speaker": cells.pop("label"), **cells}
    if "audio_filepath" in cells:
        cells = {"path": cells.pop("audio_filepath"), **cells}
    for name in ("offset", "duration"):
        if name not in cells and values.get(name) is not None:
            raise row.create_error(f"{name!r} must be a number of seconds")
    return row, {"offset": "", **cells}  # NeMo applies `duration` without `offset` too
