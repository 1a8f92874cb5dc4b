"""The tables of format 3, for both engines."""

from speakerver.store.database import Database

type Tables = dict[str, tuple[str, ...]]  # each table's columns, then its indexes

_EVENT_COLUMNS = """time {real} NOT NULL, role {text} NOT NULL, key_name {text}, request_id {text},
    action {text} NOT NULL, speaker_id {text}, outcome {text} NOT NULL, code {text},
    score {real}, threshold {real}, reason {text}"""

PROFILE_TABLES: Tables = {
    "header": (
        "salt {bytes}, model {text}, key_check {bytes}, checksum {bytes}, version {bytes}, site_calibrations {bytes}",
    ),
    "models": ("hash {text} PRIMARY KEY, data {bytes} NOT NULL",),
    "profiles": (
        """number BIGINT NOT NULL, name_hash {bytes} NOT NULL UNIQUE, model {text} NOT NULL, revision {bytes} NOT NULL,
        used BIGINT NOT NULL, padding {bytes} NOT NULL, id {text} NOT NULL UNIQUE, subject {text} NOT NULL,
        name {bytes} NOT NULL, secret {bytes} NOT NULL, info {bytes} NOT NULL, voice {bytes} NOT NULL,
        digits {bytes} NOT NULL, retained {bytes} NOT NULL""",
        "number, revision",
        "model",
    ),
    "changes": (_EVENT_COLUMNS,),
    "replacements": (
        """former_id {text} NOT NULL, time {real} NOT NULL, speaker_id {text} NOT NULL, enrolment {bytes} NOT NULL,
        PRIMARY KEY (former_id, time)""",
        "speaker_id",
    ),
    "deletions": ("id {text} PRIMARY KEY",),
    "opt_outs": ("name_hash {bytes} PRIMARY KEY, time {real} NOT NULL",),
    "opt_out_keys": ("data {bytes} NOT NULL",),
}
# In lock order: a transaction must lock them in this sequence to avoid deadlocks.
STATE_TABLES: Tables = {
    "keys": ("name {text} PRIMARY KEY, role {text} NOT NULL, hash {bytes} NOT NULL UNIQUE, created {real} NOT NULL",),
    "revocations": ("hash {bytes} PRIMARY KEY",),
    "key_limits": (
        """name {text} PRIMARY KEY, failures_expire {real} NOT NULL DEFAULT 0,
        unknown_names_expire {real} NOT NULL DEFAULT 0""",
    ),
    "lockouts": (
        """subject {text} PRIMARY KEY, failures INTEGER NOT NULL DEFAULT 0, failures_expire {real} NOT NULL DEFAULT 0,
        unanswered INTEGER NOT NULL DEFAULT 0, unanswered_expire {real} NOT NULL DEFAULT 0,
        locks INTEGER NOT NULL DEFAULT 0, locks_expire {real} NOT NULL DEFAULT 0""",
    ),
    "challenges": (
        "id {text} PRIMARY KEY, speaker_id {text} NOT NULL, digits {text} NOT NULL, expires {real} NOT NULL",
    ),
    "audit": ("number {serial}, " + _EVENT_COLUMNS, "speaker_id, number", "time"),
    "answers": ("request {bytes} PRIMARY KEY, answer {text} NOT NULL, expires {real} NOT NULL",),
    "calls": (
        """id {bytes} PRIMARY KEY, key_hash {bytes} NOT NULL, token {text} NOT NULL, state {text} NOT NULL,
        deadline {real} NOT NULL, record {bytes} NOT NULL""",
    ),
    "history": ("number {serial}, speaker_id {text} NOT NULL, data {bytes} NOT NULL", "speaker_id, number"),
}
_SMALL_ROW_TABLES = ("keys", "revocations", "key_limits", "challenges", "lockouts", "answers", "deletions")


def create_tables(database: Database, tables: Tables) -> None:
    for name, (columns, *indexes) in tables.items():
        options = database.types["small_rows"] if name in _SMALL_ROW_TABLES else ""
        database.execute_write(f"CREATE TABLE {name} ({columns.format_map(database.types)}) {options}")
        for index_columns in indexes:
            database.execute_write(
                f"CREATE INDEX {name}_by_{index_columns.partition(',')[0]} ON {name} ({index_columns})"
            )
    database.disable_blob_statistics()
