"""Counters for speaker lockouts and API key rate limits. Each update is one atomic, conditional statement."""

from typing import Literal, NamedTuple, get_args

from speakerver.store.database import NewRow, format_placeholders
from speakerver.store.state_locator import StateLocator

CounterName = Literal["failures", "unanswered", "locks"]
KeyCounterName = Literal["failures", "unknown_names"]


class Counter(NamedTuple):
    value: int = 0
    expires: float = 0


type Counters = dict[CounterName, Counter]

_COUNTER_NAMES: tuple[CounterName, ...] = get_args(CounterName)
_COLUMNS = [column for name in _COUNTER_NAMES for column in (name, f"{name}_expire")]


class Lockouts:
    """Counts of failed attempts, unanswered challenges and lockouts, keyed by `ProfileMetadata.subject`."""

    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def get_counters(self, subject: str) -> Counters:
        """Return the counters of `subject`, including expired ones. The result is empty if it has no row."""
        return self._select_counters("subject = ?", subject).get(subject, {})

    def list_unexpired_counters(self, now: float) -> dict[str, Counters]:
        return self._select_counters("failures_expire > ? OR unanswered_expire > ?", now, now)

    def compare_and_set(
        self, subject: str, expected: Counters, counters: Counters, row: NewRow | None = None, *, durable: bool = True
    ) -> bool:
        """Write `counters` and insert `row` atomically, or return False if the stored counters are not `expected`."""
        values = [*_flatten_counters(counters), subject]
        if expected:
            assignments = [f"{column} = ?" for column in _COLUMNS]
            query = f"UPDATE lockouts SET {', '.join(assignments)} WHERE subject = ? AND {' AND '.join(assignments)}"
            values += _flatten_counters(expected)
        else:
            columns = ", ".join([*_COLUMNS, "subject"])
            query = f"INSERT INTO lockouts ({columns}) VALUES ({format_placeholders(values)}) ON CONFLICT DO NOTHING"
        return self._state.database.execute_and_insert(row, query, *values, durable=durable)

    def clear_counters(self, subject: str) -> None:
        self._state.database.execute_write("DELETE FROM lockouts WHERE subject = ?", subject)

    def drop_expired(self, before: float) -> None:
        query = "DELETE FROM lockouts WHERE failures_expire < ? AND unanswered_expire < ? AND locks_expire < ?"
        self._state.database.execute_write(query, before, before, before)

    def _select_counters(self, condition: str, *values: object) -> dict[str, Counters]:
        query = f"SELECT subject, {', '.join(_COLUMNS)} FROM lockouts WHERE {condition}"
        return {
            subject: dict(zip(_COUNTER_NAMES, map(Counter, columns[::2], columns[1::2], strict=True), strict=True))
            for subject, *columns in self._state.database.fetch_rows(query, *values)
        }


class KeyCounters:
    """The leaky buckets of each API key. A bucket is stored as the time at which it will be empty."""

    def __init__(self, state: StateLocator) -> None:
        self._state = state

    def get_expiry_times(self, key_name: str) -> dict[KeyCounterName, float]:
        query = "SELECT failures_expire, unknown_names_expire FROM key_limits WHERE name = ?"
        rows = self._state.database.fetch_rows(query, key_name)
        return dict(zip(get_args(KeyCounterName), rows[0], strict=True)) if rows else {}

    def extend_expiry(
        self, key_name: str, counter: KeyCounterName, seconds: float, now: float, max_expiry: float
    ) -> bool:
        """Delay the bucket's expiry by `seconds`, or return False if it is already later than `max_expiry`."""
        expiry = f"key_limits.{counter}_expire"
        query = f"""INSERT INTO key_limits (name, {counter}_expire) VALUES (?, ?) ON CONFLICT (name) DO UPDATE
            SET {counter}_expire = CASE WHEN {expiry} > ? THEN {expiry} + ? ELSE excluded.{counter}_expire END
            WHERE {expiry} <= ?"""
        return bool(self._state.database.execute_write(query, key_name, now + seconds, now, seconds, max_expiry))

    def reduce_expiry(self, key_name: str, failure_seconds: float, unknown_name_seconds: float) -> None:
        """Move both expiry times earlier. A time in the past means an empty bucket, so no credit accumulates."""
        query = """UPDATE key_limits SET failures_expire = failures_expire - ?,
            unknown_names_expire = unknown_names_expire - ? WHERE name = ?"""
        self._state.database.execute_write(query, failure_seconds, unknown_name_seconds, key_name)


def _flatten_counters(counters: Counters) -> list[object]:
    return [value for name in _COUNTER_NAMES for value in counters.get(name, Counter())]
