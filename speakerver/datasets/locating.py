"""Resolve the recording names in a list file: paths, path suffixes, and absolute paths from another machine."""

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path, PurePosixPath, PureWindowsPath

from speakerver.audio.clip import Clip
from speakerver.datasets.directories import canonicalize_clip, resolve_listed_path, search_recordings
from speakerver.datasets.lists import Row
from speakerver.errors import InputError

type PathParts = tuple[str, ...]
type ErrorFactory = Callable[[str, str], InputError]  # (name, message) -> an error that gives the name's line


def locate_recordings(
    names: Iterable[str], create_error: ErrorFactory, directory: Path, *, extra_clips: Iterable[Clip] = ()
) -> dict[str, Clip]:
    """Return the clip for each of `names`. An unresolved name yields a nonexistent path below `directory`.

    A name that is not the path of a file is matched by path suffix against the recordings below `directory` and against
    `extra_clips`.
    """
    clips = {name: resolve_listed_path(directory, name) for name in names}
    unresolved_names = [name for name, clip in clips.items() if not os.path.isfile(clip.path)]  # noqa: PTH113
    if not unresolved_names:
        return clips
    suffix_index = _PathSuffixIndex(
        directory.absolute(), extra_clips, {PureWindowsPath(name).name for name in unresolved_names}
    )
    names_by_path: dict[Path, list[tuple[int, str]]] = {}
    for name in unresolved_names:
        length, matches = suffix_index.find_matches(name)
        if len(matches) > 1:
            raise create_error(name, f"{name!r} could be {matches[0]} or {matches[1]}; give more of its path")
        if matches and _is_absolute(name):
            names_by_path.setdefault(matches[0], []).append((length, name))
        elif matches:
            clips[name] = Clip(matches[0])
    for path, candidates in names_by_path.items():  # distinct absolute paths must not resolve to the same file
        (length, name), *others = sorted(candidates, reverse=True)
        if others and others[0][0] == length:
            raise create_error(name, f"{name!r} and {others[0][1]!r} could both be {path}")
        clips[name] = Clip(path)
    return clips


def locate_rows(rows: Mapping[str, Row], directory: Path, *, extra_clips: Iterable[Clip] = ()) -> dict[str, Clip]:
    """Call `locate_recordings` on the keys of `rows`. An error gives the line of the name's row."""
    return locate_recordings(
        rows, lambda name, message: rows[name].create_error(message), directory, extra_clips=extra_clips
    )


class _PathSuffixIndex:
    """An index of recordings by each suffix of their path components, with and without the file extension."""

    def __init__(self, directory: Path, extra_clips: Iterable[Clip], file_names: set[str]) -> None:
        paths = {
            canonicalize_clip(clip).path: clip.path
            for clip in (*extra_clips, *search_recordings(directory, file_names))
        }
        self._paths: dict[PathParts, list[Path]] = {}
        for path in paths.values():
            for file_name in {path.name, path.stem} & file_names:
                for start in range(len(path.parts)):
                    self._paths.setdefault((*path.parts[start:-1], file_name), []).append(path)
        self._directory = directory
        self._directory_names = {part for path in paths.values() for part in path.parts[len(directory.parts) : -1]}

    def find_matches(self, name: str) -> tuple[int, list[Path]]:
        """Return the number of trailing path components of `name` that match, and the paths that end in them."""
        parts = PurePosixPath(name.replace("\\", "/")).parts
        if not _is_absolute(name):
            return len(parts), self._paths.get(parts, [])
        start = next((start for start in range(1, len(parts)) if parts[start:] in self._paths), None)
        if start is None:
            return 0, []
        matches = self._paths[parts[start:]]
        # If a directory named ann exists, /old/ann/01.wav is a missing file and must not match bob/01.wav.
        is_full_match = matches[0].parents[len(parts) - start - 1] == self._directory
        is_missing = parts[start - 1] in self._directory_names and not is_full_match
        return len(parts) - start, [] if is_missing else matches


def _is_absolute(name: str) -> bool:
    return name.startswith(("/", "~/")) or PureWindowsPath(name).is_absolute()
