"""Split concatenated MP4 or Matroska files, of which FFmpeg would omit some."""

import io
import os
import re
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO, cast

_MATROSKA_START = re.compile(rb"\x1a\x45\xdf\xa3.{1,48}?\x42\x82.(?:webm|matroska)", re.DOTALL)
_MAX_MATCH_BYTES = 64
_CHUNK_BYTES = 1 << 20


def split_concatenated_files(file: BinaryIO) -> Iterator[BinaryIO]:
    """Yield a view of each MP4 or Matroska file in `file`, or `file` itself if it is a single one or another format."""
    file_size = file.seek(0, os.SEEK_END)
    file.seek(0)
    is_matroska = _MATROSKA_START.match(file.read(_MAX_MATCH_BYTES))
    starts = list(find_matches(_MATROSKA_START, file) if is_matroska else _find_mp4_starts(file, file_size))
    file.seek(0)
    for start, end in pairwise([0, *starts, file_size]):
        yield cast(BinaryIO, _FileView(file, start, end)) if starts else file


def find_matches(pattern: re.Pattern[bytes], file: BinaryIO) -> Iterator[int]:
    """Yield the offset of each match of `pattern` after the first byte of `file`."""
    for offset in range(1, file.seek(0, os.SEEK_END), _CHUNK_BYTES):
        file.seek(offset)
        matches = pattern.finditer(file.read(_CHUNK_BYTES + _MAX_MATCH_BYTES))
        yield from (offset + match.start() for match in matches if match.start() < _CHUNK_BYTES)


def _find_mp4_starts(file: BinaryIO, file_size: int) -> Iterator[int]:
    """Yield the offset of each top-level `ftyp` box but the first."""
    position = 0
    while position + 8 <= file_size:
        file.seek(position)
        header = file.read(16)
        size, is_start = int.from_bytes(header[:4]), header[4:8] == b"ftyp"
        if size == 1:
            size = int.from_bytes(header[8:])
        if size < 8 or not (position or is_start):
            break
        if position and is_start:
            yield position
        position += size


class _FileView(io.RawIOBase):
    """The bytes of `file` from `start` to `end`."""

    def __init__(self, file: BinaryIO, start: int, end: int) -> None:
        self._file, self._start, self._size, self._position = file, start, end - start, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1, /) -> bytes:
        remaining = max(self._size - self._position, 0)
        self._file.seek(self._start + self._position)
        data = self._file.read(remaining if size < 0 else min(size, remaining))
        self._position += len(data)
        return data
