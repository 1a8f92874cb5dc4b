"""Find a second speaker in a recording, by clustering the embeddings of 0.8 s windows.

scripts/benchmarks/measure_second_speaker.py measures the error rates of the thresholds.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray, normalize_l2
from speakerver.features import vad
from speakerver.features.quality import measure_quality
from speakerver.features.spectrum import FRAMES_PER_SECOND, HOP
from speakerver.features.vad import Speech
from speakerver.models.model import Model
from speakerver.models.speech_detector import get_speech_detector, remove_non_speech

_WINDOW_FRAMES = 80
_ENCODER_STRIDE = 4  # frames of 10 ms in one of the built-in encoder
_BUILT_IN_WEIGHT = 0.5  # of the built-in encoder's embedding, beside the pretrained encoder's
_MAX_BOUNDARY_SHIFT = 30  # frames by which a speaker change moves to the lowest energy


class _Detector(NamedTuple):
    min_seconds: float  # of each speaker
    half_reliability_seconds: float  # the duration at which half of an embedding's variance is noise
    max_similarity: float  # of two speakers
    max_expected_similarity: float  # the same, if a second speaker is expected
    wideband_offset: float  # added to both limits, since CAM++ separates speakers further above the telephone band


_PRETRAINED_DETECTOR = _Detector(1.5, 2.0, 0.88, 0.97, wideband_offset=-0.12)
_BUILT_IN_DETECTOR = _Detector(3.0, 4.0, 0.45, 0.75, wideband_offset=0.0)


class SpeakerTrack(NamedTuple):
    """One speaker of a recording."""

    waveform: FloatArray  # the recording, with any other speaker silenced
    speech: Speech


class _Windows(NamedTuple):
    embeddings: FloatArray  # unit length
    seconds: FloatArray
    frame_indices: list[IntArray]  # in the recording


def split_speakers(
    model: Model, waveform: FloatArray, speech: Speech, max_segments: int = 15, *, expect_two: bool = False
) -> list[SpeakerTrack]:
    """Return a track for each of the one or two speakers of `speech`, by descending duration.

    With `expect_two`, less evidence suffices for a second speaker.
    """
    detector, unsplit = _get_detector(model), [SpeakerTrack(waveform, speech)]
    if not speech.segments or speech.seconds < 2 * detector.min_seconds:
        return unsplit
    windows = _embed_windows(model, speech)
    if (labels := _cluster_windows(windows, detector.min_seconds)) is None:
        return unsplit
    weights = np.array([labels, ~labels]) * windows.seconds
    first, second = _scale_by_reliability(weights @ windows.embeddings, weights.sum(1), detector)
    max_similarity = detector.max_expected_similarity if expect_two else detector.max_similarity
    if first @ second > max_similarity + detector.wideband_offset * (1 - measure_quality(speech).high_band_loss):
        return unsplit
    tracks = [
        SpeakerTrack(masked, remove_non_speech(model, vad.detect_speech(masked, max_segments=max_segments)))
        for masked in _separate_waveform(waveform, windows, labels)
    ]
    if not all(track.speech.segments for track in tracks):
        return unsplit
    scale = speech.seconds / sum(track.speech.seconds for track in tracks)  # the segments may be a sample
    return [
        SpeakerTrack(masked, replace(part, seconds=round(scale * part.seconds, 2)))
        for masked, part in sorted(tracks, key=lambda track: -track.speech.seconds)
    ]


def embed_speaker(model: Model, speech: Speech) -> FloatArray:
    """Return an embedding of `speech` whose dot product with another of its speaker is near 1 at any duration."""
    windows = _embed_windows(model, speech)
    return _scale_by_reliability(windows.seconds @ windows.embeddings, windows.seconds.sum(), _get_detector(model))


def _get_detector(model: Model) -> _Detector:
    return _PRETRAINED_DETECTOR if model.encoder and model.encoder.has_windows else _BUILT_IN_DETECTOR


def _scale_by_reliability(sums: FloatArray, seconds: FloatArray | np.floating, detector: _Detector) -> FloatArray:
    """Spearman's correction for attenuation: noise lowers the cosines of short excerpts."""
    return normalize_l2(sums) * np.sqrt(1 + detector.half_reliability_seconds / seconds)[..., None]


def _embed_windows(model: Model, speech: Speech) -> _Windows:
    """Both encoders have cached their outputs for the segments, so this runs neither again."""
    embeddings, seconds, frame_indices = [], [], []
    for segment in speech.segments:
        indices = segment.frame_indices_with_pauses
        pretrained = model.encoder.embed_windows(segment) if model.encoder and model.encoder.has_windows else None
        count = max(round(len(indices) / _WINDOW_FRAMES), 1) if pretrained is None else len(pretrained)
        windows = np.array_split(indices, count)
        frames = get_speech_detector(model).embed_frames(segment)
        positions = segment.frame_indices.take(_ENCODER_STRIDE * np.arange(len(frames)) + 1, mode="clip")
        membership = np.searchsorted([window[-1] for window in windows], positions) == np.arange(count)[:, None]
        built_in = normalize_l2(membership @ frames)
        embeddings.append(built_in if pretrained is None else np.hstack([pretrained, _BUILT_IN_WEIGHT * built_in]))
        seconds.append(membership.sum(1) * _ENCODER_STRIDE / FRAMES_PER_SECOND)
        frame_indices += windows
    return _Windows(normalize_l2(np.concatenate(embeddings)), np.concatenate(seconds), frame_indices)


def _cluster_windows(windows: _Windows, min_seconds: float) -> BoolArray | None:
    """Return the split into two clusters of at least `min_seconds` that has the largest between-cluster variance.

    The candidates are the cuts along the first two principal components, after smoothing over adjacent windows.
    """
    seconds, total = windows.seconds, windows.seconds.sum()
    centered = windows.embeddings - seconds @ windows.embeddings / total
    weighted = centered * np.sqrt(seconds)[:, None]
    count = len(seconds)
    smoothed = (np.eye(count) + 0.5 * (np.eye(count, k=1) + np.eye(count, k=-1))) @ weighted
    ranks = np.linalg.eigh(smoothed @ smoothed.T)[1][:, -2:].T.argsort(1).argsort(1)
    splits = (ranks[:, None] < np.arange(1, count)[:, None]).reshape(-1, count)
    splits = splits[np.minimum(splits @ seconds, ~splits @ seconds) >= min_seconds]
    if not len(splits):
        return None
    variances = np.square((splits * seconds) @ centered).sum(1) / ((splits @ seconds) * (~splits @ seconds))
    return splits[variances.argmax()]


def _separate_waveform(waveform: FloatArray, windows: _Windows, labels: BoolArray) -> list[FloatArray]:
    """Return two copies of `waveform`, each silent outside the windows of one label."""
    indices = np.concatenate(windows.frame_indices)
    frames = waveform[: len(waveform) // HOP * HOP].reshape(-1, HOP)
    frame_labels = np.repeat(labels, list(map(len, windows.frame_indices)))
    energy = np.convolve(frames[indices].var(1), np.ones(5), "same")
    for change in (np.flatnonzero(np.diff(frame_labels)) + 1).tolist():
        start = max(change - _MAX_BOUNDARY_SHIFT, 0)
        boundary = start + int(energy[start : change + _MAX_BOUNDARY_SHIFT].argmin())
        frame_labels[min(boundary, change) : max(boundary, change)] ^= True
    tracks = np.zeros((2, *frames.shape), np.float32)
    tracks[frame_labels.astype(int), indices] = frames[indices]
    return list(tracks.reshape(2, -1))
