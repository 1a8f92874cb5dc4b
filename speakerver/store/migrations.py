"""Support for store formats 1 and 2: reading them in place, and migrating them to the current format.

Each migration runs in the caller's transaction.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable
from datetime import datetime

from speakerver.models.model import SMALL
from speakerver.models.profile import Consent, SpeakerInfo
from speakerver.store import schema
from speakerver.store.codec import hash_api_key
from speakerver.store.database import Database
from speakerver.store.table import EMBEDDING_FIELD, PARTS, DamagedHeaderError, Header, ProfileTable, Row

MIN_READABLE_STATE_FORMAT = 2  # state tables of format 1 must be migrated even for reading

# The built-in models of release 0.1.0, by SHA-256.
_FORMAT_1_MODEL_NAMES = {
    "c9866e53145dce7723860a66bab322517c2294d925bca16b44d9f1822618b21c": "default",
    "2b99e70b037d463c0c80fe381b49d280e6fae43d1fdca87eba54e6f54c23e159": "paper",
}
_FORMAT_1_STATE_TABLES = ("keys", "challenges", "strikes", "audit")
_FIRST_FORMAT_BY_TABLE = {"header": 2, "changes": 2, "deletions": 3, "opt_out_keys": 3}

# A view of format 1 profiles with the current columns. The ID is in the JSON of `info`, after its 4-byte checksum.
_FORMAT_1_PROFILES = """(SELECT *, id AS subject FROM (
    SELECT number, name_hash, (SELECT hash FROM model) AS model, revision, 0 + strftime('%s', 'now') AS used,
        CASE WHEN json_valid(CAST(substr(info, 5) AS TEXT)) THEN json_extract(CAST(substr(info, 5) AS TEXT), '$.id') END
            AS id,
        NULL AS name, NULL AS secret, info, voice, digits, material AS retained
    FROM {table}))"""
# Format 2 records only one former ID: `subject` is the ID of the speaker's first profile.
_FORMAT_2_REPLACEMENTS = """(SELECT subject AS former_id, 0 AS time, id AS speaker_id,
    substr(revision, 1, 0) AS enrolment FROM profiles WHERE subject <> id) AS replacements"""


class _Format1Header(Header):
    """Decodes rows of format 1, whose blobs have no context, and which have no `name` and `secret` columns."""

    models_table = "model"
    profiles_table = _FORMAT_1_PROFILES.format(table="profiles")
    has_row_context = False

    def decode_part(self, row: Row, part: str) -> bytes | None:
        if part == "secret":
            # Deriving it from the speaker model lets a replay history begin before the migration.
            speaker_model = self.decode_part(row, "voice") if "voice" in row.blobs else None
            return hashlib.sha256(speaker_model).digest() if speaker_model else os.urandom(32)
        if part == "name":
            return json.loads(info)["name"].encode() if (info := self.decode_part(row, "info")) else None
        return self.codec.decode_blob(row.blobs[part], b"")

    def decode_parts(self, row: Row) -> dict[str, bytes] | None:
        parts = super().decode_parts(row)
        return parts if parts and self.codec.hash_name(parts["name"].decode()) == row.metadata.name_hash else None


def read_header(table: ProfileTable) -> Header | None:
    """Read the header of a store of any format, or return None if the store has no tables."""
    match version := table.database.get_format():
        case 0:
            return None
        case 1:
            return _read_format_1_header(table)
        case 2:
            return table.read_header(version, calibrations_column="NULL")
    return table.read_header(version)


def check_format_1_salt(table: ProfileTable, header: Header) -> None:
    """Raise `StoreError` if a format 1 salt, which has no checksum, is damaged: every name would seem unknown."""
    rows = table.select_rows(header, ["info"], "LIMIT 3") if header.format == 1 else []
    name_hashes = [(name, row.metadata.name_hash) for row in rows if (name := header.decode_name(row))]
    if name_hashes and all(header.codec.hash_name(name) != expected for name, expected in name_hashes):
        raise table.database.create_damage_error("the speaker names do not match their hashes")


def is_format_1_state(database: Database) -> bool:
    """Return whether `database` has the state tables of format 1, whose file has no application ID."""
    return database.has_table("strikes")


def format_has_table(database: Database, table: str) -> bool:
    """Return whether the format of `database` includes `table`, which was added after format 1."""
    return database.get_format() >= _FIRST_FORMAT_BY_TABLE[table]


def get_replacements_table(database: Database) -> str | None:
    """Return the SQL table expression for profile replacements, or None if the format does not record them."""
    return {0: None, 1: None, 2: _FORMAT_2_REPLACEMENTS}.get(database.get_format(), "replacements")


def get_current_model_name(stored_name: str) -> str:
    """Return the current name of a header's model: formats 1 and 2 call the small model "default"."""
    return SMALL if stored_name == "default" else stored_name


def parse_speaker_info(data: bytes, model_hash: str, get_model_name: Callable[[str], str]) -> SpeakerInfo:
    """Parse the JSON of a profile's `info` part. If format 1 wrote it, add the missing model name and hash."""
    fields = json.loads(data)
    if "model" not in fields:
        fields["model"] = _FORMAT_1_MODEL_NAMES.get(model_hash) or get_model_name(model_hash)
        fields["model_hash"] = model_hash
    fields.pop(EMBEDDING_FIELD, None)
    if consent := fields.get("consent"):
        fields["consent"] = Consent(**consent)
    return SpeakerInfo(**fields)


