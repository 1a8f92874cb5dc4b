"""Decode paths, open files, bytes and arrays to multichannel samples at `SAMPLE_RATE`."""

import io
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, Protocol, TypeIs, cast

import numpy as np
import soxr

from speakerver.arrays import FloatArray
from speakerver.audio import MAX_BYTES, MAX_SECONDS, SAMPLE_RATE, excerpts
from speakerver.audio.blocks import BLOCK_SECONDS, Block, check_duration, check_format, zero_invalid_samples
from speakerver.audio.clip import Clip
from speakerver.audio.containers import NeedsFFmpegError, decode_piped_blocks, decode_with_ffmpeg, decode_with_soundfile
from speakerver.audio.crosstalk import CrosstalkFilter
from speakerver.errors import AudioError, InputError, LimitError


class OpenFile(Protocol):
    def read(self, size: int = ..., /) -> bytes: ...


type Audio = str | os.PathLike[str] | Clip | bytes | bytearray | OpenFile | np.ndarray


def _is_open_file(value: object) -> TypeIs[OpenFile]:
    # A runtime-checkable protocol would miss wrappers that delegate through __getattr__, such as NamedTemporaryFile.
    return hasattr(value, "read")


def is_audio(value: object) -> bool:
    """Return whether `value` is one recording rather than a collection of them."""
    return isinstance(value, str | os.PathLike | Clip | bytes | bytearray | np.ndarray) or _is_open_file(value)


def describe_audio(audio: Audio) -> str:
    """Return the recording's name for error messages."""
    if isinstance(audio, str | os.PathLike | Clip):
        return str(audio)
    return name if isinstance(name := getattr(audio, "name", None), str) and name else "the recording"


def decode_audio(
    audio: Audio,
    *,
    sample_rate: float | None = None,
    channel: int | None = None,
    max_seconds: float = MAX_SECONDS,
    use_excerpts: bool = True,
) -> FloatArray:
    """Return samples at 16 kHz with shape (frames, channels): all channels, or only `channel`, counted from 1.

    `sample_rate` applies to arrays. Crosstalk in `channel` is muted. With `use_excerpts`, a very long recording is
    reduced to excerpts.
    """
    if isinstance(audio, Clip) and audio.channel:
        channel = audio.channel

    def collect_blocks(decode_blocks: Callable[[], Iterable[Block]]) -> FloatArray:
        def run_pass(crosstalk_filter: CrosstalkFilter | None) -> FloatArray:
            blocks = _resample_blocks(_validate_blocks(decode_blocks(), channel, max_seconds))
            blocks = crosstalk_filter.filter_blocks(blocks) if crosstalk_filter else blocks
            return excerpts.concatenate_blocks(blocks, use_excerpts=use_excerpts)

        if channel is None:
            return run_pass(None)
        samples = run_pass(crosstalk_filter := CrosstalkFilter(channel - 1))
        crosstalk_filter.check_has_own_signal()
        if crosstalk_filter.needs_second_pass:
            return run_pass(CrosstalkFilter(channel - 1, has_own_source=True))
        return samples

    try:
        if isinstance(audio, np.ndarray):
            return collect_blocks(lambda: _split_array(audio, sample_rate, max_seconds))
        with _open_seekable(audio) as (file, clip):
            if not (size := file.seek(0, os.SEEK_END)):
                raise AudioError("the file is empty")
            if size > MAX_BYTES:
                raise LimitError(f"larger than the limit of {MAX_BYTES >> 30} GiB")
            with suppress(NeedsFFmpegError):
                return collect_blocks(lambda: decode_with_soundfile(file, clip, max_seconds))
            return collect_blocks(lambda: decode_with_ffmpeg(file, clip, max_seconds))
    except OSError as error:
        raise AudioError(f"{describe_audio(audio)}: {error.strerror or error}") from error
    except AudioError as error:
        raise type(error)(f"{describe_audio(audio)}: {error}") from error


