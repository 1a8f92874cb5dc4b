"""The registrations and results of telephone calls, which all instances of the service share.

A record contains a speaker's name, and a call ID authorizes a stream. So the table holds only a hash of the ID, and the
record is encrypted under a key that is derived from the ID.
"""

import hashlib
import json
from typing import Any, Literal, NamedTuple

from speakerver.store.codec import Cipher
from speakerver.store.keys import Role
from speakerver.store.state_locator import StateLocator

type CallState = Literal["pending", "active", "ended"]


class CallRow(NamedTuple):
    call_id: str
    key_hash: bytes  # of the API key that registered the call
    token: str  # random for each registration, so that a stale writer cannot update a later one
    state: CallState
    deadline: float  # pending: for the stream to connect; active: for the next update; ended: the time of the end
    record: dict[str, Any]


class Calls:
    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def add_call(self, row: CallRow, now: float) -> bool:
        """Insert `row`. It replaces a row of the same key that has no live stream; otherwise return False."""
        query = """INSERT INTO calls VALUES (?, ?, ?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
            SET token = excluded.token, state = excluded.state, deadline = excluded.deadline, record = excluded.record
            WHERE calls.key_hash = excluded.key_hash AND (calls.state <> 'active' OR calls.deadline <= ?)"""
        values = _hash_call_id(row.call_id), row.key_hash, row.token, row.state, row.deadline, _encrypt_record(row)
        return bool(self._state.database.execute_write(query, *values, now))

    def find_call(self, call_id: str) -> CallRow | None:
        query = "SELECT key_hash, token, state, deadline, record FROM calls WHERE id = ?"
        for key_hash, token, state, deadline, blob in self._state.database.fetch_rows(query, _hash_call_id(call_id)):
            if data := _create_cipher(call_id).decode_blob(blob, key_hash):
                return CallRow(call_id, key_hash, token, state, deadline, json.loads(data))
        return None

    def update_call(self, row: CallRow, expected_state: CallState) -> bool:
        """Write `row` if its registration is still in `expected_state`. Only one concurrent caller leaves a state."""
        query = "UPDATE calls SET state = ?, deadline = ?, record = ? WHERE id = ? AND token = ? AND state = ?"
        values = row.state, row.deadline, _encrypt_record(row), _hash_call_id(row.call_id), row.token, expected_state
        return bool(self._state.database.execute_write(query, *values))

    def extend_deadline(self, row: CallRow, deadline: float) -> None:
        query = "UPDATE calls SET deadline = ? WHERE id = ? AND token = ? AND state = 'active'"
        self._state.database.execute_write(query, deadline, _hash_call_id(row.call_id), row.token)

    def find_key(self, row: CallRow) -> tuple[Role, str] | None:
        """Return the role and name of the key that registered the call, or None if it was revoked."""
        rows = self._state.database.fetch_rows("SELECT role, name FROM keys WHERE hash = ?", row.key_hash)
        return rows[0] if rows else None

    def drop_expired(self, before: float) -> None:
        self._state.database.execute_write("DELETE FROM calls WHERE deadline < ?", before)


def _hash_call_id(call_id: str) -> bytes:
    return hashlib.blake2b(call_id.encode(), digest_size=32, person=b"call id").digest()


def _create_cipher(call_id: str) -> Cipher:
    return Cipher(b"", hashlib.blake2b(call_id.encode(), digest_size=32, person=b"call record").digest())


def _encrypt_record(row: CallRow) -> bytes:
    return _create_cipher(row.call_id).encode_blob(json.dumps(row.record).encode(), row.key_hash)
