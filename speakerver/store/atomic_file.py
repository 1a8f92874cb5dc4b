"""Atomic creation of a SQLite file. It is unlinked until complete, so a crash leaves no partial copy of profiles."""

import contextlib
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import IO

from speakerver.output import NEW_FILE, check_output, report_write_errors
from speakerver.store.sqlite import SqliteFile

_CHUNK_BYTES = 1 << 24


class _UnlinkedDatabase(SqliteFile):
    """A single connection to an unlinked file. It cannot reconnect, so it is unusable after any error."""

    def __init__(self, file: Path, temporary_path: Path) -> None:
        super().__init__(temporary_path)
        self.label = str(file)
        with self._acquire_connection() as connection:
            connection.execute("PRAGMA journal_mode = MEMORY")
            connection.execute("PRAGMA synchronous = OFF")

    def create_file(self) -> None:
        """Do nothing: the file is open, and its path must not be created again."""

    def _restrict_permissions(self) -> None:
        """Do nothing: `tempfile` creates files with mode 0600."""

    def _get_file_identity(self) -> object:
        return id(self)


@contextlib.contextmanager
def create_database_file(file: Path) -> Iterator[SqliteFile]:
    """Yield an empty database, which is saved as the new `file` (mode 0600) if the block raises no error."""
    check_output(file, NEW_FILE)
    with report_write_errors(file):
        file.parent.mkdir(parents=True, exist_ok=True)
        with _create_partial_file(file) as temporary_file:
            with contextlib.closing(_UnlinkedDatabase(file, Path(temporary_file.name))) as database:
                if os.name == "posix":  # Windows cannot unlink an open file
                    Path(temporary_file.name).unlink()
                yield database
            _publish_file(temporary_file, file)


def _create_partial_file(file: Path) -> AbstractContextManager[IO[bytes]]:
    return tempfile.NamedTemporaryFile(dir=file.parent, prefix=f"{file.name}.partial-", delete_on_close=False)


def _publish_file(temporary_file: IO[bytes], file: Path) -> None:
    """Move the content of `temporary_file` to the new `file`.

    An unlinked file cannot be linked again, and SQLite cannot open an O_TMPFILE file, so the bytes must be copied.
    """
    try:
        descriptor = os.open(file.parent, os.O_TMPFILE | os.O_WRONLY, 0o600)
    except AttributeError, OSError:  # only Linux has O_TMPFILE, and not on every file system
        with _create_partial_file(file) as output:
            _move_content(temporary_file, output)
            output.close()
            check_output(file, NEW_FILE)
            Path(output.name).rename(file)
    else:
        with os.fdopen(descriptor, "wb") as output:
            _move_content(temporary_file, output)
            os.link(f"/proc/self/fd/{descriptor}", file, follow_symlinks=True)
    try:
        _sync_directory(file.parent)
    except OSError:
        file.unlink()
        raise


def _move_content(source: IO[bytes], target: IO[bytes]) -> None:
    """Copy `source` to `target` from the last chunk backward, truncating `source` to avoid doubling disk usage."""
    for start in reversed(range(0, source.seek(0, os.SEEK_END), _CHUNK_BYTES)):
        source.seek(start)
        chunk = source.read()
        source.truncate(start)
        target.seek(start)
        target.write(chunk)
    target.flush()
    os.fsync(target.fileno())


def _sync_directory(directory: Path) -> None:
    if os.name == "posix":
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