def migrate_profiles(table: ProfileTable, header: Header | None) -> None:
    """Create or migrate the profile tables. Format 1 profiles are dropped if `header` is None (unreadable)."""
    match table.database.get_format():
        case 0:
            table.create_tables()
        case 1 if header:
            _migrate_format_1_profiles(table, header)
        case 1:
            table.database.execute_write("DROP TABLE profiles")
            table.database.execute_write("DROP TABLE model")
            table.create_tables()
        case 2:
            _migrate_format_2(table.database)


def migrate_state(database: Database) -> None:
    """Create or migrate the state tables."""
    match database.get_format():
        case 0:
            database.set_format()
            schema.create_tables(database, schema.STATE_TABLES)
        case 1:
            _migrate_format_1_state(database)
        case 2:
            _migrate_format_2(database)


def _read_format_1_header(table: ProfileTable) -> Header:
    database = table.database
    for model_hash, salt in database.fetch_rows("SELECT hash, salt FROM model"):
        if isinstance(salt, bytes) and len(salt) == 16:
            revisions = database.fetch_rows("SELECT revision FROM profiles ORDER BY number DESC LIMIT 1")
            # Format 1 has no version column, so the file's ctime is used instead.
            version = revisions, database.path and database.path.stat().st_ctime_ns
            model = _FORMAT_1_MODEL_NAMES.get(model_hash, model_hash)
            return _Format1Header(1, table.get_codec(salt, b""), model, version)
    raise DamagedHeaderError(str(database.create_damage_error("its model is missing")))


def _migrate_format_1_profiles(table: ProfileTable, old_header: Header) -> None:
    database, new_header = table.database, old_header.to_current_format()
    database.execute_write("ALTER TABLE profiles RENAME TO old_profiles")
    table.create_tables()
    database.execute_write("INSERT INTO models SELECT hash, data FROM model")
    for row in table.scan_table(_FORMAT_1_PROFILES.format(table="old_profiles"), PARTS):
        # Deleting first lets SQLite reuse the row's pages.
        database.execute_write("DELETE FROM old_profiles WHERE number = ?", row.metadata.number)
        table.copy_row(old_header, row, new_header)
    database.execute_write("DROP TABLE old_profiles")
    database.execute_write("DROP TABLE model")
    table.write_header(new_header)


def _migrate_format_1_state(database: Database) -> None:
    database.set_format()
    for table in _FORMAT_1_STATE_TABLES:
        database.execute_write(f"ALTER TABLE {table} RENAME TO old_{table}")
    schema.create_tables(database, schema.STATE_TABLES)
    old_keys = database.fetch_rows("SELECT * FROM old_keys")
    database.insert_rows("keys", [(role, role, hash_api_key(key), time.time()) for role, key in old_keys])
    database.execute_write("INSERT INTO challenges SELECT * FROM old_challenges")
    database.execute_write("INSERT INTO lockouts (subject) SELECT DISTINCT speaker_id FROM old_strikes")
    for subject, counter_name, count, expires in database.fetch_rows("SELECT * FROM old_strikes"):
        if counter_name in ("failures", "unanswered"):
            query = f"UPDATE lockouts SET {counter_name} = ?, {counter_name}_expire = ? WHERE subject = ?"
            database.execute_write(query, count, expires, subject)
    for rows in database.fetch_batches("SELECT * FROM old_audit"):
        database.insert_rows("audit", [_convert_format_1_event(*row) for row in rows])
    for table in _FORMAT_1_STATE_TABLES:
        database.execute_write(f"DROP TABLE old_{table}")


def _convert_format_1_event(number: int, iso_time: str, role: str, *columns: object) -> tuple:
    action, speaker_id, outcome, score, threshold, reason = columns
    seconds, code = datetime.fromisoformat(iso_time).timestamp(), reason if outcome == "refused" else None
    return number, seconds, role, role, None, action, speaker_id, outcome, code, score, threshold, reason


def _migrate_format_2(database: Database) -> None:
    """Migrate the profile tables, the state tables or both. No profile is rewritten, so no key is required."""
    if database.has_table("profiles"):
        new_tables = "replacements", "deletions", "opt_outs", "opt_out_keys"
        schema.create_tables(database, {name: schema.PROFILE_TABLES[name] for name in new_tables})
        database.execute_write(f"INSERT INTO replacements SELECT * FROM {_FORMAT_2_REPLACEMENTS}")
        database.execute_write(f"ALTER TABLE header ADD site_calibrations {database.types['bytes']}")
    if database.has_table("audit"):
        new_state_tables = "revocations", "key_limits", "calls"
        schema.create_tables(database, {name: schema.STATE_TABLES[name] for name in new_state_tables})
        database.execute_write("ALTER TABLE lockouts ADD locks INTEGER NOT NULL DEFAULT 0")
        database.execute_write(f"ALTER TABLE lockouts ADD locks_expire {database.types['real']} NOT NULL DEFAULT 0")
    database.set_format()
