"""Split each speaker's recordings into an enrollment set and a test set."""

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from speakerver.audio.clip import Clip
from speakerver.evaluation.protocol.issues import DataIssue

type Speakers = dict[str, list[Clip]]


def split_speakers(speakers: Mapping[str, list[Clip]], seed: int) -> tuple[Speakers, Speakers, list[DataIssue]]:
    """Return enrollment clips, test clips and issues. About half of a speaker's clips enroll, in whole sessions."""
    rng = np.random.default_rng(seed)
    enrollment: Speakers = {}
    tests: Speakers = {}
    single_session_speakers, single_clip_speakers = [], []
    for speaker, clips in sorted(speakers.items()):
        if len(clips) == 1:
            single_clip_speakers.append(speaker)
            tests[speaker] = clips
            continue
        groups = _group_by_session(clips)
        if len(groups) == 1:
            single_session_speakers.append(speaker)
            groups = _group_by_file(clips)
        enrollment[speaker], tests[speaker] = [], []
        for position, index in enumerate(rng.permutation(len(groups))):
            is_enrollment = position == 0 or (2 * len(enrollment[speaker]) < len(clips) and position < len(groups) - 1)
            (enrollment if is_enrollment else tests)[speaker] += groups[index]
    issues = [
        DataIssue("same-session", "Without session directories, and split by recording", single_session_speakers),
        DataIssue(
            "single-recording", "With one recording each, these speakers are only impostors", single_clip_speakers
        ),
    ]
    return enrollment, tests, [issue for issue in issues if issue.items]


def find_multi_session_speakers(speakers: Mapping[str, list[Clip]]) -> set[str]:
    """Return the speakers whom `split_speakers` divides by session."""
    return {speaker for speaker, clips in speakers.items() if len(_group_by_session(clips)) > 1}


def _group_by_session(clips: list[Clip]) -> list[list[Clip]]:
    """Group `clips` by the first directory component in which their paths differ."""
    depth = len(Path(os.path.commonpath([clip.path.parent for clip in clips])).parts) if clips else 0
    sessions: dict[tuple[str, ...], list[Clip]] = {}
    for clip in clips:
        sessions.setdefault(clip.path.parent.parts[: depth + 1], []).append(clip)
    return list(sessions.values())


def _group_by_file(clips: list[Clip]) -> list[list[Clip]]:
    """Group `clips` by file. If all are segments of one file, each is its own group."""
    files: dict[Path, list[Clip]] = {}
    for clip in clips:
        files.setdefault(clip.path, []).append(clip)
    return list(files.values()) if len(files) > 1 else [[clip] for clip in clips]
