"""Records of replaced and deleted profiles: their random IDs, and replay fingerprints of former enrollments."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import batched

from speakerver.arrays import deserialize_arrays, serialize_arrays
from speakerver.models.profile import RetainedFeatures
from speakerver.store import migrations
from speakerver.store.codec import Cipher
from speakerver.store.database import Database, format_placeholders
from speakerver.store.table import BATCH_ROWS, ProfileMetadata

MAX_FORMER_ENROLLMENTS = 20  # per speaker

_CONTEXT = b"former enrolment"  # part of the stored format, like the spelling of the column


class Lineage:
    """The tables `replacements` and `deletions`. Write to them in the transaction that changes the profile.

    A former enrollment is encrypted with the speaker's secret, which survives replacement but not deletion.
    """

    def __init__(self, database: Database) -> None:
        self._database = database

    def record_replacement(self, former_id: str, speaker_id: str, secret: bytes, retained: bytes | None) -> None:
        """Link `former_id` to `speaker_id`. `retained` is the former profile's retained features; None if damaged."""
        database, blob = self._database, b""
        if retained:
            features = replace(RetainedFeatures.from_arrays(deserialize_arrays(retained)), groups=())
            blob = Cipher(b"", secret).encode_blob(serialize_arrays(features.to_arrays()), _CONTEXT)
        database.execute_write("UPDATE replacements SET speaker_id = ? WHERE speaker_id = ?", speaker_id, former_id)
        self.insert_replacements([(former_id, time.time(), speaker_id, blob)])
        query = """UPDATE replacements SET enrolment = ? WHERE speaker_id = ? AND length(enrolment) > 0
            AND time NOT IN (SELECT time FROM replacements WHERE speaker_id = ? ORDER BY time DESC LIMIT ?)"""
        database.execute_write(query, b"", speaker_id, speaker_id, MAX_FORMER_ENROLLMENTS)

    def insert_replacements(self, rows: Iterable[Sequence[object]]) -> None:
        self._database.execute_many("INSERT INTO replacements VALUES (?, ?, ?, ?) ON CONFLICT DO NOTHING", rows)

    def record_deletion(self, metadata: ProfileMetadata) -> list[str]:
        """Record the speaker's current and former IDs as deleted, and return them."""
        speaker_ids = list({metadata.id, metadata.subject, *self.get_former_ids(metadata.id)})
        self._database.execute_write("DELETE FROM replacements WHERE speaker_id = ?", metadata.id)
        self.insert_deletions(speaker_ids)
        return speaker_ids

    def insert_deletions(self, speaker_ids: Iterable[str]) -> None:
        self._database.execute_many("INSERT INTO deletions VALUES (?) ON CONFLICT DO NOTHING", zip(speaker_ids))

    def drop_obsolete_rows(self) -> None:
        """Delete the replacement rows of speakers without a profile, and the deletion rows of speakers with one."""
        for query in (
            "DELETE FROM replacements WHERE NOT EXISTS (SELECT 1 FROM profiles WHERE id = speaker_id)",
            "DELETE FROM deletions WHERE id IN (SELECT id FROM profiles UNION SELECT subject FROM profiles)",
        ):
            self._database.execute_write(query)

    def get_deleted_ids(self) -> set[str]:
        if not migrations.format_has_table(self._database, "deletions"):
            return set()
        return {speaker_id for (speaker_id,) in self._database.fetch_rows("SELECT id FROM deletions")}

    def get_former_ids(self, speaker_id: str) -> list[str]:
        return list({former_id for (former_id,) in self.select_replacements("former_id", "speaker_id", [speaker_id])})

    def get_current_ids(self, former_ids: Iterable[str]) -> dict[str, str]:
        return dict(self.select_replacements("former_id, speaker_id", "former_id", former_ids))

    def read_former_enrollments(self, speaker_id: str, secret: bytes) -> list[RetainedFeatures]:
        cipher, rows = Cipher(b"", secret), self.select_replacements("enrolment", "speaker_id", [speaker_id])
        return [
            RetainedFeatures.from_arrays(deserialize_arrays(data))
            for (blob,) in rows
            if (data := cipher.decode_blob(blob, _CONTEXT))
        ]

    def select_replacements(self, columns: str, key_column: str, keys: Iterable[str]) -> list[tuple]:
        """Return `columns` of the replacement rows whose `key_column` is in `keys`."""
        if not (table := migrations.get_replacements_table(self._database)):
            return []
        return [
            row
            for batch in batched(keys, BATCH_ROWS, strict=False)
            for row in self._database.fetch_rows(
                f"SELECT {columns} FROM {table} WHERE {key_column} IN ({format_placeholders(batch)})", *batch
            )
        ]
