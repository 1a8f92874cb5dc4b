"""Select the channel that contains the speech. A downmix could cancel the signal, or mix two speakers."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.crosstalk import is_coherent_copy

_FRAME_LENGTH = SAMPLE_RATE // 25
_MIN_ACTIVE_STD_RATIO = 0.08  # relative to the largest standard deviation of a channel's RMS envelope
_MIN_CORRELATION = 0.85  # between the RMS envelopes of one source
_MIN_REVERBERANT_CORRELATION = 0.6  # two alternating speakers stay below 0.35, even with crosstalk
_MIN_COHERENCE = 7.0  # two simultaneous speakers stay below 5, and one speaker is above 9
# Reverberant energy over 20 frames, for several decay rates, with a strong and a weak direct path.
_DECAY_KERNELS = [
    np.append(direct, decay ** np.arange(1, 20)) for decay in (0, 0.3, 0.55, 0.7, 0.8) for direct in (1, 0.3)
]
_COHERENCE_FRAMES = 100
_MIN_SIGNAL_FRAMES = 15
_MIN_QUIET_STD_RATIO = 0.003  # -50 dB; a weaker channel is never a speaker
_MIN_OWN_FRAMES = 10
_ECHO_FRAMES = 15  # the maximum delay of an echo


def select_speech_channel(samples: FloatArray) -> int | None:
    """Return the index of the channel nearest to the speaker, or None if the channels have different sources."""
    if samples.shape[1] == 1 or len(samples) < 3 * _FRAME_LENGTH:
        return 0
    rms = compute_frame_rms(samples)
    rms_std = rms.std(1)
    dominant = int(rms_std.argmax())
    active = np.flatnonzero(rms_std > _MIN_ACTIVE_STD_RATIO * rms_std[dominant]).tolist()
    for other in np.flatnonzero(rms_std > _MIN_QUIET_STD_RATIO * rms_std[dominant]).tolist():
        if other != dominant and _has_own_turn(rms[other], rms[dominant]):
            return None
        if other not in active and _is_independent_signal(samples[:, other], samples[:, dominant], rms[other]):
            return None
    if all(_compute_correlation(rms[dominant], rms[other]) >= _MIN_CORRELATION for other in active):
        return dominant
    correlations = {
        near: min(_compute_reverberant_correlation(rms[near], rms[far]) for far in active) for near in active
    }
    nearest = max(active, key=correlations.__getitem__)
    first = max(0, min(int(rms[nearest].argmax()) - _COHERENCE_FRAMES // 2, rms.shape[1] - _COHERENCE_FRAMES))
    excerpt = samples[first * _FRAME_LENGTH : (first + _COHERENCE_FRAMES) * _FRAME_LENGTH].T
    is_coherent = all(
        _compute_coherence(excerpt[nearest], excerpt[far]) > _MIN_COHERENCE for far in active if far != nearest
    )
    return nearest if is_coherent and correlations[nearest] > _MIN_REVERBERANT_CORRELATION else None


def has_signal(samples: FloatArray) -> bool:
    """Return whether enough frames exceed the noise floor for `select_speech_channel` to be reliable."""
    rms = compute_frame_rms(samples).max(0, initial=0)
    return len(rms) > 0 and int(np.sum(rms > 4 * np.sort(rms)[len(rms) // 20])) >= _MIN_SIGNAL_FRAMES


def compute_frame_rms(samples: FloatArray) -> FloatArray:
    """Return the RMS level of each 40 ms frame, with shape (channels, frames)."""
    return np.stack(
        [
            channel.reshape(-1, _FRAME_LENGTH).std(1)
            for channel in samples[: len(samples) // _FRAME_LENGTH * _FRAME_LENGTH].T
        ]
    )


def _has_own_turn(rms: FloatArray, dominant_rms: FloatArray) -> bool:
    """Return whether the envelope `rms` is active while `dominant_rms` is idle, each relative to its own peak."""
    dominant_peak = sliding_window_view(np.pad(dominant_rms, (_ECHO_FRAMES, 2)), _ECHO_FRAMES + 3).max(1)
    is_own = rms * dominant_rms.max() > 4 * dominant_peak * rms.max()
    is_active = rms > max(4 * np.sort(rms[rms > 0])[np.count_nonzero(rms) // 20], 0.03 * rms.max())
    return int(np.sum(is_own & is_active)) >= _MIN_OWN_FRAMES


def _is_independent_signal(samples: FloatArray, dominant_samples: FloatArray, rms: FloatArray) -> bool:
    """Return whether `samples`, whose envelope is `rms`, has a signal that is not a copy of `dominant_samples`."""
    first = max(int(rms.argmax()) - _COHERENCE_FRAMES // 2, 0)
    end = (first + _COHERENCE_FRAMES) * _FRAME_LENGTH
    source = dominant_samples[max(first - _ECHO_FRAMES, 0) * _FRAME_LENGTH : end + _FRAME_LENGTH]
    return has_signal(samples[:, None]) and not is_coherent_copy(samples[first * _FRAME_LENGTH : end], source)


def _compute_correlation(first: FloatArray, second: FloatArray) -> float:
    return float(np.corrcoef(first, second)[0, 1])


def _compute_reverberant_correlation(near: FloatArray, far: FloatArray) -> float:
    """Return the best correlation of the RMS envelope `far` with `near` convolved with each of `_DECAY_KERNELS`."""
    return max(
        _compute_correlation(np.sqrt(np.convolve(near**2, kernel)[: len(near)]), far) for kernel in _DECAY_KERNELS
    )


def _compute_coherence(near: FloatArray, far: FloatArray) -> float:
    """Return the GCC-PHAT power in its best 25 ms at lags of -50 to 150 ms, relative to its mean over all lags."""
    cross_spectrum = np.fft.rfft(far) * np.fft.rfft(near).conj()
    frequencies = np.fft.rfftfreq(len(near), 1 / SAMPLE_RATE)
    power = (
        np.fft.irfft(cross_spectrum / (np.abs(cross_spectrum) + 1e-20) * ((frequencies > 100) & (frequencies < 4000)))
        ** 2
    )
    early = np.roll(power, SAMPLE_RATE // 20)[: SAMPLE_RATE // 5]
    return float(np.convolve(early, np.ones(400) / 400, "valid").max() / (power.mean() + 1e-30))
