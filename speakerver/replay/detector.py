"""The replay check: matches a recording's landmarks against a speaker's enrolled and accepted recordings."""

import threading
from collections import deque
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.features.vad import SEGMENT_SECONDS, Speech
from speakerver.models.profile import RetainedFeatures
from speakerver.replay.fingerprint import compute_fingerprint, is_duplicate
from speakerver.replay.index import LandmarkIndex
from speakerver.replay.landmarks import (
    MAX_LANDMARKS_PER_SECOND,
    Excerpt,
    Landmarks,
    count_recordings,
    detect_speech_frames,
    encode_landmarks,
    extract_excerpts,
    find_landmarks,
    get_speech_frames,
)
from speakerver.replay.matching import COPY_THRESHOLD, compute_copy_score

MAX_HISTORY_RECORDINGS = 200
MAX_RECORDING_SECONDS = 300  # of speech stored per recording, in addition to the scored speech
MAX_HISTORY_LANDMARKS = 6000 * MAX_LANDMARKS_PER_SECOND  # bounds the search; older recordings are dropped from it

_MAX_UNINDEXED_RECORDINGS = 8  # these get a separate index, so that few verifications rebuild the full one


class History(Protocol):
    """The landmarks of a speaker's accepted recordings, as entries with ascending numbers. All processes share it."""

    def add_item(self, data: bytes, *, keep: int) -> int: ...

    def read_items(self, after: int = 0) -> list[tuple[int, bytes]]: ...


class ReplayDetector:
    """Detects copies of one speaker's enrollment recordings and of the latest accepted recordings."""

    def __init__(
        self, enrolled: RetainedFeatures, history: History, previous_enrollments: Sequence[RetainedFeatures] = ()
    ) -> None:
        """`previous_enrollments` are those of the speaker's replaced profiles."""
        enrollments = [*previous_enrollments, enrolled]
        self._enrolled_landmarks, self._history = (
            np.concatenate([features.landmarks for features in enrollments]),
            history,
        )
        self._fingerprints = [  # of the recordings without landmarks, which are the oldest
            row
            for features in enrollments
            for row in features.fingerprints[
                : max(len(features.fingerprints) - count_recordings(features.landmarks), 0)
            ]
        ]
        self._accepted_landmarks: deque[Landmarks] = deque(maxlen=MAX_HISTORY_RECORDINGS)
        self._last_entry_number = 0
        self._index, self._unindexed_landmarks = LandmarkIndex([self._enrolled_landmarks]), list[Landmarks]()
        self._lock = threading.Lock()

    def admit_recording(self, samples: FloatArray, speech: Speech, unscored_samples: FloatArray | None = None) -> bool:
        """Return False if `speech`, the scored part of `samples`, is a replay.

        Otherwise add all speech in `samples` and the subsequent `unscored_samples` to the history, and return True.
        """
        # Recordings enrolled in store format 1 have no landmarks, so only a duplicate of a whole one can be detected.
        if self._fingerprints and speech.segments and is_duplicate(compute_fingerprint(speech), self._fingerprints):
            return False
        excerpts = extract_excerpts(samples, get_speech_frames(speech))
        all_samples = (
            samples if unscored_samples is None or not len(unscored_samples) else np.append(samples, unscored_samples)
        )
        if len(all_samples) == len(samples) <= SEGMENT_SECONDS * SAMPLE_RATE:  # one segment, which was scored whole
            landmarks = encode_landmarks(excerpts)
        else:
            frames = np.union1d(get_speech_frames(speech), detect_speech_frames(all_samples, MAX_RECORDING_SECONDS))
            landmarks = encode_landmarks(extract_excerpts(all_samples, frames))
        with self._lock:
            self._read_new_entries()
            if _is_copy(excerpts, self._index, LandmarkIndex(self._unindexed_landmarks)):
                return False
            entry_number = self._history.add_item(landmarks.tobytes(), keep=MAX_HISTORY_RECORDINGS)
            # If several processes check copies concurrently, only the copy that is written first passes.
            concurrent_landmarks = [entry for number, entry in self._read_new_entries() if number < entry_number]
        return not (concurrent_landmarks and _is_copy(excerpts, LandmarkIndex(concurrent_landmarks)))

    def add_recording(self, samples: FloatArray) -> None:
        """Add the speech in `samples`, if there is any, to the history."""
        if len(landmarks := find_landmarks(samples, MAX_RECORDING_SECONDS)):
            self._history.add_item(landmarks.tobytes(), keep=MAX_HISTORY_RECORDINGS)

    def _read_new_entries(self) -> list[tuple[int, Landmarks]]:
        entries = [
            (number, np.frombuffer(data, np.uint8).reshape(-1, 2))
            for number, data in self._history.read_items(self._last_entry_number)
        ]
        for number, landmarks in entries:
            self._last_entry_number = number
            self._accepted_landmarks.append(landmarks)
            self._unindexed_landmarks.append(landmarks)
        if len(self._unindexed_landmarks) > _MAX_UNINDEXED_RECORDINGS:
            landmark_count = sum(map(len, self._accepted_landmarks))
            while landmark_count > MAX_HISTORY_LANDMARKS:
                landmark_count -= len(self._accepted_landmarks.popleft())
            self._index, self._unindexed_landmarks = (
                LandmarkIndex([self._enrolled_landmarks, *self._accepted_landmarks]),
                [],
            )
        return entries


def _is_copy(excerpts: list[Excerpt], *indexes: LandmarkIndex) -> bool:
    return compute_copy_score(excerpts, indexes) >= COPY_THRESHOLD
