"""Infer speaker IDs from a key, whose labels say only whether two voices match. A speaker may have many models."""

import os
import re
from dataclasses import dataclass
from pathlib import PurePath

import numpy as np

from speakerver.arrays import BoolArray, IntArray
from speakerver.evaluation.lists.records import Column, Key, is_of_kind

_AFTER_FIRST_DIRECTORY = re.compile(r"[/\\].*", re.DOTALL)


@dataclass(frozen=True)
class TrialSpeakerIds:
    """The IDs of each trial's claimed speaker and test speaker, and a display name for each claimed ID."""

    claimed_ids: IntArray
    test_ids: IntArray
    names: dict[int, str]


def infer_speaker_ids(key: Key) -> TrialSpeakerIds | None:
    """Infer the speaker of each recording, and which claimed names are the same speaker.

    A recording without a target trial gets an ID of its own. Returns None if `key` has no speaker and recording
    columns.
    """
    if not (key.speaker and key.recording):
        return None
    claims, recordings = key.speaker.codes, key.recording.codes
    is_same_speaker = is_of_kind(key.kinds, "target", "TC", "TW")
    names, recording_offset = key.speaker.names + key.recording.names, len(key.speaker.names)
    edges = claims[is_same_speaker], recording_offset + recordings[is_same_speaker].astype(np.int64)

    def is_consistent(ids: IntArray) -> bool:
        """Return whether `ids` agree with nearly all labels. Checks a strided sample of a very large key."""
        sample = slice(None, None, 1 + len(key) // 500_000)
        is_same_id = ids[claims[sample]] == ids[recording_offset:][recordings[sample]]
        return bool(
            np.mean(ids[edges[0]] == ids[edges[1]]) > 0.99 and np.mean(is_same_id & ~is_same_speaker[sample]) < 0.001
        )

    directories = Column.from_values(
        _AFTER_FIRST_DIRECTORY.sub("", name) for name in names
    )  # as in id10270/video/1.wav
    has_shared_directories = len(set(directories.codes[:recording_offset].tolist())) < recording_offset
    claims_are_paths = has_shared_directories and all(map(_AFTER_FIRST_DIRECTORY.search, key.speaker.names))
    if (claims_are_paths or not has_shared_directories) and is_consistent(directories.codes):
        ids = directories.codes
    else:
        claims_are_paths, ids = False, _find_components(edges, len(names))
        if not is_consistent(ids):
            ids = np.arange(len(names), dtype=np.int32)
            ids[edges[1]] = edges[0]
    model_names: dict[int, list[str]] = {}
    for speaker_id, name in zip(ids.tolist(), key.speaker.names, strict=False):
        model_names.setdefault(speaker_id, []).append(name)
    display_names = {}
    for speaker_id, (first, *others) in model_names.items():
        suffix = f" and {len(others)} more" if others else ""
        display_names[speaker_id] = directories.names[speaker_id] if claims_are_paths else first + suffix
    return TrialSpeakerIds(ids[claims], ids[recording_offset:][recordings], display_names)


def identify_test_speakers(key: Key, speaker_ids: TrialSpeakerIds, is_same_speaker: BoolArray) -> TrialSpeakerIds:
    """Return `speaker_ids` with the recordings that have no target trial grouped by speaker, and a name for every ID.

    The labels do not identify the speaker of such a recording. If no directory mixes known speakers, it gets the
    speaker that its directory contains or is named after, or else the directory's ID. Otherwise it keeps its own ID.
    """
    assert key.speaker and key.recording, "a key with speaker IDs has names"
    recordings = key.recording
    directories = Column.from_values(map(os.path.dirname, recordings.names))
    recording_ids = np.full(len(recordings.names), -1)
    recording_ids[recordings.codes] = speaker_ids.test_ids
    labeled = np.unique(recordings.codes[is_same_speaker])
    known_pairs = set(zip(directories.codes[labeled].tolist(), recording_ids[labeled].tolist(), strict=True))
    ids_by_directory = dict(known_pairs)
    if len(ids_by_directory) < len(known_pairs):
        # IDs that were inferred from the first directory of each path are shared by several recordings.
        is_shared = (np.bincount(recording_ids + 1) > 1)[recording_ids + 1]
        names = {
            speaker_id: _AFTER_FIRST_DIRECTORY.sub("", name) if has_shared_id else name
            for speaker_id, name, has_shared_id in zip(recording_ids.tolist(), recordings.names, is_shared, strict=True)
        }
        return TrialSpeakerIds(speaker_ids.claimed_ids, speaker_ids.test_ids, names | speaker_ids.names)
    claimed_ids = np.full(len(key.speaker.names), -1)
    claimed_ids[key.speaker.codes] = speaker_ids.claimed_ids
    ids_by_name = {name: code for name, code in zip(key.speaker.names, claimed_ids.tolist(), strict=True) if code >= 0}
    next_id = 1 + max(*speaker_ids.names, int(speaker_ids.test_ids.max()))
    directory_ids = [
        ids_by_directory.get(index, ids_by_name.get(PurePath(name).name, next_id + index))
        for index, name in enumerate(directories.names)
    ]
    names = dict(zip(directory_ids, (name or "." for name in directories.names), strict=True)) | speaker_ids.names
    return TrialSpeakerIds(speaker_ids.claimed_ids, np.array(directory_ids)[directories.codes][recordings.codes], names)


def _find_components(edges: tuple[IntArray, IntArray], node_count: int) -> IntArray:
    """Return the connected component of each name, in the graph whose edges are the target trials."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(len(edges[0])), edges), shape=(node_count, node_count))
    return connected_components(graph, directed=False)[1]
