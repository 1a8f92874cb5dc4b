"""Decode an audio file with libsndfile or, where that would miss samples, with FFmpeg.

libsndfile imports quickly and can seek, but trusts the length that a file states or implies.
FFmpeg reads to the end, so it decodes every file whose length may be wrong.
"""

import io
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, groupby
from typing import TYPE_CHECKING, BinaryIO, cast

import numpy as np
import soundfile

from speakerver.audio import FFMPEG_RAW_FORMATS, HEADERLESS_FORMATS, SOUNDFILE_RAW_FORMATS
from speakerver.audio.blocks import BLOCK_SECONDS, Block, check_duration, check_format
from speakerver.audio.clip import Clip
from speakerver.audio.concatenation import find_matches, split_concatenated_files
from speakerver.audio.signatures import NOT_AUDIO_MESSAGE, PREFIX_BYTES, check_sphere_header, is_other_format
from speakerver.audio.tracks import merge_tracks
from speakerver.audio.wav_header import read_wav_header
from speakerver.errors import AudioError

if TYPE_CHECKING:
    from av import AudioFrame, AudioStream
    from av.container import InputContainer

_MAGIC_NUMBERS = (b"RIFF", b"fLaC", b"OggS", b".snd", b"NIST", b"FORM")
_UNKNOWN_LENGTH = 1 << 62
_SOUNDFILE_SPHERE_HEADER_BYTES = 1024  # libsndfile ignores the fields after these
# Asterisk's .pcm is µ-law and its .raw is 8 kHz, but other programs use both for any encoding and sample rate.
_UNSUPPORTED_RAW_SUFFIXES = (".pcm", ".raw", ".g719", ".g723", ".ilbc", ".siren7", ".siren14")
_OGG_STREAM_START = re.compile(b"OggS\0\2")
_FILE_STARTS = {"FLAC": re.compile(b"fLaC[\0\x80]\0\0\x22"), "CAF": re.compile(b"caff\0\1\0\0desc")}
# Both libraries would read only the first file.
_CONCATENATED_MESSAGE = "contains several concatenated files, as from cat; join the audio instead: sox A B JOINED"
_MAX_BAD_PACKET_FRACTION = 0.05
_FFMPEG_OPTIONS = {
    # Self-contained formats only: a playlist or a reference would make FFmpeg open something else.
    "format_whitelist": "mov,matroska,aac,amr,asf,caf,flac,mp3,nistsphere,ogg,wav,w64,aiff,au",
    "protocol_whitelist": "none",
    "max_pixels": "1",  # opening a file decodes a frame of each picture in it, however large
}
# Without these, FFmpeg reads seconds ahead before it returns the first sample.
_PIPE_OPTIONS = {"probesize": "32", "max_probe_packets": "1", "ignore_length": "1", "max_size": "1024"}
_PIPED_BLOCK_SECONDS = 0.05


class NeedsFFmpegError(Exception):
    """libsndfile cannot read this file, or not all of it."""


def decode_with_soundfile(file: BinaryIO, clip: Clip, max_seconds: float) -> Iterator[Block]:
    file.seek(0)
    if is_other_format(file.read(PREFIX_BYTES)):
        raise AudioError(NOT_AUDIO_MESSAGE)
    if _has_appended_file(file):
        raise AudioError(_CONCATENATED_MESSAGE)
    file.seek(0)
    if check_sphere_header(file) > _SOUNDFILE_SPHERE_HEADER_BYTES:
        raise NeedsFFmpegError
    try:
        with _open_soundfile(file, clip) as sound:
            rate = sound.samplerate
            check_format(rate, sound.channels)
            first = min(round(clip.start * rate), sound.frames)
            last = sound.frames if clip.end is None else min(round(clip.end * rate), sound.frames)
            file_start = _FILE_STARTS.get(sound.format)
            if last == sound.frames and file_start and _has_second_stream(file_start, file):
                raise AudioError(_CONCATENATED_MESSAGE)
            if last == sound.frames and not _has_reliable_length(sound, file):
                raise NeedsFFmpegError
            clip.check_bounds(sound.frames / rate)
            if (remaining := last - first) < _UNKNOWN_LENGTH:
                check_duration(remaining / rate, max_seconds)
            if first and sound.seekable():
                sound.seek(first)
            elif first:
                sound.read(first, "int16")
            while remaining > 0 and len(
                block := sound.read(min(remaining, BLOCK_SECONDS * rate), "float32", always_2d=True)
            ):
                remaining -= len(block)
                yield Block(block, rate)
            if remaining:  # the file is shorter than its header states
                clip.check_bounds((last - remaining) / rate)
    except soundfile.LibsndfileError as error:
        raise NeedsFFmpegError from error


