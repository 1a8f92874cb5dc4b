"""The idempotency cache, which lets a client retry a request whose response was lost."""

from speakerver.store.state_locator import StateLocator


class IdempotencyCache:
    """Recent responses, keyed by a hash of the request."""

    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def add_response(self, request_hash: bytes, response: str, expires: float) -> None:
        query = "INSERT INTO answers VALUES (?, ?, ?) ON CONFLICT DO NOTHING"
        self._state.database.execute_write(query, request_hash, response, expires)

    def find_response(self, request_hash: bytes, now: float) -> str | None:
        query = "SELECT answer FROM answers WHERE request = ? AND expires > ?"
        rows = self._state.database.fetch_rows(query, request_hash, now)
        return rows[0][0] if rows else None

    def drop_expired(self, before: float) -> None:
        self._state.database.execute_write("DELETE FROM answers WHERE expires < ?", before)
