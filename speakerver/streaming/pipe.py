"""Reading the buffered input of a pipe without waiting for its writer to close it."""

import io
import select
import time
from typing import BinaryIO

_DRAIN_WAIT_SECONDS = 0.05  # in total: enough to read all of a piped file, but not to follow a live source


class DrainablePipe(io.RawIOBase):
    """An unbuffered `source` that, once `is_draining` is set, reports end of file instead of blocking."""

    def __init__(self, source: BinaryIO) -> None:
        self.is_draining = False
        self._source, self._remaining_wait = source, _DRAIN_WAIT_SECONDS

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return self._source.seekable()

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        return self._source.seek(offset, whence)

    def read(self, size: int = -1, /) -> bytes:
        return b"" if self.is_draining and not self._wait_until_readable() else self._source.read(size)

    def _wait_until_readable(self) -> bool:
        start = time.monotonic()
        try:
            is_readable = bool(select.select([self._source], [], [], self._remaining_wait)[0])
        except OSError:  # the source has no descriptor that can be polled
            return False
        self._remaining_wait = max(self._remaining_wait - (time.monotonic() - start), 0)
        return is_readable
