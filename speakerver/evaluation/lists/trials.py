"""Trial lists with their recordings resolved. Does not import pyarrow, which `score` does not need."""

from array import array
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from speakerver.arrays import BoolArray, IntArray
from speakerver.audio.clip import Clip
from speakerver.datasets import kaldi
from speakerver.datasets.directories import canonicalize_clip
from speakerver.datasets.lists import Row
from speakerver.datasets.locating import ErrorFactory, locate_recordings
from speakerver.errors import InputError
from speakerver.evaluation.lists.cells import get_label_kind
from speakerver.evaluation.lists.layout import LABEL, RECORDING, SIDE, SPEAKER, Field, Layout, open_list
from speakerver.evaluation.lists.records import Column


@dataclass(frozen=True)
class TrialList:
    """Trial `i` claims that `speakers[speaker_indices[i]]` speaks in `recordings[recording_indices[i]]`.

    Names are spelled as in the list file. In a pair list, the speakers are recordings too, and have entries in `clips`.
    """

    speakers: list[str]
    recordings: list[str]
    speaker_indices: IntArray
    recording_indices: IntArray
    clips: dict[str, Clip]
    is_pair_list: bool = False

    def __len__(self) -> int:
        return len(self.speaker_indices)

    def __iter__(self) -> Iterator[tuple[str, str]]:
        return zip(
            map(self.speakers.__getitem__, self.speaker_indices),
            map(self.recordings.__getitem__, self.recording_indices),
            strict=True,
        )

    def select(self, indices: IntArray | BoolArray) -> TrialList:
        return replace(
            self, speaker_indices=self.speaker_indices[indices], recording_indices=self.recording_indices[indices]
        )

    def group_by_speaker(self) -> Iterator[tuple[str, IntArray]]:
        """Yield each claimed speaker with the indices of that speaker's trials."""
        return Column(self.speaker_indices, self.speakers).group_indices()


def read_trial_list(file: Path, recordings: Path | None = None, *, columns: str | None = None) -> TrialList:
    """Read a trial list, with or without labels. Paths are relative to `recordings`, or else to the list."""
    finder = RecordingFinder(recordings or file.parent)
    layout, _, rows = open_list(file, has_scores=False, columns=columns, is_recording=finder.has_recording)
    if not layout.is_explicit and layout.fields[-1] == LABEL and layout.fields[-2:-1] == (RECORDING,):
        layout = Layout(layout.fields[:-1], layout.is_pair_list)
    if not layout.is_explicit and layout.fields == (SPEAKER, RECORDING):  # labels may be present in only some rows
        rows = map(_remove_label, rows)
    if RECORDING not in layout.fields:
        raise next(rows).create_error("expected <speaker> <recording>")
    codes: dict[Field, dict[str, int]] = {SPEAKER: {}, RECORDING: {}}
    columns_by_field = {field: array("i") for field in codes}
    line_numbers: dict[str, int] = {}
    for row in rows:
        cells = dict(zip(layout.fields, layout.split_row(row), strict=True))
        if cells.get(SIDE, "a").lower() not in ("a", "1"):
            raise row.create_error(
                f"the side {cells[SIDE]!r} needs a list of its own, without that column, and `channel`"
            )
        for field, codes_by_name in codes.items():
            columns_by_field[field].append(codes_by_name.setdefault(cells[field], len(codes_by_name)))
            if field == RECORDING or layout.is_pair_list:
                line_numbers.setdefault(cells[field], row.line_number)
    clips = finder.find_clips(
        line_numbers, lambda name, message: InputError(f"{file}, line {line_numbers[name]}: {message}")
    )
    speaker, recording = map(np.array, columns_by_field.values())
    return TrialList(list(codes[SPEAKER]), list(codes[RECORDING]), speaker, recording, clips, layout.is_pair_list)


class RecordingFinder:
    """Resolves recording names: paths below `directory`, or IDs in a Kaldi data directory at ., test/ or enroll/."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._utterances: dict[str, Clip] = {}
        for data_directory in filter(kaldi.is_data_directory, (directory / "enroll", directory / "test", directory)):
            self._utterances |= kaldi.read_utterances(data_directory)

    def find_clips(self, names: Collection[str], create_error: ErrorFactory) -> dict[str, Clip]:
        """Return the clip for each of `names`. Names of the same file share one clip, so that it is decoded once."""
        paths = (name for name in names if name not in self._utterances)
        clips = locate_recordings(paths, create_error, self._directory) | self._utterances
        unique_clips: dict[Clip, Clip] = {}
        for name in names:
            if not clips[name].path.is_file():
                raise create_error(name, f"no such recording: {clips[name].path}")
        return {name: unique_clips.setdefault(canonicalize_clip(clips[name]), clips[name]) for name in names}

    def has_recording(self, name: str) -> bool:
        try:
            return bool(self.find_clips([name], lambda _, message: InputError(message)))
        except InputError:
            return False


def _remove_label(row: Row) -> Row:
    return replace(row, fields=row.fields[:-1]) if len(row.fields) > 2 and get_label_kind(row.fields[-1]) else row
