"""Group recordings by speaker, from subdirectories, a Kaldi data directory, a manifest or a file name pattern."""

import re
import unicodedata
from pathlib import Path

from speakerver.audio.clip import Clip
from speakerver.datasets import kaldi
from speakerver.datasets.directories import find_recordings, is_audio_file, list_recordings, list_visible_entries
from speakerver.datasets.manifest import read_manifest
from speakerver.datasets.skipped import SkippedInputs
from speakerver.errors import InputError

EXAMPLE_PATTERN = "{digit}_{speaker}_{take}"
# Directory names under which corpora group their speakers: by partition, sex, file format, or TIMIT's dialect region.
_GROUP_NAME = re.compile(
    r"(train(ing)?|dev|val(id(ation)?)?|test|eval|enroll?(ment)?)(-(clean|other)(-\d+)?)?"
    r"|(fe)?male|(wo)?m[ae]n|wavs?|flac|aac|audio|dr[1-8]",
    re.IGNORECASE,
)


def find_speakers(source: str | Path, *, name_pattern: str | None = None) -> dict[str, list[Clip]]:
    """Return the clips of each speaker. A speaker subdirectory without audio yields an empty list.

    `source` is a directory with a subdirectory per speaker, a Kaldi data directory or a manifest. With a
    `name_pattern` such as `{digit}_{speaker}_{take}`, it is a directory whose file names contain the speaker.
    """
    source = Path(source)
    if name_pattern is not None:
        speakers = _group_by_file_name(source, name_pattern)
    elif source.is_dir():
        speakers = kaldi.read_speakers(source) if kaldi.is_data_directory(source) else _group_by_subdirectory(source)
    elif not source.exists():
        raise InputError(f"no such file or directory: {source}")
    elif is_audio_file(source):
        raise InputError(f"{source} is one recording, not a set of speakers; enroll it under a `speaker` name")
    else:
        speakers = {}
        for entry in read_manifest(source):
            speakers.setdefault(entry.speaker, []).append(entry.clip)
    if not any(speakers.values()):
        raise InputError(f"no audio files in {source}")
    return speakers


def find_sexes(source: Path) -> dict[str, str]:
    """Return "female" or "male" by speaker, from a directory's spk2gender or a manifest. Empty without either."""
    if source.is_file():
        sexes = {entry.speaker: entry.sex.lower() for entry in read_manifest(source)}
        return {speaker: kaldi.SEXES[sex] for speaker, sex in sexes.items() if sex in kaldi.SEXES}
    return kaldi.read_sexes(source / "spk2gender") if (source / "spk2gender").is_file() else {}


def _group_by_subdirectory(directory: Path) -> dict[str, list[Clip]]:
    skipped = SkippedInputs()
    entries = list_visible_entries(directory, skipped)
    real_path = directory.resolve()
    # A symlink to an ancestor is not a speaker.
    subdirectories = [path for path in entries if path.is_dir() and not real_path.is_relative_to(path.resolve())]
    clips_by_directory = {path.absolute(): list_recordings(path, skipped) for path in subdirectories}
    _check_speaker_level(directory, clips_by_directory)
    speakers: dict[str, list[Clip]] = {}
    for path, clips in clips_by_directory.items():
        speakers.setdefault(_normalize_unicode(path.name), []).extend(clips)
    for path in filter(is_audio_file, entries):
        if not any(speakers.values()):
            raise InputError(
                f"{directory} has recordings but no subdirectory per speaker; "
                f"enroll them under one `speaker` name, or use `name_pattern`, as in '{EXAMPLE_PATTERN}'"
            )
        skipped.add_input(path, "not in a speaker's subdirectory")
    skipped.log_counts()
    return speakers


def _check_speaker_level(directory: Path, clips_by_directory: dict[Path, list[Clip]]) -> None:
    """Raise `InputError` if the subdirectories are named like groups of speakers, and contain only subdirectories."""
    nonempty = {path: clips for path, clips in clips_by_directory.items() if clips}
    groups = [
        path
        for path, clips in nonempty.items()
        if _GROUP_NAME.fullmatch(path.name) and all(clip.path.parent != path for clip in clips)
    ]
    if not any(len({clip.path.parent for clip in nonempty[path]}) > 1 for path in groups):
        return
    # One such name among others can be a person's, and a single "test" is a plausible first speaker.
    if 2 * len(groups) > len(nonempty) and [path.name.lower() for path in groups] != ["test"]:
        names = ", ".join(repr(path.name) for path in groups[:3])
        raise InputError(
            f"{directory} has a directory level above the speakers: its subdirectories ({names}) are groups of "
            f"speakers, and each would become one speaker; give {directory / groups[0].name} instead, or a manifest"
        )


def _group_by_file_name(directory: Path, name_pattern: str) -> dict[str, list[Clip]]:
    if name_pattern.count("{speaker}") != 1:
        raise InputError(f"`name_pattern` {name_pattern!r} needs {{speaker}} once, as in '{EXAMPLE_PATTERN}'")
    # The other fields are non-greedy, so that a speaker name can contain the separator, as in mary_ann.
    wildcards = {"{speaker}": "(.+)", "*": ".*?"}
    parts = re.split(r"(\{\w*\}|\*)", name_pattern)
    regex = "".join(wildcards.get(part, ".+?") if index % 2 else re.escape(part) for index, part in enumerate(parts))
    speakers: dict[str, list[Clip]] = {}
    for clip in find_recordings(directory):
        match = re.fullmatch(regex, clip.path.stem) or re.fullmatch(regex, clip.path.name)
        if not match:
            raise InputError(f"the name of {clip.path} does not match `name_pattern` {name_pattern!r}")
        speakers.setdefault(_normalize_unicode(match[1]), []).append(clip)
    return dict(sorted(speakers.items()))


def _normalize_unicode(file_name: str) -> str:
    """Return `file_name` in NFC. macOS stores é as two code points, whereas typed names have one."""
    return unicodedata.normalize("NFC", file_name)
