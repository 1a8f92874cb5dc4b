"""The audit log: each request's action, API key and outcome. It contains no audio and no speaker names."""

import time
from collections.abc import Sequence
from typing import NamedTuple, Self

from speakerver.store import migrations
from speakerver.store.database import Database, NewRow, format_placeholders
from speakerver.store.keys import Role
from speakerver.store.state_locator import StateLocator


class Actor(NamedTuple):
    role: Role
    key_name: str | None
    request_id: str | None


class Event(NamedTuple):
    time: float
    role: Role
    key_name: str | None
    request_id: str | None
    action: str
    speaker_id: str | None
    outcome: str
    code: str | None = None
    score: float | None = None
    threshold: float | None = None
    reason: str | None = None

    @classmethod
    def from_actor(cls, actor: Actor, action: str, speaker_id: str | None, outcome: str = "done") -> Self:
        """Return an event of `actor` at the current time."""
        return cls(time.time(), *actor, action, speaker_id, outcome)

    def to_row(self) -> NewRow:
        return NewRow(_TABLE, self)


_TABLE = f"audit ({', '.join(Event._fields)})"
_CHANGE_CONDITION = "speaker_id = ? AND time = ? AND action = ?"


class AuditLog:
    def __init__(self, profile_database: Database, state: StateLocator) -> None:
        self._profile_database, self._state = profile_database, state

    def record_event(self, event: Event) -> None:
        self._state.database.insert_row(event.to_row())

    def record_change(self, event: Event) -> None:
        """Record a profile change in the transaction that makes it, so that both commit or neither does.

        SQLite keeps the audit log in a second file, so `event` is queued in the table `changes` (an outbox).
        """
        self._profile_database.insert_rows("changes", [event])

    def collect_changes(self) -> None:
        """Move the queued profile changes into the audit log. Idempotent, so it can be retried after a crash."""
        if not migrations.format_has_table(self._profile_database, "changes"):
            return
        if not (rows := self._profile_database.fetch_rows("SELECT * FROM changes ORDER BY time")):
            return
        changes = {(event.speaker_id, event.time, event.action): event for event in map(Event._make, rows)}
        database = self._state.database
        with database.open_transaction(durable=True):
            for key, event in changes.items():
                if not database.fetch_rows(f"SELECT 1 FROM audit WHERE {_CHANGE_CONDITION}", *key):
                    self.record_event(event)
        self._profile_database.try_execute_many(f"DELETE FROM changes WHERE {_CHANGE_CONDITION}", changes)

    def list_events(
        self,
        limit: int,
        *,
        before: int | None = None,
        speaker_ids: Sequence[str] = (),
        since: float | None = None,
        until: float | None = None,
        action: str | None = None,
        outcome: str | None = None,
        code: str | None = None,
        key_name: str | None = None,
    ) -> dict[int, Event]:
        """Return up to `limit` events by row number, newest first. An empty `speaker_ids` selects all speakers."""
        self.collect_changes()
        if not (database := self._state.find_readable_database()):
            return {}
        filters: dict[str, object] = {"number < ?": before, "time >= ?": since, "time < ?": until}
        filters |= {"action = ?": action, "outcome = ?": outcome, "code = ?": code, "key_name = ?": key_name}
        filters = {condition: value for condition, value in filters.items() if value is not None}
        conditions = [*filters, f"speaker_id IN ({format_placeholders(speaker_ids)})" if speaker_ids else "1 = 1"]
        query = f"SELECT * FROM audit WHERE {' AND '.join(conditions)} ORDER BY number DESC LIMIT ?"
        rows = database.fetch_rows(query, *filters.values(), *speaker_ids, limit)
        return {row[0]: Event(*row[1:]) for row in rows}

    def check_writable(self) -> None:
        """Insert and delete a test row in one transaction. Raises `StoreError` if that cannot be committed."""
        database, row_id = self._state.database, f"probe {time.time_ns()}"
        with database.open_transaction(lock=None):
            database.execute_write("INSERT INTO challenges VALUES (?, '', '', 0)", row_id)
            database.execute_write("DELETE FROM challenges WHERE id = ?", row_id)
