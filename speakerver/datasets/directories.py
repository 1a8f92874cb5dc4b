"""Find audio files in directories."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

from speakerver.audio import HEADERLESS_FORMATS
from speakerver.audio.clip import Clip
from speakerver.datasets.skipped import SkippedInputs
from speakerver.errors import AudioError, InputError, LimitError

# A file with one of these suffixes is a recording even if it cannot be decoded, so that the error is reported.
AUDIO_SUFFIXES = frozenset(
    {".3gp", ".aac", ".aif", ".aifc", ".aiff", ".amr", ".au", ".caf", ".flac", ".m4a", ".mka", ".mkv", ".mov", ".mp3"}
    | {".mp4", ".oga", ".ogg", ".opus", ".qta", ".rf64", ".sph", ".w64", ".wav", ".wave", ".weba", ".webm", ".wma"}
    | HEADERLESS_FORMATS.keys()
)
# Metadata directories that archivers, Windows and network drives create.
SYSTEM_DIRECTORIES = frozenset({"__MACOSX", "$RECYCLE.BIN", "System Volume Information", "@eaDir"})
_FEATURE_SUFFIXES = (".mat", ".htk")  # libsndfile would decode these matrices as samples
_PROBE_SECONDS = 5


def find_recordings(paths: str | Path | Iterable[str | Path]) -> list[Clip]:
    """Return the files in `paths` and the audio files below its directories, without duplicates."""
    clips: list[Clip] = []
    skipped = SkippedInputs()
    for path in [Path(paths)] if isinstance(paths, str | Path) else map(Path, paths):
        if path.is_dir():
            directory_clips = list_recordings(path, skipped)
            if not directory_clips:
                skipped.log_counts()
                raise InputError(f"no audio files in the directory {path}")
            clips += directory_clips
        elif path.exists():
            clips.append(Clip(path.absolute()))
        else:
            raise AudioError(f"no such file or directory: {path}")
    skipped.log_counts()
    return _deduplicate_clips(clips)


def list_recordings(directory: Path, skipped: SkippedInputs) -> list[Clip]:
    """Return the audio files below `directory`, sorted by path, and add the other files to `skipped`."""
    clips = []
    for path in _list_files(directory, skipped, skip_unreadable=False):
        if is_audio_file(path):
            clips.append(Clip(path))
        else:
            skipped.add_input(path, "not decodable as audio")
    return _deduplicate_clips(clips)


def search_recordings(directory: Path, file_names: Collection[str]) -> list[Clip]:
    """Return the readable audio files below `directory`. Decodes only files whose name or stem is in `file_names`."""
    return _deduplicate_clips(
        Clip(path)
        for path in _list_files(directory, SkippedInputs(), skip_unreadable=True)
        if (path.suffix.lower() in AUDIO_SUFFIXES or path.name in file_names or path.stem in file_names)
        and is_audio_file(path)
    )


def list_visible_entries(directory: Path, skipped: SkippedInputs) -> list[Path]:
    """Return the entries of `directory`, sorted by name. Hidden ones go to `skipped`, except operating system files."""
    try:
        paths = sorted(directory.iterdir())
    except OSError as error:
        raise InputError(f"cannot read the directory {directory}: {error.strerror}") from None
    entries = []
    for path in paths:
        if path.name in SYSTEM_DIRECTORIES or path.name.startswith(("._", ".DS_Store")):
            continue
        if path.name.startswith("."):
            skipped.add_input(path, "hidden")
        else:
            entries.append(path)
    return entries


def is_audio_file(path: Path) -> bool:
    """Return whether `path` has an audio suffix or decodes. A broken symlink counts, so that it is reported later."""
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return path.is_file() or not path.exists()
    return path.suffix.lower() not in _FEATURE_SUFFIXES and is_decodable(path)


def is_decodable(path: Path) -> bool:
    """Return whether the decoder finds samples in the file `path`. Reads at most `_PROBE_SECONDS` of them."""
    from speakerver.audio.decode import decode_audio  # `eer` imports this module, and needs no decoder

    try:
        return decode_audio(path, channel=1, max_seconds=_PROBE_SECONDS).size > 0
    except AudioError as error:
        return isinstance(error, LimitError)


def canonicalize_clip(clip: Clip) -> Clip:
    """Return `clip` with its real path, so that clips of the same file compare equal."""
    return replace(clip, path=Path(os.path.realpath(clip.path)))


def resolve_listed_path(directory: Path, text: str) -> Clip:
    """Return the clip for `text`, a path that is absolute or relative to `directory`, with / or a backslash."""
    directory = directory.absolute()
    if "\\" in text and not os.path.lexists(directory / text):
        text = text.replace("\\", "/")
    return Clip(directory / text)


def _list_files(directory: Path, skipped: SkippedInputs, *, skip_unreadable: bool) -> Iterator[Path]:
    """Yield the visible files below `directory`, sorted by path. Follows symlinks, except to an ancestor."""
    directory = directory.absolute()
    # A symlink to the corpus root would otherwise add the recordings of every other speaker.
    ancestors = {*directory.parent.resolve().parents, directory.parent.resolve(), *directory.resolve().parents}
    visited = ancestors - {directory.resolve()}

    def walk_directory(subdirectory: Path) -> Iterator[Path]:
        real_path = subdirectory.resolve()
        if real_path in visited or (skip_unreadable and not os.access(subdirectory, os.R_OK | os.X_OK)):
            return
        visited.add(real_path)
        for path in list_visible_entries(subdirectory, skipped):
            yield from walk_directory(path) if path.is_dir() else [path]

    return walk_directory(directory)


def _deduplicate_clips(clips: Iterable[Clip]) -> list[Clip]:
    unique_clips: dict[Clip, Clip] = {}
    for clip in clips:
        unique_clips.setdefault(canonicalize_clip(clip), clip)
    return list(unique_clips.values())
