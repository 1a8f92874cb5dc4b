"""Convert the time columns of a manifest, in seconds, milliseconds or sample indices, to clips."""

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from speakerver.audio import SAMPLE_RATE
from speakerver.audio.clip import Clip
from speakerver.datasets.directories import is_decodable
from speakerver.datasets.kaldi import parse_segment
from speakerver.datasets.lists import NUMBER, Row, parse_number
from speakerver.errors import InputError

type Cells = Mapping[str, str]  # by column name, as `normalize_header` returns it

# The unit that each suffix of a column name states, as in start_ms. The first one that a manifest has is used.
_UNITS = {
    **dict.fromkeys(("", "time", "s", "sec", "seconds"), "seconds"),
    "ms": "milliseconds",
    **dict.fromkeys(("sample", "samples"), "samples"),
}
_TIMECODE = re.compile(r"(0?0:\d\d|\d\d?):\d\d([.,]\d+)?")  # below one hour, so HH:MM:SS is not a time of day


def parse_segments(rows: Sequence[tuple[Row, Cells]], paths: Sequence[Path]) -> list[Clip]:
    """Return the clip that each of `rows` selects from its entry in `paths`."""
    cells_by_row = [cells for _, cells in rows]
    start_column, start_unit = _find_column(cells_by_row, ("start", "begin", "offset"))
    end_column, end_unit = _find_column(cells_by_row, ("end", "stop"))
    # A duration without a start only describes the file.
    has_duration = bool(start_column and not end_column)
    if has_duration:
        end_column, end_unit = _find_column(cells_by_row, ("duration",))
    elif (start_column, end_column) == ("start", "stop") and _has_sample_indices(cells_by_row):
        start_unit = end_unit = "samples"
    read_sample_rate = functools.cache(_read_sample_rate)

    def convert_to_seconds(row: Row, path: Path, text: str, unit: str) -> str:
        if unit == "seconds" or text in ("", "-1"):
            return text
        if not (units_per_second := 1000 if unit == "milliseconds" else read_sample_rate(path)):
            raise row.create_error(f"sample indices need a WAV, FLAC, Ogg or MP3 file, not {path}; give seconds")
        return str(parse_number(text) / units_per_second)

    clips = []
    for (row, cells), path in zip(rows, paths, strict=True):
        start = convert_to_seconds(row, path, cells.get(start_column, ""), start_unit)
        end = convert_to_seconds(row, path, cells.get(end_column, ""), end_unit)
        clip = parse_segment(row, path, start, "" if has_duration else end)
        if has_duration and end:
            if not _is_number(end) or parse_number(end) < 0:
                raise row.create_error(f"the duration must be a non-negative number of seconds, not {end!r}")
            if duration := parse_number(end):  # in NeMo, 0 means up to the end
                clip = replace(clip, end=round(clip.start + duration, 9))
        clips.append(clip)
    return clips


def _find_column(cells_by_row: Sequence[Cells], prefixes: Sequence[str]) -> tuple[str, str]:
    """Return the name and the unit of the first column that is named by one of `prefixes`, or "" without any."""
    names = {name for cells in cells_by_row for name in cells}
    for suffix, unit in _UNITS.items():
        for name in (prefix + suffix for prefix in prefixes):
            if name not in names:
                continue
            # A column such as start_time may instead hold the date of the call.
            if not suffix or all(_is_number(cells.get(name) or "0") for cells in cells_by_row):
                return name, unit
            texts = [cells[name] for cells in cells_by_row if cells.get(name)]
            if all(map(_TIMECODE.fullmatch, texts)) and any(text.startswith(("0:", "00:")) for text in texts):
                raise InputError(f"the manifest has timecodes such as {texts[0]!r}; give times in seconds")
    return "", "seconds"


def _has_sample_indices(cells_by_row: Sequence[Cells]) -> bool:
    """Return whether the columns are SpeechBrain's, and `start` and `stop` cannot be seconds or milliseconds.

    SpeechBrain's `duration` is in seconds, and is that of the segment or of the whole recording.
    """
    if not all(
        cells.keys() >= {"id", "start", "stop", "duration"}
        and (cells["start"] + cells["stop"]).isdecimal()
        and _is_number(cells["duration"])
        for cells in cells_by_row
    ):
        return False
    spans = [
        (int(cells["stop"] or 0) - int(cells["start"] or 0), parse_number(cells["duration"])) for cells in cells_by_row
    ]
    return any(span > 2 * duration + 1 for span, duration in spans) and not all(
        abs(span - 1000 * duration) <= 10 for span, duration in spans
    )


def _read_sample_rate(path: Path) -> int | None:
    """Return the sample rate in the header of `path`, or None if the file decodes but libsndfile cannot open it."""
    import soundfile

    try:
        return int(soundfile.info(os.fsencode(path)).samplerate) if path.is_file() else SAMPLE_RATE
    except soundfile.LibsndfileError:
        # The rate of a missing or damaged file is irrelevant: it is reported as unreadable when it is decoded.
        return None if is_decodable(path) else SAMPLE_RATE


def _is_number(text: str) -> bool:
    return bool(NUMBER.fullmatch(text)) and "nan" not in text.lower()
