"""The JSON response bodies. Their docstrings appear on the OpenAPI page."""

from dataclasses import dataclass

from speakerver.models.profile import Consent
from speakerver.results import Code, Decision


@dataclass(frozen=True)
class Problem:
    """`error` is a machine-readable code, and `detail` a one-line message for display."""

    error: str
    detail: str


@dataclass(frozen=True)
class Challenge:
    """Have the speaker say `digits`, and send the recording to /verify with `challenge` within `expires_in` seconds."""

    challenge: str
    digits: str
    expires_in: float


@dataclass(frozen=True)
class VerifyResponse:
    """`score` and `threshold` are null for the verify key, to prevent hill-climbing attacks.

    For that key, the `reason` of a voice mismatch also omits the result of the digit check. The code
    `watchlist-match` is given whether or not the voice or the digits match; GET /watchlist-hits has the entry.
    `locked_seconds` is above zero if this rejection has locked the speaker. `speaker_count` is 2 if a second speaker
    was detected in the recording.
    """

    speaker: str
    decision: Decision
    reason: str
    code: Code
    speech_seconds: float
    score: float | None
    threshold: float | None
    locked_seconds: int
    speaker_count: int = 1


@dataclass(frozen=True)
class Speaker:
    """A `prompted` speaker is verified only by challenge. `number` is the pagination cursor.

    `missing_digits` is null for a speaker who was enrolled without digit strings.
    """

    name: str
    speech_seconds: float
    recordings: int
    enough: bool
    missing_digits: str | None
    updated: str
    locked_seconds: int
    prompted: bool
    model: str
    model_hash: str
    number: int
    needs_upgrade: bool


@dataclass(frozen=True)
class WatchlistEntry:
    """A voice that is rejected whichever speaker it claims to be."""

    watchlist: str
    entry: str
    id: str
    speech_seconds: float
    recordings: int
    updated: str
    model: str
    needs_upgrade: bool


@dataclass(frozen=True)
class ConsentStatus:
    """`consent` is null if none is recorded. `opted_out` is the time of the opt-out, or null."""

    speaker: str
    enrolled: bool
    consent: Consent | None
    opted_out: str | None


@dataclass(frozen=True)
class OptOut:
    """`erased` is false if no profile had this name. The name is blocked in either case."""

    speaker: str
    erased: bool


@dataclass(frozen=True)
class AttemptStatus:
    """The speaker is locked after `attempts_left` more failed attempts. It is 0 while they are locked."""

    attempts_left: int
    locked_seconds: int
