"""The single-use digit challenges that the service has issued."""

from typing import NamedTuple

from speakerver.store.database import NewRow
from speakerver.store.state_locator import StateLocator
from speakerver.store.table import ProfileMetadata


class IssuedChallenge(NamedTuple):
    id: str
    speaker_id: str
    digits: str
    expires: float

    def to_row(self) -> NewRow:
        return NewRow("challenges", self)


class Challenges:
    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def add_challenge(self, challenge: IssuedChallenge) -> None:
        self._state.database.insert_row(challenge.to_row())

    def consume_challenge(
        self, challenge_id: str, speaker: ProfileMetadata, arrival_time: float, now: float, max_failures: int
    ) -> IssuedChallenge | None:
        """Delete and return the challenge if it was valid for `speaker` at `arrival_time` and no lockout is active."""
        condition = """id = ? AND speaker_id = ? AND expires > ?
            AND NOT EXISTS (SELECT 1 FROM lockouts WHERE subject = ? AND failures >= ? AND failures_expire > ?)"""
        values = challenge_id, speaker.id, arrival_time, speaker.subject, max_failures, now
        rows = self._state.database.pop_rows("challenges", condition, *values)
        return IssuedChallenge(*rows[0]) if rows else None

    def delete_challenges(self, speaker_id: str) -> None:
        self._state.database.execute_write("DELETE FROM challenges WHERE speaker_id = ?", speaker_id)

    def drop_expired(self, before: float) -> None:
        self._state.database.execute_write("DELETE FROM challenges WHERE expires < ?", before)
