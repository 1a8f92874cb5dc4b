"""Formatting of the Unix times that the store records."""

from datetime import UTC, datetime


def format_timestamp(seconds: float) -> str:
    """Return the Unix time `seconds` in ISO 8601 format, in UTC."""
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds")
