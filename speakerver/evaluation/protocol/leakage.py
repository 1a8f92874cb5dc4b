"""Detect test audio that is also enrollment audio, which would bias every metric optimistically."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from math import inf

import numpy as np

from speakerver import parallel
from speakerver.arrays import BoolArray, FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets.directories import canonicalize_clip
from speakerver.errors import AudioError
from speakerver.evaluation.lists.trials import TrialList
from speakerver.features import vad
from speakerver.replay.fingerprint import compute_fingerprint

_MAX_FINGERPRINT_DISTANCE_DB = 2.5  # loose, because it only selects the waveforms to correlate
_MIN_CORRELATION = 0.85  # between lossy copies (above 0.9) and two takes of one word (below 0.8)
_MAX_COMPARED_SAMPLES = 20 * SAMPLE_RATE


@dataclass
class LeakageResult:
    """`leaked` and `unreadable` are masks over the trials."""

    leaked: BoolArray
    unreadable: BoolArray
    duplicates: list[tuple[str, Clip]] = field(default_factory=list)  # (test recording, duplicated enrollment clip)
    errors: dict[str, str] = field(default_factory=dict)  # by test recording


def find_leakage(
    enrollment: Mapping[str, Sequence[Clip]], claims: TrialList, options: DecodeOptions, scheduler: str | None
) -> LeakageResult:
    """Find trials whose test audio overlaps, or is a re-encoded copy of, the claimed speaker's enrollment audio."""
    test_clips = [claims.clips[name] for name in claims.recordings]
    clips = list(dict.fromkeys(chain(test_clips, *enrollment.values())))
    results = dict(
        zip(clips, parallel.map_items(_compute_clip_fingerprint, options, clips, scheduler=scheduler), strict=True)
    )
    canonical_clips = {clip: canonicalize_clip(clip) for clip in clips}
    fingerprints = {clip: result for clip, result in results.items() if isinstance(result, np.ndarray)}
    unreadable = np.array([isinstance(results[clip], str) for clip in test_clips])
    leakage = LeakageResult(np.zeros(len(claims), bool), unreadable[claims.recording_indices])
    leakage.errors = {
        claims.recordings[index]: str(results[test_clips[index]]) for index in np.flatnonzero(unreadable).tolist()
    }
    for speaker, trials in claims.group_by_speaker():
        enrollment_clips = enrollment[speaker]
        enrollment_paths = {canonical_clips[clip].path for clip in enrollment_clips}
        speech_clips = [clip for clip in enrollment_clips if clip in fingerprints]
        enrollment_fingerprints = np.array([fingerprints[clip] for clip in speech_clips])
        for trial in trials:
            test = test_clips[claims.recording_indices[trial]]
            duplicate: Clip | None = None
            if canonical_clips[test].path in enrollment_paths:
                duplicate = next(
                    (clip for clip in enrollment_clips if _has_overlap(canonical_clips[clip], canonical_clips[test])),
                    None,
                )
            if duplicate is None and speech_clips and test in fingerprints:
                distances = np.abs(enrollment_fingerprints - fingerprints[test]).mean(axis=1)
                nearest = speech_clips[distances.argmin()]
                if (
                    distances.min() < _MAX_FINGERPRINT_DISTANCE_DB
                    and _compute_peak_correlation(options.load(nearest), options.load(test)) > _MIN_CORRELATION
                ):
                    duplicate = nearest
            if duplicate is not None:
                leakage.leaked[trial] = True
                leakage.duplicates.append((claims.recordings[claims.recording_indices[trial]], duplicate))
    return leakage


def _compute_clip_fingerprint(options: DecodeOptions, clip: Clip) -> FloatArray | str | None:
    """Return the fingerprint of `clip`, the error message if it cannot be decoded, or None if it has no speech."""
    try:
        speech = vad.detect_speech(options.load(clip))
    except AudioError as error:
        return str(error)
    return None if speech.problem else compute_fingerprint(speech)


def _has_overlap(first: Clip, second: Clip) -> bool:
    is_same_track = first.path == second.path and len({first.channel, second.channel} - {None}) < 2
    return is_same_track and max(first.start, second.start) < min(first.end or inf, second.end or inf)


def _compute_peak_correlation(first: FloatArray, second: FloatArray) -> float:
    """Return the peak normalized cross-correlation of two waveforms in the telephone band.

    Two takes of one short word can share a fingerprint, and dropping such a trial would bias the metrics. Their
    strongest harmonics can align too, so the spectra are partially whitened first.
    """
    length = 2 * min(max(len(first), len(second)), _MAX_COMPARED_SAMPLES)
    frequencies = np.fft.rfftfreq(length, 1 / SAMPLE_RATE)
    spectra = np.array([np.fft.rfft(samples[: length // 2], length) for samples in (first, second)])
    spectra *= ((frequencies > 200) & (frequencies < 3400)) / np.sqrt(np.abs(spectra) + 1e-20)
    spectra /= np.linalg.norm(spectra, axis=1, keepdims=True)
    return float(np.abs(np.fft.ifft(spectra[0] * spectra[1].conj(), length)).max() * length)
