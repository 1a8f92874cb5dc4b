"""Load a recording as a mono waveform: the channel that contains the speech."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import MAX_SECONDS, SAMPLE_RATE
from speakerver.audio.channels import has_signal, select_speech_channel
from speakerver.audio.clip import Clip
from speakerver.audio.decode import Audio, decode_audio, decode_pipe, describe_audio
from speakerver.audio.tones import IndexedWaveform, remove_tones
from speakerver.errors import AudioError

_MAX_PENDING_SAMPLES = 3 * SAMPLE_RATE  # buffered from a pipe before a channel is selected
_MAX_COMPARED_SAMPLES = 10 * SAMPLE_RATE


@dataclass(frozen=True)
class DecodeOptions:
    """Options for decoding recordings. `sample_rate` applies to arrays; `channel` counts from 1."""

    sample_rate: float | None = None
    channel: int | None = None
    max_seconds: float = MAX_SECONDS

    def load(self, audio: Audio) -> FloatArray:
        """Return mono float32 samples at 16 kHz, without DC offset and tones."""
        return preprocess_waveform(self._decode_mono(audio, use_excerpts=True))

    def load_with_positions(self, audio: Audio) -> IndexedWaveform:
        """Like `load`, but keep all of a long recording, and the position of each sample in it."""
        waveform = _preprocess_with_positions(self._decode_mono(audio, use_excerpts=False))
        return waveform._replace(offset=round(audio.start * SAMPLE_RATE) if isinstance(audio, Clip) else 0)

    def _decode_mono(self, audio: Audio, *, use_excerpts: bool) -> FloatArray:
        channels = decode_audio(
            audio,
            sample_rate=self.sample_rate,
            channel=self.channel,
            max_seconds=self.max_seconds,
            use_excerpts=use_excerpts,
        )
        return np.ascontiguousarray(channels[:, _select_channel(channels, f"{describe_audio(audio)}: ")])


def read_piped_waveform(pipe: BinaryIO, channel: int | None) -> Iterator[FloatArray]:
    """Yield mono samples at 16 kHz as they arrive.

    Without `channel`, one is selected when a signal first appears. The channels are compared again each time the
    buffered length doubles, since the other party of a call may not have spoken yet.
    """
    buffered, channel_index, compared_count = None, None, 0
    for block in decode_pipe(pipe, channel):
        if block.shape[1] == 1:
            yield block[:, 0]
            continue
        if compared_count < _MAX_COMPARED_SAMPLES:
            buffered = block if buffered is None else np.concatenate([buffered, block])
        assert buffered is not None
        if channel_index is not None:
            if len(buffered) >= 2 * compared_count:
                _select_channel(buffered)
                compared_count = len(buffered)
            yield block[:, channel_index]
        elif has_signal(buffered):
            channel_index, compared_count = _select_channel(buffered), len(buffered)
            yield buffered[:, channel_index]
        elif len(buffered) > _MAX_PENDING_SAMPLES:
            yield buffered[: len(block), buffered.std(0).argmax()]
            buffered = buffered[len(block) :]
    if channel_index is None and buffered is not None:
        yield buffered[:, _select_channel(buffered)]


def _select_channel(channels: FloatArray, prefix: str = "") -> int:
    if (channel_index := select_speech_channel(channels)) is None:
        raise AudioError(
            f"{prefix}its channels contain different sources, as in a call or a file with several tracks; "
            f"choose one with `channel` (1 to {channels.shape[1]})"
        )
    return channel_index


def preprocess_waveform(samples: FloatArray) -> FloatArray:
    """Return `samples` without DC offset and tones. The offset is subtracted in place, to save memory."""
    return _preprocess_with_positions(samples).samples


def _preprocess_with_positions(samples: FloatArray) -> IndexedWaveform:
    if len(samples):
        samples -= samples.mean()
    return remove_tones(samples)
