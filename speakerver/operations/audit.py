"""Queries of the audit log, with speaker names and a readable reason for each refusal."""

from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Literal, get_args

from speakerver.errors import InputError
from speakerver.models.profile import normalize_name
from speakerver.store.audit import Event
from speakerver.store.keys import Role
from speakerver.store.profiles import Store
from speakerver.store.timestamps import format_timestamp

Outcome = Literal["accept", "reject", "no-decision", "refused", "repeated", "done"]

DEFAULT_LIMIT = 100
MAX_LIMIT = 10_000
MAX_ENTRY_NUMBER = (1 << 62) - 1

# The log stores only the code of a refusal, because its message may contain request data.
_REFUSAL_REASONS = {
    "bad-audio": "the audio could not be decoded",
    "bad-input": "a field or the audio was invalid",
    "bad-request": "the client sent a malformed message",
    "busy": "the service was overloaded",
    "challenge-required": "the request had no challenge, which this speaker requires",
    "forbidden": "the request needed an admin key",
    "hung-up": "the client canceled or disconnected before the decision",
    "invalid-challenge": "the challenge had expired, was already used, or was for another speaker",
    "key-limited": "the API key had too many failed attempts or unknown names",
    "locked": "the speaker was locked",
    "missing-digits": "the speaker had not enrolled all ten digits",
    "no-digits": "the speaker was enrolled without digit strings",
    "speaker-changed": "the speaker was deleted or replaced during the request",
    "stalled": "the audio timed out",
    "too-fast": "the audio arrived faster than real time",
    "too-large": "the audio exceeded a size or duration limit",
    "unauthorized": "the API key was revoked during the request",
    "unavailable": "the service could not process the request",
    "worker-lost": "a worker process crashed or timed out",
}


@dataclass(frozen=True)
class AuditEntry:
    """`speaker` is null once the speaker has been deleted. `key_name` identifies the API key of the request.

    `description` is `reason` for display: the `reason` of a refusal is only its `code`.
    `number` is the pagination cursor.
    """

    number: int
    time: str
    role: Role
    key_name: str | None
    request_id: str | None
    action: str
    speaker_id: str | None
    speaker: str | None
    outcome: str
    code: str | None
    score: float | None
    threshold: float | None
    reason: str | None
    description: str | None


def list_audit_entries(
    store: Store,
    name: str | None = None,
    *,
    action: str | None = None,
    outcome: str | None = None,
    code: str | None = None,
    key_name: str | None = None,
    since: datetime | str | None = None,
    until: datetime | str | None = None,
    limit: int = DEFAULT_LIMIT,
    before: int | None = None,
) -> list[AuditEntry]:
    """Return the entries that match all given filters, newest first. See `Verifier.list_audit_entries`."""
    if not 1 <= limit <= MAX_LIMIT:
        raise InputError(f"`limit` must be from 1 to {MAX_LIMIT}, not {limit}")
    if before is not None and not 1 <= before <= MAX_ENTRY_NUMBER:
        raise InputError(f"`before` must be the number of an entry, not {before}")
    if outcome not in (None, *get_args(Outcome)):
        raise InputError(f"`outcome` must be one of {', '.join(get_args(Outcome))}, not {outcome!r}")
    for parameter, value in {"action": action, "code": code, "key_name": key_name}.items():
        if value is not None and not value.isprintable():
            raise InputError(f"`{parameter}` must be printable text, not {value!r}")
    start_time, end_time = _parse_time("since", since), _parse_time("until", until)
    if start_time is not None and end_time is not None and start_time >= end_time:
        raise InputError(f"`since` ({since}) must be earlier than `until` ({until})")
    store.read_header()  # raises if a required store is missing, or its encryption key is wrong
    events = store.audit.list_events(
        limit,
        before=before,
        speaker_ids=[] if name is None else store.get_speaker_ids(store.read_entry(normalize_name(name)).metadata),
        since=start_time,
        until=end_time,
        action=action,
        outcome=outcome,
        code=code,
        key_name=key_name,
    )
    speaker_ids = {event.speaker_id for event in events.values() if event.speaker_id}
    names = store.resolve_names(speaker_ids) if speaker_ids else {}
    return [
        AuditEntry(
            **{**event._asdict(), "time": format_timestamp(event.time)},
            description=_describe_reason(event),
            number=number,
            speaker=names.get(event.speaker_id or ""),
        )
        for number, event in events.items()
    ]


def _describe_reason(event: Event) -> str | None:
    return _REFUSAL_REASONS.get(event.reason, event.reason) if event.reason else None


def _parse_time(parameter: str, value: datetime | str | None) -> float | None:
    """Return `value` as Unix time. It is in UTC if it has no offset."""
    if value is None:
        return None
    try:
        time = value if isinstance(value, datetime) else datetime.fromisoformat(value)
    except TypeError, ValueError:
        message = f"`{parameter}` must be an ISO 8601 time, such as 2027-01-31 or 2027-01-31T09:30Z, not {value!r}"
        raise InputError(message) from None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
