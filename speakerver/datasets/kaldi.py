"""Read Kaldi data directories: wav.scp, segments, utt2spk, spk2gender and utt2dur."""

import math
from dataclasses import replace
from pathlib import Path

from speakerver.audio import MAX_CHANNELS
from speakerver.audio.clip import Clip
from speakerver.datasets.directories import resolve_listed_path
from speakerver.datasets.lists import SPACE, Row, parse_number, read_rows, read_table
from speakerver.datasets.locating import locate_rows
from speakerver.datasets.skipped import SkippedInputs

SEXES = {"f": "female", "female": "female", "m": "male", "male": "male"}
_CHANNELS = {"A": 1, "B": 2} | {str(number): number + 1 for number in range(MAX_CHANNELS)}


def is_data_directory(directory: Path) -> bool:
    return (directory / "wav.scp").is_file()


def read_utterances(directory: Path) -> dict[str, Clip]:
    """Return the clip of each utterance ID: from `segments` if that file exists, otherwise from wav.scp."""
    recordings = _read_wav_scp(directory)
    if not (directory / "segments").exists():
        return recordings
    utterances = {}
    for name, row in _read_rows_by_id(directory / "segments").items():
        if len(row.fields) not in (4, 5):
            raise row.create_error("expected <utterance> <recording> <start> <end> [<channel>]")
        if row.fields[1] not in recordings:
            raise row.create_error(f"the recording {row.fields[1]!r} is not in wav.scp")
        clip = parse_segment(row, recordings[row.fields[1]].path, *row.fields[2:4])
        utterances[name] = replace(clip, channel=_parse_channel(row)) if len(row.fields) == 5 else clip
    return utterances


def read_speakers(directory: Path) -> dict[str, list[Clip]]:
    utterances = read_utterances(directory)
    speakers: dict[str, list[Clip]] = {}
    for name, row in _read_rows_by_id(directory / "utt2spk").items():
        if name not in utterances:
            raise row.create_error(f"the utterance {name!r} is in neither wav.scp nor segments")
        speakers.setdefault(row.join_fields(1, len(row.fields)), []).append(utterances.pop(name))
    skipped = SkippedInputs()
    for name in utterances:
        skipped.add_input(name, f"no speaker in {directory / 'utt2spk'}")
    skipped.log_counts("utterance")
    return speakers


def read_sexes(file: Path) -> dict[str, str]:
    """Return "female" or "male" for each speaker in a spk2gender file."""
    sexes = {}
    for row in read_table(file)[1]:
        if len(row.fields) < 2 or row.fields[-1].lower() not in SEXES:
            raise row.create_error("expected <speaker> f|m")
        sexes[row.join_fields(0, len(row.fields) - 1)] = SEXES[row.fields[-1].lower()]
    return sexes


def read_durations(file: Path) -> dict[str, float]:
    """Return the duration in seconds of each recording in an utt2dur file."""
    seconds = {}
    for row in read_table(file)[1]:
        try:
            seconds[row.join_fields(0, len(row.fields) - 1)] = parse_number(row.fields[-1])
        except ValueError:
            raise row.create_error("expected <recording> <seconds>") from None
    return seconds


def parse_segment(row: Row, path: Path, start: str, end: str) -> Clip:
    """Return the clip of `path` from `start` to `end` seconds. An empty `start` is 0; an empty `end`, or -1, is EOF."""
    try:
        start_seconds, end_seconds = parse_number(start or "0"), parse_number(end or "-1")
    except ValueError:
        raise row.create_error(f"start and end must be seconds, as in 1.5, not {start!r} and {end!r}") from None
    if not 0 <= start_seconds < (math.inf if end_seconds == -1 else end_seconds):
        raise row.create_error(f"a segment cannot run from {start} s to {end} s")
    return Clip(path, start_seconds, None if end_seconds in (-1, math.inf) else end_seconds)


def _read_wav_scp(directory: Path) -> dict[str, Clip]:
    locations, rows = {}, {}
    for name, row in _read_rows_by_id(directory / "wav.scp", SPACE).items():
        location = row.join_fields(1, len(row.fields))
        if location.endswith("|") or location == "-":
            raise row.create_error("a piped command is never run; convert the audio and list the file's path instead")
        # Kaldi recipes write paths relative to their working directory.
        if not resolve_listed_path(directory, location).path.exists() and Path(location).exists():
            location = str(Path(location).absolute())
        locations[name], rows[location] = location, row
    clips = locate_rows(rows, directory)
    return {name: clips[location] for name, location in locations.items()}


def _parse_channel(segment: Row) -> int:
    """Return a segment's 1-based channel. Kaldi's channels are 0-based, and NIST's are the letters A and B."""
    text = segment.fields[4].upper()
    if text not in _CHANNELS:
        raise segment.create_error(
            f"the channel must be 0 (left), 1 (right) or up to 7, or A or B, not {segment.fields[4]!r}"
        )
    return _CHANNELS[text]


def _read_rows_by_id(file: Path, separator: str | None = None) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    for row in read_rows(file, separator):
        if len(row.fields) < 2:
            raise row.create_error(f"expected a value after {row.fields[0]!r}")
        if (first_row := rows.setdefault(row.fields[0], row)) is not row:
            raise row.create_error(f"{row.fields[0]!r} is already on line {first_row.line_number}")
    return rows
