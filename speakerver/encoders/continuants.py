"""The paper's front end, as reconstructed: 50 log-mel bands of voiced frames, clustered into nine sound classes."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.encoders.base import FrontEnd
from speakerver.features.spectrum import BIN_FREQUENCIES, compute_log_mel, compute_power_spectrum, create_mel_filters
from speakerver.features.vad import Segment, compute_periodicity

CLASS_COUNT = 9

_WINDOW_LENGTH = 480  # 30 ms
_MIN_PERIODICITY = 0.2
_INPUT_DEVIATION = 0.35  # keeps the sigmoids unsaturated at the paper's learning rates
_CHANNEL_FRACTION = (
    0.7  # of the channel response to subtract; the rest discriminates speakers and hardly helps impostors
)
_CHANNEL_ITERATIONS = 3


class Continuants(FrontEnd):
    kind = "continuants"

    @classmethod
    def create_unfitted(cls, max_frequency: float = 3000, min_periodicity: float = _MIN_PERIODICITY) -> Self:
        """Return a front end that keeps frames with at least `min_periodicity`. The defaults are the paper's."""
        filters = create_mel_filters(50, 60, max_frequency)
        return cls({"filters": filters, "window": np.array(_WINDOW_LENGTH), "voiced": np.array(min_periodicity)})

    def _compute_features(self, segment: Segment) -> FloatArray:
        filters = self.arrays["filters"]
        power = compute_power_spectrum(segment.samples, window=self.arrays["window"].item())
        bands = compute_log_mel(power, filters)
        level = bands.max(1)
        voicing = compute_periodicity(power) * (level > level.max() - 6)
        voiced = bands[voicing >= min(self.arrays["voiced"].item(), voicing.max())]
        frames = voiced - voiced[:, BIN_FREQUENCIES[filters.argmax(0)] < 1000].mean(1, keepdims=True)
        if "anchors" not in self.arrays:
            return frames
        return frames - self.arrays["channel_share"].item() * _estimate_channel_response(frames, self.arrays["anchors"])

    def fit_channel_compensation(self, speakers: Sequence[FloatArray]) -> Self:
        """Return a copy whose `extract` subtracts the channel response. `speakers` are uncompensated features."""
        global_mean = np.concatenate(speakers).mean(0)
        anchors, _ = _fit_sound_classes([frames - frames.mean(0) + global_mean for frames in speakers])
        return type(self)({**self.arrays, "anchors": anchors, "channel_share": np.array(_CHANNEL_FRACTION)})

    def get_group_indices(self, features: FloatArray) -> list[IntArray]:
        centers = self.arrays["centres"]
        classes = _find_nearest_centers(features, centers)
        return [np.flatnonzero(classes == index) for index in range(len(centers))]

    def compute_groups(self, features: FloatArray) -> list[FloatArray]:
        classes = zip(self.get_group_indices(features), self.arrays["centres"], strict=True)
        return [(features[rows] - center) * self.arrays["scale"] for rows, center in classes]

    def fit(self, speakers: Sequence[FloatArray]) -> Self:
        centers, deviation = _fit_sound_classes(speakers)
        return type(self)(
            {**self.arrays, "centres": centers, "scale": np.array([_INPUT_DEVIATION / deviation], np.float32)}
        )


def _fit_sound_classes(speakers: Sequence[FloatArray]) -> tuple[FloatArray, float]:
    """Return the k-means centers of the sound classes, and the within-class standard deviation per band."""
    from sklearn.cluster import KMeans

    frames = np.concatenate(speakers)
    frames = frames[:: 1 + len(frames) // 50_000]
    classes = KMeans(CLASS_COUNT, random_state=0).fit(frames)
    return classes.cluster_centers_, np.sqrt(classes.inertia_ / frames.size)


def _find_nearest_centers(frames: FloatArray, centers: FloatArray) -> IntArray:
    return (frames @ centers.T - (centers**2).sum(1) / 2).argmax(1)


def _estimate_channel_response(frames: FloatArray, anchors: FloatArray) -> FloatArray:
    """Return the mean difference between `frames` and their nearest `anchors`, by alternating optimization.

    Unlike plain mean subtraction over a few seconds, this estimate does not depend on the phonetic content.
    """
    response = frames.mean(0) - anchors.mean(0)
    for _ in range(_CHANNEL_ITERATIONS):
        response = (frames - anchors[_find_nearest_centers(frames - response, anchors)]).mean(0)
    return response