def decode_with_ffmpeg(file: BinaryIO, clip: Clip, max_seconds: float) -> Iterator[Block]:
    position, channel_count = 0.0, None
    for samples, rate in _decode_parts(file, clip, max_seconds):
        if samples.shape[1] != (channel_count := channel_count or samples.shape[1]):
            raise AudioError(_CONCATENATED_MESSAGE)
        first, last = (None if time is None else round((time - position) * rate) for time in (clip.start, clip.end))
        if last is not None and last <= 0:
            return
        position += len(samples) / rate
        yield Block(samples[max(first or 0, 0) : last], rate)
    clip.check_bounds(position)


def _decode_parts(file: BinaryIO, clip: Clip, max_seconds: float) -> Iterator[Block]:
    """Yield all samples of `file`, which may be several concatenated files."""
    import av

    options, format_name, message = _FFMPEG_OPTIONS, None, NOT_AUDIO_MESSAGE
    if (suffix := _get_raw_suffix(file, clip)) in FFMPEG_RAW_FORMATS:
        format_name, raw_options = FFMPEG_RAW_FORMATS[suffix]
        options = options | raw_options | {"format_whitelist": format_name}
    elif suffix in _UNSUPPORTED_RAW_SUFFIXES:
        message = (
            f"cannot be decoded: headerless {suffix} is ambiguous or unsupported; convert it to WAV, "
            f"or use the extension of its encoding: {' '.join(HEADERLESS_FORMATS)}"
        )
    for part in split_concatenated_files(file):
        with _open_container(part, options, format_name, message) as container:
            # The duration of MP3, ADTS and raw formats may be an estimate. That of Matroska includes its start time.
            is_estimate = container.format.name in ("mp3", "aac", format_name)
            if container.duration and clip.end is None and not is_estimate:
                duration = (container.duration - max(container.start_time or 0, 0)) / av.time_base
                check_duration(duration - clip.start, max_seconds)
            yield from _decode_container(container, BLOCK_SECONDS)


def decode_piped_blocks(pipe: BinaryIO) -> Iterator[Block]:
    """Yield the samples as soon as they arrive, whatever length the header states."""
    options, format_name = _FFMPEG_OPTIONS | _PIPE_OPTIONS, None
    if not pipe.seekable():
        # FFmpeg would probe a WAV's first 64 KiB (4 s of a call) for S/PDIF, so it is given raw samples.
        rewindable = _RewindablePipe(pipe)
        if header := read_wav_header(cast(BinaryIO, rewindable)):
            format_name = header.raw_format
            layout = {"sample_rate": str(header.sample_rate), "ch_layout": f"{header.channel_count}C"}
            options |= layout | {"format_whitelist": format_name}
        else:
            rewindable.rewind()
            pipe = cast(BinaryIO, rewindable)
            check_sphere_header(pipe)
            rewindable.rewind(is_final=True)
    else:
        position = pipe.tell()
        check_sphere_header(pipe)
        pipe.seek(position)
    with _open_container(pipe, options, format_name) as container:
        blocks = _decode_container(container, _PIPED_BLOCK_SECONDS)
        if container.format.name.startswith("mov"):
            try:
                blocks = chain([next(blocks)], blocks)
            except StopIteration, ValueError:
                raise AudioError("an MP4 file with its index at the end cannot be piped; pass its path") from None
        yield from blocks


class _RewindablePipe:
    """A pipe whose first megabyte is buffered, so that it can be read again."""

    def __init__(self, pipe: BinaryIO) -> None:
        self._pipe, self._prefix, self._is_final = pipe, io.BytesIO(), False

    def rewind(self, *, is_final: bool = False) -> None:
        """Return to the first byte. After the final rewind, nothing more is buffered."""
        self._prefix.seek(0)
        self._is_final = is_final

    def read(self, size: int) -> bytes:
        data = self._prefix.read(size)
        if self._is_final:
            return data or self._pipe.read(size)
        while len(data) < size and self._prefix.tell() < 1 << 20 and (next_bytes := self._pipe.read(size - len(data))):
            data += next_bytes
            self._prefix.write(next_bytes)
        return data


@contextmanager
def _open_container(
    file: BinaryIO, options: dict[str, str], format_name: str | None = None, error_message: str = NOT_AUDIO_MESSAGE
) -> Iterator[InputContainer]:
    import av

    try:
        with av.open(file, "r", format_name, options=options) as container:
            if not container.streams.audio:
                raise AudioError("has no audio stream")
            yield container
    except (av.FFmpegError, ValueError, OSError) as error:
        raise AudioError(error_message) from error


