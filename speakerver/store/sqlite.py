"""The SQLite engine. It uses a rollback journal, so the store is a single file that can be copied or moved."""

import contextlib
import os
import sqlite3
import threading
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import ClassVar
from urllib.parse import quote

from speakerver.errors import StoreError
from speakerver.store.database import (
    FORMAT_VERSION,
    LOCK_TIMEOUT_SECONDS,
    SHORT_LOCK_TIMEOUT_SECONDS,
    CorruptError,
    Database,
    Values,
)

_PAGE_SIZE = 4096


class SqliteFile(Database):
    """The SQLite database at `path`. If the file is replaced or deleted, its connections are discarded."""

    path: Path
    types: ClassVar = {
        "text": "TEXT",
        "bytes": "BLOB",
        "real": "REAL",
        "serial": "INTEGER PRIMARY KEY AUTOINCREMENT",
        "small_rows": "WITHOUT ROWID",
    }
    # SQLite leaves stale copies of a row's first page behind when it rebalances its trees, but zeroes freed overflow
    # pages. Padding moves all personal data to overflow pages, so that DELETE erases it without a VACUUM.
    padding = bytes(_PAGE_SIZE)

    _application_id = 0x53504B56  # "SPKV"
    _description = "store"
    # A commit is the deletion of the journal, and only EXTRA syncs the directory after that.
    _pragmas: tuple[str, ...] = ("synchronous = EXTRA",)

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self.label = path.absolute(), str(path)
        self._write_lock = threading.RLock()  # SQLite's busy handler would sleep for milliseconds
        self._verified_identity: object = None

    def get_format(self) -> int:
        identity = self._get_file_identity()
        if identity is None:
            return 0
        if identity == self._verified_identity:
            return FORMAT_VERSION
        ((application_id, version, table_count),) = self.fetch_rows(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        )
        if not application_id and not table_count:
            return 0
        if not self._is_speakerver_file(application_id):
            raise StoreError(f"{self.label}: not a speakerver {self._description}")
        if version == FORMAT_VERSION and self._transaction.connection is None:  # a transaction may roll back
            self._verified_identity = identity
        return self._validate_format(version)

    def set_format(self) -> None:
        if not self.get_format():
            self._restrict_permissions()
        self.execute_write(f"PRAGMA application_id = {self._application_id}")
        self.execute_write(f"PRAGMA user_version = {FORMAT_VERSION}")

    def create_file(self) -> None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True, mode=0o700)
            # Closing a descriptor of an existing file would drop the locks of this process's connections.
            with contextlib.suppress(FileExistsError):
                self.path.touch(0o600, exist_ok=False)
        except OSError as error:
            raise StoreError(f"{self.label}: cannot create the {self._description}: {error.strerror}") from error

    @contextlib.contextmanager
    def open_snapshot(self) -> Iterator[None]:
        # Block writers entirely: a writer that waits to commit would block all other readers.
        with (
            self._acquire_write_lock(),
            self._run_transaction("BEGIN IMMEDIATE" if self.is_writable() else "BEGIN", read_only=True),
        ):
            yield

    def is_writable(self) -> bool:
        return os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)

    @contextlib.contextmanager
    def open_joint_transaction(self, state: Database | None) -> Iterator[None]:
        """Open a transaction with `state` attached. A failed write to either file rolls back both.

        SQLite writes and syncs this file, then commits the attached one, and only then deletes this file's journal.
        """
        if state is None or state is self:
            transaction = self.open_transaction()
        else:
            assert state.path
            attach = f"ATTACH '{format_file_uri(state.path)}?mode=rw' AS state"
            transaction = self._run_transaction(
                attach, "PRAGMA state.synchronous = FULL", "BEGIN IMMEDIATE", cleanup="DETACH state"
            )
        with self._acquire_write_lock(), transaction:
            yield

    def try_execute_many(self, query: str, rows: Iterable[Values]) -> bool:
        with contextlib.suppress(sqlite3.Error, StoreError):
            with contextlib.closing(self._open_connection(SHORT_LOCK_TIMEOUT_SECONDS)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE")
                connection.executemany(query, rows)
            return True
        return False

    def lock_tables(self, tables: Iterable[str]) -> None:
        """Do nothing: a SQLite write transaction already blocks all other writers."""

    def disable_blob_statistics(self) -> None:
        """Do nothing: SQLite collects statistics only on ANALYZE."""

    def has_table(self, name: str) -> bool:
        return bool(self.fetch_rows("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def rebuild_indexes(self, table: str) -> None:
        self.execute_write(f"REINDEX {table}")

    def advance_sequence(self, table: str) -> None:
        """Do nothing: AUTOINCREMENT already accounts for copied rows."""

    def _is_speakerver_file(self, application_id: int) -> bool:
        return application_id == self._application_id

    def _restrict_permissions(self) -> None:
        self.path.chmod(0o600)

    def _get_uri(self) -> str:
        return f"{format_file_uri(self.path)}?mode=rw"

    def _get_file_identity(self) -> object:
        # Include ctime and size, because SQLite may not detect that another store was copied over the same inode.
        status = self._stat_file()
        return status and (status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size)

    def _stat_file(self) -> os.stat_result | None:
        try:
            return self.path.stat()
        except FileNotFoundError:
            return None
        except OSError as error:
            raise StoreError(f"{self.label}: cannot use the {self._description}: {error.strerror}") from error

    def _open_connection(self, lock_timeout: float = LOCK_TIMEOUT_SECONDS) -> sqlite3.Connection:
        if self.path.is_dir():
            raise StoreError(f"{self.label}: is a directory, but a {self._description} must be a file")
        connection = sqlite3.connect(
            self._get_uri(), timeout=lock_timeout, isolation_level=None, check_same_thread=False, uri=True
        )
        connection.text_factory = lambda text: text.decode(errors="replace")  # the checksums detect damage
        try:
            for pragma in ("secure_delete = ON", "fullfsync = ON", f"page_size = {_PAGE_SIZE}", *self._pragmas):
                connection.execute(f"PRAGMA {pragma}")
        except sqlite3.Error:
            connection.close()
            raise
        return connection

    def _get_begin_statement(self, lock: str | None) -> str:
        return "BEGIN IMMEDIATE"

    def _create_cursor(self, connection: sqlite3.Connection) -> sqlite3.Cursor:
        return connection.cursor()

    @contextlib.contextmanager
    def _acquire_write_lock(self) -> Iterator[None]:
        if not self._write_lock.acquire(timeout=LOCK_TIMEOUT_SECONDS):
            raise StoreError(f"{self.label}: cannot use the {self._description}: database is locked")
        try:
            yield
        finally:
            self._write_lock.release()

    def _translate_error(self, error: Exception) -> StoreError | None:
        if isinstance(error, sqlite3.OperationalError):
            return StoreError(f"{self.label}: cannot use the {self._description}: {error}")
        if isinstance(error, sqlite3.DatabaseError):
            return CorruptError(f"{self.label}: not a speakerver {self._description}, or a damaged one ({error})")
        return None


def format_file_uri(path: Path) -> str:
    """Return the URI of the absolute `path`. `Path.as_uri` would import an HTTP client, which takes 20 ms."""
    return f"file:///{quote(os.fsencode(path.as_posix().lstrip('/')))}"
