"""Merge the audio tracks of a container, so that their channels are numbered one after another."""

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import MAX_MERGED_CHANNELS
from speakerver.audio.blocks import Block, check_format
from speakerver.errors import LimitError

if TYPE_CHECKING:
    from av import AudioFrame, AudioLayout, AudioStream

_MAX_LAG_SECONDS = 12  # FFmpeg interleaves tracks within 10 s; one that lags more is padded with silence
_BYTES_PER_SAMPLE = 4


class _TrackBuffer:
    """A FIFO of one track's samples at `sample_rate`."""

    def __init__(self, layout: AudioLayout, sample_rate: int) -> None:
        import av

        self.has_started = False
        self._resampler = av.AudioResampler("flt", layout, sample_rate)
        self._data, self._frame_bytes = bytearray(), _BYTES_PER_SAMPLE * layout.nb_channels

    def __len__(self) -> int:
        return len(self._data) // self._frame_bytes

    def write(self, frame: AudioFrame | None) -> None:
        """Append `frame`, or flush the resampler if it is None."""
        for converted in self._resampler.resample(frame):
            self._data += converted.to_ndarray().tobytes()

    def pad(self, length: int) -> None:
        """Append silence up to `length` samples."""
        self._data += bytes(max(length - len(self), 0) * self._frame_bytes)

    def read(self, length: int) -> FloatArray:
        self.pad(length)
        samples = np.frombuffer(self._data[: length * self._frame_bytes], np.float32)
        del self._data[: length * self._frame_bytes]
        return samples.reshape(length, -1)


def merge_tracks(
    streams: Sequence[AudioStream], frames: Iterable[tuple[int, AudioFrame]], seconds: float
) -> Iterator[Block]:
    """Yield blocks of `seconds` with the channels of all `streams`. `frames` has the stream index of each frame."""
    codecs = {stream.index: stream.codec_context for stream in streams}
    for codec in codecs.values():
        check_format(codec.sample_rate, codec.layout.nb_channels)
    if (channel_count := sum(codec.layout.nb_channels for codec in codecs.values())) > MAX_MERGED_CHANNELS:
        raise LimitError(f"its tracks have {channel_count} channels in total; the limit is {MAX_MERGED_CHANNELS}")
    rate = max(codec.sample_rate for codec in codecs.values())
    tracks = {index: _TrackBuffer(codec.layout, rate) for index, codec in codecs.items()}
    block_length, max_lag = int(seconds * rate), _MAX_LAG_SECONDS * rate
    buffer_time = None  # the timestamp of the first buffered sample

    def read_block(length: int) -> Block:
        return Block(np.hstack([track.read(length) for track in tracks.values()]), rate)

    for index, frame in frames:
        track, frame_time = tracks[index], frame.time or 0.0
        buffer_time = frame_time if buffer_time is None else buffer_time
        if not track.has_started:
            track.pad(min(round((frame_time - buffer_time) * rate), block_length + max_lag))
            track.has_started = True
        track.write(frame)
        while min(map(len, tracks.values())) >= block_length or len(track) >= block_length + max_lag:
            yield read_block(block_length)
            buffer_time += block_length / rate
    for track in tracks.values():
        track.write(None)
    while remaining := max(map(len, tracks.values())):
        yield read_block(min(remaining, block_length))