def _get_raw_suffix(file: BinaryIO, clip: Clip) -> str:
    """Return the extension that identifies a headerless format, or "" if `file` has a header."""
    file.seek(0)
    return "" if file.read(4) in _MAGIC_NUMBERS else clip.path.suffix.lower()


def _open_soundfile(file: BinaryIO, clip: Clip) -> soundfile.SoundFile:
    suffix, raw_options = _get_raw_suffix(file, clip), {}
    file.seek(0)
    is_mp3 = file.read(3).startswith((b"ID3", b"\xff"))
    if suffix in SOUNDFILE_RAW_FORMATS:
        subtype, rate = SOUNDFILE_RAW_FORMATS[suffix]
        raw_options = {"format": "RAW", "subtype": subtype, "samplerate": rate, "channels": 1, "endian": "LITTLE"}
    elif suffix in FFMPEG_RAW_FORMATS or (is_mp3 and clip.end is None):  # libsndfile prints warnings on an MP3
        raise NeedsFFmpegError
    file.seek(0)
    # With a descriptor, the format is detected from the content, not the name. libsndfile closes the duplicate.
    return soundfile.SoundFile(os.dup(file.fileno()) if isinstance(file, io.FileIO) else file, "r", **raw_options)


def _has_reliable_length(sound: soundfile.SoundFile, file: BinaryIO) -> bool:
    if sound.format == "OGG":
        return not _has_second_stream(_OGG_STREAM_START, file)
    return sound.frames > 0 and not sound.subtype.startswith("MPEG")


def _has_appended_file(file: BinaryIO) -> bool:
    """Return whether another file starts at the end that a WAV, AIFF or AU header states."""
    file.seek(0)
    magic, size = file.read(4), file.read(4)
    if magic == b".snd":
        file.seek(int.from_bytes(size) + int.from_bytes(file.read(4)))  # the sizes of the header and the data
    elif magic in (b"RIFF", b"FORM"):
        file.seek(8 + int.from_bytes(size, "little" if magic == b"RIFF" else "big"))
    else:
        return False
    following = file.read(5)  # there may be a byte of padding
    return any(start in following for start in _MAGIC_NUMBERS)


def _has_second_stream(stream_start: re.Pattern[bytes], file: BinaryIO) -> bool:
    """Return whether `stream_start` matches anywhere after the first byte of `file`."""
    position = file.tell()
    has_match = any(find_matches(stream_start, file))
    file.seek(position)
    return has_match


def _decode_container(container: InputContainer, seconds: float) -> Iterator[Block]:
    """Yield blocks of `seconds` with the channels of all tracks that have a decoder. Apple's spatial audio has none."""
    streams = [stream for stream in container.streams.audio if stream.codec_context]
    if not streams:
        raise AudioError("its audio codec is not supported")
    frames = _decode_frames(container, streams)
    if len(streams) > 1:
        return merge_tracks(streams, frames, seconds)
    return _convert_frames((frame for _, frame in frames), seconds)


def _decode_frames(container: InputContainer, streams: list[AudioStream]) -> Iterator[tuple[int, AudioFrame]]:
    """Yield each frame with its stream's index.

    A few bad packets are skipped: a truncated last one, or tags between joined files.
    """
    import av

    frame_counts, bad_packet_counts = Counter[int](), Counter[int]()
    for packet in container.demux(tuple(streams)):
        index = packet.stream_index
        try:
            frames = cast("list[AudioFrame]", packet.decode())
        except av.InvalidDataError:
            bad_packet_counts[index] += 1
            continue
        frame_counts[index] += len(frames)
        yield from ((index, frame) for frame in frames)
    for index, count in bad_packet_counts.items():
        if count > math.ceil(_MAX_BAD_PACKET_FRACTION * frame_counts[index]):
            raise ValueError(f"{count} bad packets")


def _convert_frames(frames: Iterator[AudioFrame], seconds: float) -> Iterator[Block]:
    """Yield float32 blocks of `seconds`. Concatenated files may differ in format; all get the first one's layout."""
    import av

    layout = None
    for (rate, channel_count, _), group in groupby(
        frames, lambda frame: (frame.sample_rate, frame.layout.nb_channels, frame.format.name)
    ):
        check_format(rate, channel_count)
        converter = av.AudioResampler("flt", layout, frame_size=int(seconds * rate))
        for converted in (part for frame in chain(group, [None]) for part in converter.resample(frame)):
            layout = converted.layout
            yield Block(converted.to_ndarray().reshape(converted.samples, -1).astype(np.float32), rate)
