"""The base class of both database engines: a connection pool and transactions. Queries use `?` placeholders."""

import contextlib
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from speakerver.errors import StoreError

FORMAT_VERSION = 3
LOCK_TIMEOUT_SECONDS = 60
SHORT_LOCK_TIMEOUT_SECONDS = 0.1  # for writes that can be skipped

_MAX_CONNECTIONS = 12

type Values = Sequence[object]


class CorruptError(StoreError):
    """The engine's internal structures, such as an index, are inconsistent."""


class CommitError(StoreError):
    """COMMIT reported a failure, so the transaction may or may not have been applied."""


class NewRow(NamedTuple):
    table: str  # followed by a column list, unless `values` covers all columns
    values: Values


class _ThreadTransaction(threading.local):
    connection: Any = None  # None outside a transaction


class Database(ABC):
    """A thread-safe connection pool. During a transaction, all statements of its thread use the same connection."""

    label: str  # the address for error messages, without any password
    path: Path | None = None
    types: ClassVar[dict[str, str]]  # this engine's SQL for the column types and table options in `schema`
    padding: ClassVar[bytes] = b""

    def __init__(self) -> None:
        self._idle_connections: list[tuple[object, Any]] = []
        self._pool_semaphore = threading.BoundedSemaphore(_MAX_CONNECTIONS)
        self._transaction = _ThreadTransaction()

    def fetch_rows(self, query: str, *values: object) -> list[tuple]:
        with self._acquire_connection() as connection:
            return self._execute_query(connection, query, values).fetchall()

    def fetch_batches(self, query: str) -> Iterator[list[tuple]]:
        """Yield the result of `query` in batches, with bounded memory. Requires an open transaction."""
        with self._acquire_connection() as connection, contextlib.closing(self._create_cursor(connection)) as cursor:
            cursor.execute(query)
            while rows := cursor.fetchmany(1000):
                yield rows

    def execute_write(self, query: str, *values: object) -> int:
        """Execute `query` and return the number of changed rows. Outside a transaction, it is autocommitted."""
        with self._acquire_write_lock(), self._acquire_connection() as connection:
            return self._execute_query(connection, query, values).rowcount

    def execute_and_insert(self, row: NewRow | None, query: str, *values: object, durable: bool = False) -> bool:
        """Execute `query` and return whether it changed a row. If it did, insert `row` in the same transaction."""
        with self.open_transaction(lock=None, durable=durable):
            is_changed = bool(self.execute_write(query, *values))
            if is_changed and row:
                self.insert_row(row)
        return is_changed

    def pop_rows(self, table: str, condition: str, *values: object) -> list[tuple]:
        """Atomically delete and return the rows that match `condition`: only one concurrent caller gets each."""
        with self.open_transaction():  # SQLite supports RETURNING only from version 3.35
            rows = self.fetch_rows(f"SELECT * FROM {table} WHERE {condition}", *values)
            self.execute_write(f"DELETE FROM {table} WHERE {condition}", *values)
        return rows

    def insert_row(self, row: NewRow) -> None:
        self.execute_write(f"INSERT INTO {row.table} VALUES ({format_placeholders(row.values)})", *row.values)

    def execute_many(self, query: str, rows: Iterable[Values]) -> None:
        with self._acquire_write_lock(), self._acquire_connection() as connection:
            connection.cursor().executemany(self._convert_placeholders(query), rows)

    def insert_rows(self, table: str, rows: Sequence[Values]) -> None:
        if rows:
            self.execute_many(f"INSERT INTO {table} VALUES ({format_placeholders(rows[0])})", rows)

    def copy_table(self, source: Database, table: str, prefix: str = "") -> None:
        """Copy `table` from `source`, skipping rows that conflict. Both databases require an open transaction.

        If `source` has an earlier format, it may lack the table or its last columns.
        """
        if source.has_table(table):
            with source._acquire_connection() as connection:
                columns = [column[0] for column in connection.execute(f"SELECT * FROM {table} LIMIT 0").description]
            target = f"{prefix}{table} ({', '.join(columns)})"
            query = f"INSERT INTO {target} VALUES ({format_placeholders(columns)}) ON CONFLICT DO NOTHING"
            for rows in source.fetch_batches(f"SELECT * FROM {table}"):
                self.execute_many(query, rows)

    @contextlib.contextmanager
    def open_transaction(self, lock: str | None = "store", *, durable: bool = False) -> Iterator[None]:
        """Run the block in a transaction. A nested call joins the outer transaction, and its arguments are ignored.

        Args:
            lock: Transactions with the same lock name are serialized. With None, each statement must tolerate
                concurrent writers.
            durable: Make the commit survive a power failure. Only SQLite's state file does not always do so.
        """
        with self._acquire_write_lock(), self._run_transaction(self._get_begin_statement(lock)):
            yield

    def open_joint_transaction(self, state: Database | None) -> AbstractContextManager[None]:
        """Open a transaction that includes the tables of `state`. Qualify their names with `get_table_prefix`."""
        return self.open_transaction()

    def get_table_prefix(self, state: Database) -> str:
        return "" if state is self else "state."

    @abstractmethod
    def try_execute_many(self, query: str, rows: Iterable[Values]) -> bool:
        """Execute `query` for `rows`. Return False on an error or after `SHORT_LOCK_TIMEOUT_SECONDS` of waiting."""

    @abstractmethod
    def lock_tables(self, tables: Iterable[str]) -> None:
        """Block all other writers of `tables` until the transaction ends."""

    @abstractmethod
    def disable_blob_statistics(self) -> None:
        """Erase the query planner's samples of all blob columns, and disable further sampling."""

    @abstractmethod
    def open_snapshot(self) -> AbstractContextManager[None]:
        """Open a read-only transaction with a consistent snapshot of the database."""

    @abstractmethod
    def get_format(self) -> int:
        """Return the format version, or 0 without tables. Raises for a newer format or another program's database."""

    @abstractmethod
    def set_format(self) -> None:
        """Write the application ID and `FORMAT_VERSION`. In a new database, call this before creating tables."""

    @abstractmethod
    def create_file(self) -> None:
        """Create the database file if it is missing, so that a transaction can begin."""

    @abstractmethod
    def has_table(self, name: str) -> bool: ...

    @abstractmethod
    def rebuild_indexes(self, table: str) -> None: ...

    @abstractmethod
    def advance_sequence(self, table: str) -> None:
        """Advance the auto-increment sequence of `table` past the rows that were copied in. It never decreases."""

    def truncate_wal(self) -> None:
        """Erase deleted data from the write-ahead log. That is possible only for SQLite's state file."""
        return

    def create_damage_error(self, cause: str) -> StoreError:
        return StoreError(f"{self.label}: the store is damaged ({cause}); restore it from a backup")

    def close(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._idle_connections.pop()[1].close()

    @abstractmethod
    def _open_connection(self) -> Any: ...

    @abstractmethod
    def _get_begin_statement(self, lock: str | None) -> str: ...

    @abstractmethod
    def _translate_error(self, error: Exception) -> StoreError | None:
        """Return the `StoreError` for a database driver's `error`, or None for any other exception."""

    @abstractmethod
    def _create_cursor(self, connection: Any) -> Any: ...

    def _get_file_identity(self) -> object:
        """Return a token for the database file. Pooled connections are discarded when it changes."""
        return None

    def _is_usable(self, connection: Any) -> bool:
        return True

    def _convert_placeholders(self, query: str) -> str:
        return query

    def _acquire_write_lock(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def _execute_query(self, connection: Any, query: str, values: Values) -> Any:
        return connection.execute(query, values)

    def _validate_format(self, version: int) -> int:
        if version > FORMAT_VERSION:
            raise StoreError(f"{self.label}: the store has the newer format {version}; upgrade speakerver to open it")
        return version

    @contextlib.contextmanager
    def _run_transaction(self, *begin: str, cleanup: str | None = None, read_only: bool = False) -> Iterator[None]:
        """Execute the `begin` statements, run the block, commit, and reset the connection with `cleanup`."""
        if self._transaction.connection is not None:
            yield
            return
        with self._acquire_connection() as connection:
            self._transaction.connection = connection
            try:
                for statement in begin:
                    connection.execute(statement)
                yield
                if read_only:  # a failed commit would be reported after the copy's target had already committed
                    connection.rollback()
                    return
                try:
                    self._commit_transaction(connection)
                    if cleanup:
                        connection.execute(cleanup)
                except Exception as error:
                    raise CommitError(str(self._translate_error(error) or error)) from None
            finally:
                self._transaction.connection = None

    def _commit_transaction(self, connection: Any) -> None:
        connection.commit()

    @contextlib.contextmanager
    def _acquire_connection(self) -> Iterator[Any]:
        try:
            if self._transaction.connection is not None:
                yield self._transaction.connection
                return
            with self._pool_semaphore:
                identity = self._get_file_identity()
                connection = self._pop_idle_connection(identity) or self._open_connection()
                try:
                    yield connection
                except BaseException:
                    connection.close()  # also rolls back
                    raise
                self._idle_connections.append((identity, connection))
        except Exception as error:
            if store_error := self._translate_error(error):
                raise store_error from None
            raise

    def _pop_idle_connection(self, identity: object) -> Any:
        with contextlib.suppress(IndexError):
            while True:
                connection_identity, connection = self._idle_connections.pop()
                if connection_identity == identity and self._is_usable(connection):
                    return connection
                connection.close()
        return None


def format_placeholders(values: Values) -> str:
    return ", ".join("?" * len(values))
