"""Parse a WAV header from a stream that cannot seek.

The standard `wave` module accepts float samples from Python 3.15 on, but before 3.15 cannot report the format tag.
"""

import struct
from typing import BinaryIO, NamedTuple

_PCM, _FLOAT, _ALAW, _MULAW, _EXTENSIBLE = 1, 3, 6, 7, 0xFFFE
_SUBFORMAT_GUID_SUFFIX = bytes.fromhex("000000001000800000aa00389b71")  # follows the two bytes of the format tag
# FFmpeg's raw format for each format tag and sample size in bytes.
_RAW_FORMATS = {
    (_PCM, 1): "u8",
    (_PCM, 2): "s16le",
    (_PCM, 3): "s24le",
    (_PCM, 4): "s32le",
    (_FLOAT, 4): "f32le",
    (_FLOAT, 8): "f64le",
    (_ALAW, 1): "alaw",
    (_MULAW, 1): "mulaw",
}
_FORMAT_FIELDS = struct.Struct("<HHI6xH")  # format tag, channel count, sample rate, bits per sample
_MAX_CHUNK_BYTES = 1 << 20


class WavHeader(NamedTuple):
    raw_format: str
    sample_rate: int
    channel_count: int


def read_wav_header(stream: BinaryIO) -> WavHeader | None:
    """Read `stream` up to its first sample, ignoring the stated RIFF and data sizes.

    Return None if it is not WAV, its header is truncated, or its encoding has no raw format.
    """
    riff_header = stream.read(12)
    if (riff_header[:4], riff_header[8:]) != (b"RIFF", b"WAVE"):
        return None
    header = None
    while len(chunk_header := stream.read(8)) == 8:
        chunk_id, chunk_size = struct.unpack("<4sI", chunk_header)
        if chunk_id == b"data":
            return header
        if chunk_size > _MAX_CHUNK_BYTES:
            break
        chunk = stream.read(chunk_size + chunk_size % 2)
        if chunk_id == b"fmt ":
            header = _parse_format_chunk(chunk)
    return None


def _parse_format_chunk(chunk: bytes) -> WavHeader | None:
    if len(chunk) < _FORMAT_FIELDS.size:
        return None
    format_tag, channel_count, sample_rate, bits_per_sample = _FORMAT_FIELDS.unpack_from(chunk)
    if format_tag == _EXTENSIBLE and chunk[26:40] == _SUBFORMAT_GUID_SUFFIX:
        format_tag = int.from_bytes(chunk[24:26], "little")
    raw_format = _RAW_FORMATS.get((format_tag, (bits_per_sample + 7) // 8))
    return WavHeader(raw_format, sample_rate, channel_count) if raw_format and channel_count else None
