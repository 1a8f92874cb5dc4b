"""Emission scores of the HMM states, adapted to the test recording's reverberation, channel response and noise."""

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.models.digit_config import DigitConfig
from speakerver.prompts import features

_REVERBERATION_DECAY = 0.7  # from one state to the next
_POSTERIOR_EXPONENT = 5
_CHANNEL_PRIOR_FRAMES = 10  # the weight of the prior that the channel response is flat


class AcousticModel:
    """The spliced mel power of each state of a speaker's digits, with the silence state last."""

    def __init__(self, means: FloatArray, projection: FloatArray) -> None:
        self._shape, width = means.shape[:2], means.shape[-1]
        dry_power = np.exp(means.astype(np.float32))
        lags = np.subtract.outer(np.arange(len(dry_power)), np.arange(len(dry_power)))
        decay = np.tril((1 - _REVERBERATION_DECAY) * _REVERBERATION_DECAY ** (lags - 1.0), -1).astype(np.float32)
        reverberant_power = dry_power + np.tensordot(decay, dry_power, 1)
        silence = np.full(width, features.POWER_FLOOR, np.float32)
        self._state_variants = [
            np.vstack([power.reshape(-1, width), silence]) for power in (dry_power, reverberant_power)
        ]
        self._max_band_power = dry_power.reshape(-1, width // 3).max(axis=0)
        self._projection = projection.astype(np.float32)

    def compute_emission_scores(self, power: FloatArray, config: DigitConfig) -> tuple[FloatArray, FloatArray]:
        """Return log-likelihoods of mel `power`: shape (states, digits, frames) for words, (frames,) for a pause."""
        # A telephone channel in the enrollment or in the test leaves the upper bands empty.
        is_shared_band = np.minimum(power.max(axis=0), self._max_band_power) > 10 * features.POWER_FLOOR
        projection = self._projection * np.tile(is_shared_band, 3)[:, None]
        frames, noise = features.splice_log_frames(power), features.estimate_noise(power)
        projected_frames = frames @ projection

        def compute_distances(states: FloatArray, noise: FloatArray, points: FloatArray) -> FloatArray:
            means = np.log(states + np.tile(noise, 3)) @ projection
            return features.compute_squared_distances(means, points) + config.distance_offset

        variants = [(states, compute_distances(states, noise, projected_frames)) for states in self._state_variants]
        states, distances = min(variants, key=lambda variant: np.log(variant[1].min(axis=0)).sum())
        states = states * np.tile(_estimate_channel_response(states, noise, frames, distances), 3)
        # Noise may be non-stationary, so each block of frames has its own estimate.
        block_noise = np.sqrt(features.estimate_block_noise(power) * noise)[:, None]
        distances = compute_distances(states, block_noise, features.split_blocks(projected_frames))
        scores = -np.log(np.hstack(list(distances))[:, : len(power)])
        pause_penalty = np.minimum(features.compute_vowel_level(power) / config.pause_power_ratio, 1)
        return scores[:-1].reshape(*self._shape, -1), scores[-1] - pause_penalty


def _estimate_channel_response(
    states: FloatArray, noise: FloatArray, frames: FloatArray, distances: FloatArray
) -> FloatArray:
    """Return the gain of each band that best fits `states` to `frames`. It does not depend on the prompt."""
    center = slice(len(noise), 2 * len(noise))  # of the three spliced frames
    posteriors = (distances.min(axis=0) / distances) ** _POSTERIOR_EXPONENT
    posteriors /= posteriors.sum(axis=0)
    counts, expected_power = posteriors.sum(axis=1, keepdims=True), states[:, center] + noise
    # A band that is masked by noise carries no information about the channel.
    speech_fraction = states[:, center] / expected_power
    residuals = speech_fraction * (posteriors @ frames[:, center] - counts * np.log(expected_power))
    return np.exp(residuals.sum(axis=0) / ((speech_fraction**2 * counts).sum(axis=0) + _CHANNEL_PRIOR_FRAMES))