def decode_pipe(pipe: BinaryIO, channel: int | None) -> Iterator[FloatArray]:
    """Like `decode_audio`, but yield short blocks as the bytes arrive."""
    blocks = _resample_blocks(_validate_blocks(decode_piped_blocks(pipe), channel, MAX_SECONDS))
    if channel is None:
        yield from blocks
    else:
        yield from (crosstalk_filter := CrosstalkFilter(channel - 1)).filter_blocks(blocks)
        crosstalk_filter.check_has_own_signal()


@contextmanager
def _open_seekable(audio: Audio) -> Iterator[tuple[BinaryIO, Clip]]:
    """Yield a seekable file, and the clip that says which part of it to read."""
    if isinstance(audio, str | os.PathLike | Clip):
        clip = audio if isinstance(audio, Clip) else Clip(Path(audio))
        if not clip.path.is_file():
            raise AudioError("is not a file" if clip.path.exists() else "no such file")
        with clip.path.open("rb", buffering=0) as file:
            yield file, clip
    elif isinstance(audio, bytes | bytearray):
        yield io.BytesIO(audio), Clip(Path())
    elif _is_open_file(audio):
        with tempfile.SpooledTemporaryFile(1 << 26) as spooled_file:
            _copy_file(audio, cast(BinaryIO, spooled_file))
            yield cast(BinaryIO, spooled_file), Clip(Path(describe_audio(audio)))
    else:
        raise InputError(f"audio must be a path, an open file, bytes or a NumPy array, not {type(audio).__name__}")


def _copy_file(source: OpenFile, destination: BinaryIO) -> None:
    """Copy `source`, from its start if it can seek. The decoders read only the copy, so any file object works."""
    if isinstance(source, io.TextIOBase) or getattr(source, "closed", False):
        raise InputError(f"{describe_audio(source)} must be open for reading in binary mode, as by open(path, 'rb')")
    if getattr(source, "seekable", bool)():
        cast(BinaryIO, source).seek(0)
    while destination.tell() <= MAX_BYTES and (chunk := source.read(1 << 20)):
        destination.write(chunk)


def _split_array(samples: np.ndarray, rate: float | None, max_seconds: float) -> Iterator[Block]:
    if rate is None:
        raise InputError("an array of samples needs `sample_rate`")
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "fiu":
        raise InputError(f"samples must be real numbers in one or two dimensions, not {samples.dtype}{samples.shape}")
    if samples.ndim == 1:
        samples = samples[:, None]
    elif 0 < samples.shape[0] < samples.shape[1]:
        samples = samples.T
    check_format(rate, samples.shape[1])
    check_duration(len(samples) / rate, max_seconds)
    for start in range(0, len(samples), step := int(BLOCK_SECONDS * rate)):
        yield Block(samples[start : start + step].astype(np.float32, order="C"), rate)


def _validate_blocks(blocks: Iterable[Block], channel: int | None, max_seconds: float) -> Iterator[Block]:
    """Enforce `max_seconds`, check that `channel` exists, and zero non-finite samples."""
    seconds = 0.0
    for samples, rate in blocks:
        seconds += len(samples) / rate
        check_duration(seconds, max_seconds)
        if channel is not None and not 1 <= channel <= samples.shape[1]:
            raise AudioError(f"has no channel {channel}, only {samples.shape[1]}")
        zero_invalid_samples(samples)
        yield Block(samples, rate)


def _resample_blocks(blocks: Iterable[Block]) -> Iterator[FloatArray]:
    """Resample block by block, so that a long recording is never in memory at its original sample rate."""
    for (rate, channel_count), group in groupby(blocks, lambda block: (block.sample_rate, block.samples.shape[1])):
        if rate == SAMPLE_RATE:
            yield from (block.samples for block in group)
        else:
            resampler = soxr.ResampleStream(rate, SAMPLE_RATE, channel_count)
            yield from (resampler.resample_chunk(block.samples) for block in group)
            yield resampler.resample_chunk(np.zeros((0, channel_count), np.float32), last=True)
