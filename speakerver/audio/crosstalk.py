"""Mute the parts of a channel that are crosstalk: another channel's signal, attenuated, delayed or filtered.

A span is crosstalk if another channel is louder there and the two waveforms are coherent. Without the second
condition, a quiet speaker would be muted whenever the other one talks.
"""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.errors import AudioError

_FRAME_LENGTH = SAMPLE_RATE // 100
_MARGIN_FRAMES = 12  # kept on each side of the channel's own speech; also the latency of a pipe
_HISTORY_FRAMES = 60  # the maximum delay of an echo
_SPAN_FRAMES, _MAX_SPAN_FRAMES = 100, 150  # a longer run of dominated frames is tested in spans
# Energy ratios. The channels of one speaker's stereo recording may differ by up to 14 dB. The ratio of 4 dB applies
# once the channel has had `_MIN_OWN_FRAMES` frames that exceed all other channels by 6 dB, and its minimum by 15 dB.
_MAX_STEREO_RATIO, _MIN_DOMINANCE_RATIO, _MIN_OWN_RATIO, _MIN_ACTIVE_RATIO = 25.0, 2.5, 4.0, 30.0
_MIN_OWN_FRAMES = 25
_MAX_RESIDUAL_RATIO = 0.1  # of the peak energy that is kept to the peak energy that is muted
_MAX_DECAY_RATIO = 0.25
_MIN_COHERENCE = 1.7  # independent signals give about 1.3
_WINDOW = np.hanning(SAMPLE_RATE // 25).astype(np.float32)
_VOICE_BINS = slice(4, 150)  # 100 to 3,750 Hz


class CrosstalkFilter:
    """Extracts one channel from blocks at `SAMPLE_RATE`. The output does not depend on the block boundaries.

    Args:
        channel_index: The channel to keep, counted from 0.
        has_own_source: Whether an earlier pass found that the channel has a source of its own.
    """

    def __init__(self, channel_index: int, *, has_own_source: bool = False) -> None:
        self._channel_index = channel_index
        self._own_frame_count = _MIN_OWN_FRAMES if has_own_source else 0
        self._has_ambiguous_span = self._is_muting = False
        self._kept_peak = self._muted_peak = 0.0

    @property
    def has_own_source(self) -> bool:
        return self._own_frame_count >= _MIN_OWN_FRAMES

    @property
    def needs_second_pass(self) -> bool:
        """Whether a span was kept as stereo before the channel turned out to have a source of its own."""
        return self._has_ambiguous_span and self.has_own_source

    def check_has_own_signal(self) -> None:
        """Raise `AudioError` if the blocks so far had crosstalk and nothing else."""
        if not self.has_own_source and self._kept_peak < _MAX_RESIDUAL_RATIO * self._muted_peak:
            raise AudioError(
                f"channel {self._channel_index + 1} contains only crosstalk, a much weaker copy of another channel; "
                "if that is the speaker, choose it with `channel`"
            )

    def filter_blocks(self, blocks: Iterable[FloatArray]) -> Iterator[FloatArray]:
        """Yield the channel with shape (frames, 1) and its original length, from blocks of shape (frames, channels)."""
        buffered, start = None, 0  # (channels, samples), whose first `start` frames have been yielded
        for block in blocks:
            if block.shape[1] == 1:
                yield block
                continue
            buffered = block.T.copy() if buffered is None else np.concatenate([buffered, block.T], 1)
            output = self._filter_frames(buffered, start, is_last=False)
            end = start + len(output) // _FRAME_LENGTH
            start = min(end, _HISTORY_FRAMES)
            buffered = buffered[:, (end - start) * _FRAME_LENGTH :]
            if len(output):
                yield output[:, None]
        if buffered is not None:
            yield self._filter_frames(buffered, start, is_last=True)[:, None]

    def _filter_frames(self, channels: FloatArray, start: int, *, is_last: bool) -> FloatArray:
        """Return the filtered samples from the frame `start` up to the first frame that depends on later input."""
        samples, frame_count = channels[self._channel_index].copy(), channels.shape[1] // _FRAME_LENGTH
        end = frame_count if is_last else frame_count - _MARGIN_FRAMES
        if end <= start:
            return samples[start * _FRAME_LENGTH : None if is_last else 0]
        energies = channels[:, : frame_count * _FRAME_LENGTH].reshape(len(channels), frame_count, -1).var(2)
        own = energies[self._channel_index].copy()
        energies[self._channel_index] = 0
        other_peak = _get_windows(energies.max(0), _HISTORY_FRAMES).max(1)
        is_dominated = other_peak > _MIN_DOMINANCE_RATIO * _get_windows(own, _MARGIN_FRAMES).max(1)
        own_floor = _get_windows(own, _HISTORY_FRAMES).min(1)
        is_own = own > np.maximum(_MIN_OWN_RATIO * other_peak, _MIN_ACTIVE_RATIO * own_floor)
        first = start
        while first < end:
            changes = np.flatnonzero(is_dominated[first:end] != is_dominated[first])
            last = first + int(changes[0]) if len(changes) else end
            if is_dominated[first]:
                if last - first > _MAX_SPAN_FRAMES:
                    last = first + _SPAN_FRAMES
                elif last == end and not is_last:
                    break
                context = slice(max(first - _HISTORY_FRAMES, 0), last + _MARGIN_FRAMES)
                source_index = energies[:, context].sum(1).argmax()
                span = samples[first * _FRAME_LENGTH : None if last == frame_count else last * _FRAME_LENGTH]
                source_energy = energies[source_index, first:last]
                # A source that only decays is the reverberation of this channel's own speech.
                is_decay = source_energy.max() < _MAX_DECAY_RATIO * energies[source_index, context].max()
                ratio = 0 if is_decay else float(source_energy.sum()) / (float(own[first:last].sum()) + 1e-30)
                self._is_muting = self._detect_crosstalk(
                    span, channels[source_index, _convert_to_samples(context)], ratio
                )
            else:
                self._is_muting = False
            if self._is_muting:
                span[:] = span.mean()  # a DC offset must not become a step
                self._muted_peak = max(self._muted_peak, float(own[first:last].max()))
            else:
                self._kept_peak = max(self._kept_peak, float(own[first:last].max()))
            self._own_frame_count += int(is_own[first:last].sum())
            first = last
        return samples[start * _FRAME_LENGTH : None if is_last else first * _FRAME_LENGTH]

    def _detect_crosstalk(self, span: FloatArray, source: FloatArray, energy_ratio: float) -> bool:
        """Return whether `span` is crosstalk from `source`, which has `energy_ratio` times its energy meanwhile."""
        # After a muted span, an echo may outlast its source.
        if not (self._is_muting or energy_ratio > _MIN_DOMINANCE_RATIO) or not is_coherent_copy(span, source):
            return False
        is_crosstalk = self._is_muting or self.has_own_source or energy_ratio > _MAX_STEREO_RATIO
        self._has_ambiguous_span |= not is_crosstalk
        return is_crosstalk


def is_coherent_copy(span: FloatArray, source: FloatArray) -> bool:
    """Return whether `span` contains a filtered copy of a part of `source`, which must be at least as long.

    At the right delay, the phase difference of the short-time spectra is constant over time in each bin.
    """
    if len(span) < 2 * len(_WINDOW):
        return False
    phases, source_phases = _compute_phases(span), _compute_phases(source)
    padding = min(len(phases) // 2, _HISTORY_FRAMES // 2)  # at the start of a recording, `source` has no history
    delayed = sliding_window_view(np.pad(source_phases, ((padding, 1), (0, 0))), len(phases), axis=0)
    coherence = (np.abs(np.einsum("dft,tf->df", delayed, phases.conj())) ** 2).mean(1) / len(phases)
    return bool(coherence.max() > _MIN_COHERENCE)


def _compute_phases(samples: FloatArray) -> np.ndarray:
    """Return short-time spectra with unit magnitude, shape (frames, bins)."""
    frames = sliding_window_view(samples, len(_WINDOW))[:: len(_WINDOW) // 2]
    spectra = np.fft.rfft(frames * _WINDOW, norm="forward")[:, _VOICE_BINS]
    return spectra / (np.abs(spectra) + np.float32(1e-20))


def _get_windows(values: FloatArray, history: int) -> FloatArray:
    """Return each value's window, from `history` frames before it to `_MARGIN_FRAMES` after it."""
    return sliding_window_view(np.pad(values, (history, _MARGIN_FRAMES), "edge"), history + _MARGIN_FRAMES + 1)


def _convert_to_samples(frames: slice) -> slice:
    return slice(frames.start * _FRAME_LENGTH, frames.stop * _FRAME_LENGTH)
