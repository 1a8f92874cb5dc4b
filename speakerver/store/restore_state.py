"""Restoring a backup's service state. The store's revocations, locks and replay history survive."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from speakerver.store import schema
from speakerver.store.codec import NONCE_BYTES, Cipher
from speakerver.store.database import Database


@dataclass
class KeyChanges:
    """The names of the API keys that a restore affected."""

    added: list[str] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    still_revoked: list[str] = field(default_factory=list)


class StateRestorer:
    """Restores the state tables within a joint transaction of `target`, where `prefix` qualifies their names.

    If `source` is None, the backup has no state, and only replay history that cannot be decrypted is deleted.
    """

    def __init__(self, source: Database | None, target: Database, prefix: str) -> None:
        self._source, self._target, self._prefix = source, target, prefix

    def find_audited_deletions(self) -> list[str]:
        """Return the IDs of deleted profiles in the audit log. Earlier formats record deletions nowhere else."""
        tables = (f"{self._prefix}audit", "changes")
        query = " UNION ".join(f"SELECT speaker_id FROM {table} WHERE action = 'delete'" for table in tables)
        return [speaker_id for (speaker_id,) in self._target.fetch_rows(query)]

    def restore_state(self, secrets: Mapping[str, bytes]) -> KeyChanges:
        """Restore the state. `secrets` maps the current and former IDs of each restored speaker to their secret."""
        target, prefix = self._target, self._prefix
        target.lock_tables(schema.STATE_TABLES)
        self._merge_history(secrets)
        if self._source is None:
            return KeyChanges()
        for table in ("challenges", "answers", "calls", "audit"):
            target.execute_write(f"DELETE FROM {prefix}{table}")
        for table in ("revocations", "lockouts", "audit"):
            target.copy_table(self._source, table, prefix)
        target.advance_sequence("audit")
        return self._restore_keys(self._source)

    def _restore_keys(self, source: Database) -> KeyChanges:
        target, table = self._target, f"{self._prefix}keys"
        old_names = dict(target.fetch_rows(f"SELECT hash, name FROM {table}"))
        backup_names = dict(source.fetch_rows("SELECT hash, name FROM keys"))
        target.execute_write(f"DELETE FROM {table}")
        target.copy_table(source, "keys", self._prefix)
        target.execute_write(f"DELETE FROM {table} WHERE hash IN (SELECT hash FROM {self._prefix}revocations)")
        new_names = dict(target.fetch_rows(f"SELECT hash, name FROM {table}"))
        return KeyChanges(
            added=_subtract_keys(new_names, old_names),
            removed=_subtract_keys(old_names, new_names),
            still_revoked=_subtract_keys(backup_names, new_names),
        )

    def _merge_history(self, secrets: Mapping[str, bytes]) -> None:
        """Insert the backup's rows and then the store's under new numbers, so that running workers read them all."""
        target, table = self._target, f"{self._prefix}history"
        ((last_old_number,),) = target.fetch_rows(f"SELECT coalesce(max(number), 0) FROM {table}")
        sources = [(self._source, "history", 1 << 62), (target, table, last_old_number)]
        inserted_nonces = set()
        for database, source_table, last_number in sources:
            query = f"SELECT * FROM {source_table} WHERE number > ? AND number <= ? ORDER BY number LIMIT 200"
            after = 0
            while database and (rows := database.fetch_rows(query, after, last_number)):
                after, new_rows = rows[-1][0], []
                for _, speaker_id, blob in rows:
                    secret = secrets.get(speaker_id)
                    is_readable = secret and Cipher(b"", secret).decode_blob(blob, speaker_id.encode()) is not None
                    if is_readable and (nonce := blob[:NONCE_BYTES]) not in inserted_nonces:
                        inserted_nonces.add(nonce)
                        new_rows.append((speaker_id, blob))
                target.insert_rows(f"{table} (speaker_id, data)", new_rows)
        target.execute_write(f"DELETE FROM {table} WHERE number <= ?", last_old_number)


def _subtract_keys(names: Mapping[bytes, str], other_names: Mapping[bytes, str]) -> list[str]:
    """Return the sorted `names` whose key hash is not in `other_names`."""
    return sorted(name for key_hash, name in names.items() if key_hash not in other_names)
