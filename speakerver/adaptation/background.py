"""Fit a front end and background mixtures to a corpus. Used by `adapt` and to build the shipped models."""

from collections.abc import Mapping, Sequence

import numpy as np

from speakerver import parallel
from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.encoders.base import FrontEnd
from speakerver.enrollment.training import extract_training_features
from speakerver.errors import AudioError
from speakerver.features import vad
from speakerver.features.vad import Segment, Speech, select_evenly_spaced
from speakerver.models.background import fit_mixture
from speakerver.models.calibration import Calibration
from speakerver.models.config import EnrollmentConfig
from speakerver.models.model import Model

_MAX_SPEAKERS = 2000
_MAX_SEGMENTS = 8  # per speaker
_BACKGROUND_SEGMENTS = 1500  # in total, though every speaker contributes at least one


def read_speaker_segments(
    speakers: Mapping[str, Sequence[Clip]], options: DecodeOptions
) -> tuple[dict[str, list[Speech]], list[str]]:
    """Return each speaker's speech, one segment per item, and a message for each unreadable file."""
    names = [list(speakers)[index] for index in select_evenly_spaced(len(speakers), _MAX_SPEAKERS)]
    results = list(parallel.map_items(_read_segments, options, [speakers[name] for name in names]))
    speech_by_speaker = {name: speech for name, (speech, _) in zip(names, results, strict=True) if speech}
    return speech_by_speaker, [message for _, messages in results for message in messages]


def _read_segments(options: DecodeOptions, clips: Sequence[Clip]) -> tuple[list[Speech], list[str]]:
    segments, unreadable = [], []
    for index in select_evenly_spaced(len(clips), 2 * _MAX_SEGMENTS):
        try:
            speech = vad.detect_speech(options.load(clips[index]), max_segments=_MAX_SEGMENTS)
        except AudioError as error:
            unreadable.append(str(error))
            continue
        for segment in speech.segments:
            seconds = min(speech.seconds / len(speech.segments), len(segment.samples) / SAMPLE_RATE)
            segments.append(Speech((segment,), seconds))
    return [segments[index] for index in select_evenly_spaced(len(segments), _MAX_SEGMENTS)], unreadable


def extract_background_features(
    front_end: FrontEnd, augmentations: Sequence[str], speech_by_speaker: Mapping[str, Sequence[Speech]]
) -> dict[str, FloatArray]:
    """Return each speaker's feature vectors. `augmentations` are as in `EnrollmentConfig.augmentations`."""
    segment_count = -(-_BACKGROUND_SEGMENTS // len(speech_by_speaker))
    segments = [
        [speech[index].segments[0] for index in select_evenly_spaced(len(speech), segment_count)]
        for speech in speech_by_speaker.values()
    ]
    features = parallel.map_items(_extract_features, (front_end, augmentations), enumerate(segments))
    return dict(zip(speech_by_speaker, features, strict=True))


def _extract_features(shared: tuple[FrontEnd, Sequence[str]], item: tuple[int, list[Segment]]) -> FloatArray:
    (front_end, augmentations), (seed, segments) = shared, item
    rng = np.random.default_rng(seed)
    # One random augmentation per segment covers all conditions at a fraction of the cost.
    kinds = [[augmentations[int(rng.integers(len(augmentations)))]] if augmentations else [] for _ in segments]
    pairs = zip(segments, kinds, strict=True)
    return np.concatenate(
        [extract_training_features(front_end.extract, [segment], kind, rng) for segment, kind in pairs]
    )


def fit_background(name: str, front_end: FrontEnd, config: EnrollmentConfig, features: Sequence[FloatArray]) -> Model:
    """Return a model without a cohort or a calibration. `features` has an array for each speaker."""
    front_end = front_end.fit(features)
    mixtures = [fit_mixture(group) for group in zip(*map(front_end.compute_groups, features), strict=True)]
    return Model.build(name, front_end, mixtures, config, Calibration())
