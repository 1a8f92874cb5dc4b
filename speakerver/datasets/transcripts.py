"""Read the transcripts of recordings."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from speakerver.audio.clip import Clip
from speakerver.datasets import kaldi
from speakerver.datasets.directories import canonicalize_clip
from speakerver.datasets.lists import SPACE, Row, has_audio_suffix, read_rows, read_table
from speakerver.datasets.locating import locate_rows
from speakerver.datasets.manifest import is_json_lines, read_manifest


class Transcripts(Mapping[Clip, str]):
    """A mapping from clip to transcript that compares clips by their real paths."""

    def __init__(self, texts: Mapping[Clip, str]) -> None:
        self._texts = {canonicalize_clip(clip): text for clip, text in texts.items()}

    def __getitem__(self, clip: Clip) -> str:
        if not isinstance(clip, Clip):
            raise KeyError(clip)
        return self._texts[canonicalize_clip(clip)]

    def __iter__(self) -> Iterator[Clip]:
        return iter(self._texts)

    def __len__(self) -> int:
        return len(self._texts)


def read_transcripts(file: str | Path, recordings: Iterable[Clip] = ()) -> Transcripts:
    """Read lines of `<recording> <words>`, the `text` of a Kaldi data directory, or a manifest's text column.

    Recording names are resolved against the directory of `file` and against `recordings`.
    """
    file = Path(file)
    if is_json_lines(file):
        return _read_manifest_transcripts(file)
    is_kaldi_text = file.name == "text" and kaldi.is_data_directory(file.parent)
    header, rows = (None, read_rows(file, SPACE)) if is_kaldi_text else read_table(file)
    if header and {"speaker", "recording", "text"} <= header.parse_header().keys():
        return _read_manifest_transcripts(file)
    if header and header.parse_header() != {"recording": 0, "text": 1}:
        raise header.create_error("expected the columns 'recording' and 'text', in that order")
    utterances = kaldi.read_utterances(file.parent) if kaldi.is_data_directory(file.parent) else {}
    lines = [(row, 1 if row.fields[0] in utterances else _count_path_fields(row)) for row in rows]
    rows_by_name = {
        row.join_fields(0, field_count): row for row, field_count in lines if row.fields[0] not in utterances
    }
    clips = locate_rows(rows_by_name, file.parent, extra_clips=recordings) | utterances
    texts: dict[Clip, str] = {}
    for row, field_count in lines:
        name, text = row.join_fields(0, field_count), row.join_fields(field_count, len(row.fields))
        if not (name in utterances or has_audio_suffix(name) or clips[name].path.is_file()):
            raise row.create_error(f"expected <recording> <words>, but {name!r} is not a recording")
        if text and texts.setdefault(canonicalize_clip(clips[name]), text) != text:
            raise row.create_error(f"{name} has a different transcript on an earlier line")
    return Transcripts(texts)


def _read_manifest_transcripts(file: Path) -> Transcripts:
    return Transcripts({entry.clip: entry.text for entry in read_manifest(file) if entry.text})


def _count_path_fields(row: Row) -> int:
    """Return the number of fields in the row's leading recording path, which may contain spaces."""
    counts = range(1, len(row.fields) + 1 if row.separator == SPACE else 2)
    return next((count for count in counts if has_audio_suffix(row.fields[count - 1])), 1)


def find_enrollment_transcripts(source: Path, text: Path | None, recordings: Iterable[Clip] = ()) -> Transcripts | None:
    """Return the transcripts in the file `text` or, by default, those of a manifest that has mostly digit strings."""
    from speakerver.prompts import parse_digits

    if text is not None:
        return read_transcripts(text, recordings)
    if not source.is_file():
        return None
    texts = _read_manifest_transcripts(source)
    # Only digit strings imply enrollment for prompts; a manifest of sentences just describes its corpus.
    return texts if 2 * sum(bool(parse_digits(words)) for words in texts.values()) > len(texts) else None
