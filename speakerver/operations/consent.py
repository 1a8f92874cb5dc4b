"""Validate a consent record."""

from datetime import UTC, datetime, timedelta

from speakerver.errors import InputError
from speakerver.models.profile import Consent, normalize_name

_MAX_CLOCK_SKEW = timedelta(minutes=5)


def create_consent(reference: str | None, time: datetime | str | None) -> Consent | None:
    """Return the record of a consent given at `time`: by default now, and in UTC if it has no offset."""
    if reference is None:
        if time is not None:
            raise InputError("`consent_time` requires `consent`")
        return None
    now = datetime.now(UTC)
    try:
        parsed = now if time is None else time if isinstance(time, datetime) else datetime.fromisoformat(time)
        parsed = parsed.replace(tzinfo=parsed.tzinfo or UTC).astimezone(UTC)
    except ValueError, TypeError, OverflowError:
        raise InputError(f"`consent_time` must be in ISO 8601, as in 2026-03-01T09:30Z, not {time!r:.60}") from None
    if parsed > now + _MAX_CLOCK_SKEW:
        raise InputError(f"`consent_time` is in the future: {parsed.isoformat(timespec='seconds')}")
    return Consent(parsed.isoformat(timespec="seconds"), normalize_name(reference, "`consent`"))
