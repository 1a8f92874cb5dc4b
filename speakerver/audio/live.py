"""Convert streamed chunks of any size to fixed-size blocks at `SAMPLE_RATE`."""

import functools
import io

import numpy as np
import soundfile
import soxr

from speakerver.arrays import FloatArray
from speakerver.audio import RAW_ENCODINGS, SAMPLE_RATE
from speakerver.audio.blocks import check_format, zero_invalid_samples
from speakerver.errors import InputError

type Chunk = np.ndarray | bytes | bytearray | memoryview

BLOCK_SAMPLES = 1600  # samples: 0.1 s
_SAMPLE_BYTES = 4


class RawDecoder:
    """A decoder of headerless mono audio. A sample may be split between two chunks."""

    def __init__(self, encoding: str) -> None:
        if encoding not in RAW_ENCODINGS:
            raise InputError(f"`encoding` must be one of {', '.join(RAW_ENCODINGS)}, not {encoding!r}")
        self._subtype, self._remainder = RAW_ENCODINGS[encoding], b""

    def decode(self, data: bytes) -> np.ndarray:
        if self._subtype != "PCM_16":
            return _get_g711_table(self._subtype)[np.frombuffer(data, np.uint8)]
        data = self._remainder + data
        self._remainder = data[len(data) // 2 * 2 :]
        return np.frombuffer(data, "<i2", len(data) // 2)


@functools.cache
def _get_g711_table(subtype: str) -> np.ndarray:
    codes = io.BytesIO(bytes(range(256)))
    return soundfile.read(codes, dtype="int16", format="RAW", subtype=subtype, samplerate=8000, channels=1)[0]


class LiveAudio:
    """A buffer that takes chunks and returns mono blocks, which do not depend on the chunk boundaries.

    It closes after `max_seconds` of audio, and ignores later chunks.
    """

    def __init__(self, sample_rate: float, max_seconds: float, encoding: str | None = None) -> None:
        if not isinstance(sample_rate, int | float | np.number):
            raise InputError(f"`sample_rate` must be a number, not {sample_rate!r}")
        if not (isinstance(max_seconds, int | float | np.number) and 0 < max_seconds <= 3600):
            raise InputError(f"`max_seconds` must be above 0 and at most 3600, not {max_seconds!r}")
        check_format(sample_rate, 1)
        self.closed = False
        self._decoder = None if encoding is None else RawDecoder(encoding)
        self._resampler = None if sample_rate == SAMPLE_RATE else soxr.ResampleStream(sample_rate, SAMPLE_RATE, 1)
        self._remaining_samples = int(max_seconds * sample_rate)
        self._input_step = round(sample_rate * BLOCK_SAMPLES / SAMPLE_RATE)
        self._input, self._output = bytearray(), bytearray()  # float32 FIFOs, before and after resampling

    def write(self, chunk: Chunk) -> None:
        if not self.closed:
            samples = self._convert_chunk(chunk)
            self._input += samples.tobytes()
            self._remaining_samples -= len(samples)
            self.closed = not self._remaining_samples

    def close(self) -> None:
        self.closed = True

    def read(self) -> FloatArray | None:
        """Return the next block, or None if it is incomplete. Only the last block may be short."""
        block_bytes = BLOCK_SAMPLES * _SAMPLE_BYTES
        while len(self._output) < block_bytes and len(self._input) >= self._input_step * _SAMPLE_BYTES:
            self._resample_step(last=False)
        if len(self._output) < block_bytes and self.closed:
            self._resample_step(last=True)
            self._resampler = None
        if len(self._output) >= (1 if self.closed else block_bytes):
            return _pop_samples(self._output, BLOCK_SAMPLES)
        return None

    def _resample_step(self, *, last: bool) -> None:
        samples = _pop_samples(self._input, self._input_step)
        zero_invalid_samples(samples)
        self._output += (self._resampler.resample_chunk(samples, last) if self._resampler else samples).tobytes()

    def _convert_chunk(self, chunk: Chunk) -> FloatArray:
        if isinstance(chunk, bytes | bytearray | memoryview):
            if self._decoder is None:
                raise InputError(f"a stream of bytes needs `encoding`: {', '.join(RAW_ENCODINGS)}")
            chunk = self._decoder.decode(bytes(chunk))
        if not isinstance(chunk, np.ndarray) or chunk.dtype.kind not in "fi":
            type_name = getattr(chunk, "dtype", type(chunk).__name__)
            raise InputError(f"a chunk must be bytes, or a NumPy array of floats or signed integers, not {type_name}")
        if chunk.ndim not in (1, 2) or (chunk.ndim == 2 and 1 not in chunk.shape):
            raise InputError(f"a chunk must be mono, not of shape {chunk.shape}")
        samples = chunk.ravel()[: self._remaining_samples].astype(np.float32)
        return samples / np.float32(1 << 8 * chunk.itemsize - 1) if chunk.dtype.kind == "i" else samples


def _pop_samples(buffer: bytearray, max_count: int) -> FloatArray:
    """Remove and return up to `max_count` float32 samples from the front of `buffer`."""
    samples = np.frombuffer(buffer[: max_count * _SAMPLE_BYTES], np.float32)
    del buffer[: max_count * _SAMPLE_BYTES]
    return samples
