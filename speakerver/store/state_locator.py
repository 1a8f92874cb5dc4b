"""Locating, creating and migrating the tables of the service state.

These tables refer to speakers only by random IDs, so no name remains after a profile is deleted.
Each invariant that must hold across hosts is enforced by a single conditional statement.
"""

from pathlib import Path

from speakerver.errors import StoreError
from speakerver.store import migrations
from speakerver.store.database import FORMAT_VERSION, Database
from speakerver.store.state_file import ReadOnlyStateFile, StateFile


class StateLocator:
    """Finds the state tables: in the profile database for PostgreSQL and backups, otherwise in a second SQLite file."""

    def __init__(self, profile_database: Database) -> None:
        self._profile_database = profile_database
        self._file: StateFile | None = None
        if profile_database.path:
            self._file = StateFile(Path(f"{profile_database.path.resolve()}.service"))
            if self._file.path.exists() and not self._file.is_writable():
                self._file = ReadOnlyStateFile(self._file.path)
        self._memory_copy: Database | None = None

    def close(self) -> None:
        for database in filter(None, (self._file, self._memory_copy)):
            database.close()
        self._memory_copy = None

    def find_database(self) -> Database | None:
        """Return the state database, migrated to the current format, or None if there is no state."""
        database, version = self._locate_tables()
        return _migrate_database(database) if database and version < FORMAT_VERSION else database

    def find_readable_database(self) -> Database | None:
        """Return the state database for reading, without requiring write access. It may lack the newest tables."""
        database, version = self._locate_tables()
        if database is None or version >= migrations.MIN_READABLE_STATE_FORMAT:
            return database
        if not isinstance(database, ReadOnlyStateFile):
            return _migrate_database(database)
        self._memory_copy = self._memory_copy or _migrate_database(database.copy_to_memory())
        return self._memory_copy

    def ensure_database(self) -> Database:
        """Return the state database, creating it if necessary. The store must exist."""
        return self.find_database() or (_migrate_database(self._file) if self._file else self._profile_database)

    @property
    def database(self) -> Database:
        if database := self.find_database():
            return database
        raise StoreError(f"{(self._file or self._profile_database).label}: the service's state is missing")

    def _locate_tables(self) -> tuple[Database | None, int]:
        """Return the database that contains the state tables, if any, and its format version."""
        if self._file and (version := self._file.get_format()):
            return self._file, version
        database = self._profile_database
        version = database.get_format()
        return database if version and (not self._file or database.has_table("audit")) else None, version


def _migrate_database(database: Database) -> Database:
    """Create or migrate the state tables of `database` in one transaction, and return `database`."""
    database.create_file()
    with database.open_transaction(durable=True):
        migrations.migrate_state(database)
    database.truncate_wal()
    return database
