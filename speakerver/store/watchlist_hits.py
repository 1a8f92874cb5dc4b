"""Watchlist hits in the audit log. A hit is an event about the entry, at the time of the decision that it caused."""

from dataclasses import dataclass

from speakerver.models.names import parse_profile_key
from speakerver.results import WatchlistMatch
from speakerver.store.audit import Event
from speakerver.store.profiles import Store
from speakerver.store.timestamps import format_timestamp

_ACTION = "watchlist-hit"


@dataclass(frozen=True)
class WatchlistHit:
    """A request whose voice matched a watchlist entry with `score`. `number` is the pagination cursor.

    `speaker` is the claimed speaker: null for an identification, or once deleted. `watchlist` and `entry` are null once
    the entry has been removed.
    """

    number: int
    time: str
    key_name: str | None
    request_id: str | None
    watchlist: str | None
    entry: str | None
    entry_id: str
    speaker: str | None
    speaker_id: str | None
    score: float
    threshold: float


def record_hit(store: Store, decision_event: Event, match: WatchlistMatch) -> None:
    event = decision_event._replace(action=_ACTION, speaker_id=match.entry_id)
    store.audit.record_event(event._replace(score=match.score, threshold=match.threshold))


def list_hits(store: Store, limit: int, before: int | None = None) -> list[WatchlistHit]:
    """Return up to `limit` hits numbered below `before`, newest first."""
    if not (store.read_header() and (database := store.state.find_readable_database())):
        return []
    query = """SELECT number, time, key_name, request_id, speaker_id, score, threshold,
        (SELECT max(speaker_id) FROM audit AS claim
            WHERE claim.time = hit.time AND claim.request_id = hit.request_id AND claim.action = 'verify')
        FROM audit AS hit WHERE action = ? AND number < ? ORDER BY number DESC LIMIT ?"""
    rows = database.fetch_rows(query, _ACTION, before or 1 << 62, limit)
    keys = store.resolve_keys({profile_id for row in rows for profile_id in (row[4], row[7]) if profile_id})
    hits = []
    for number, seconds, key_name, request_id, entry_id, score, threshold, speaker_id in rows:
        entry, watchlist = parse_profile_key(keys[entry_id]) if entry_id in keys else (None, None)
        request = number, format_timestamp(seconds), key_name, request_id
        hits.append(
            WatchlistHit(*request, watchlist, entry, entry_id, keys.get(speaker_id), speaker_id, score, threshold)
        )
    return hits
