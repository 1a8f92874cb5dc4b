"""The results of verification and identification."""

from dataclasses import dataclass
from typing import Literal

Decision = Literal["accept", "reject", "no-decision"]
Code = Literal[
    "match",
    "voice-mismatch",
    "wrong-digits",
    "heard-before",
    "watchlist-match",
    "not-enough-speech",
    "digits-not-enrolled",
]


@dataclass(frozen=True)
class WatchlistMatch:
    """The watchlist entry that a voice matches. `score` is the log-likelihood ratio against that entry."""

    watchlist: str
    entry: str
    entry_id: str
    score: float
    threshold: float


@dataclass(frozen=True)
class Verdict:
    """The result of a claim. `reason` is for display, and `code` for programs. It is true only if it accepts.

    `score` is the natural-log likelihood ratio of the voice, or None if there is no decision. `watchlist_match`
    is set if `code` is "watchlist-match". `speaker_count` is 2 if a second speaker was detected in the recording;
    `score` and `speech_seconds` are then those of the speaker who matches best.
    """

    speaker: str
    decision: Decision
    score: float | None
    threshold: float
    speech_seconds: float
    reason: str
    code: Code
    watchlist_match: WatchlistMatch | None = None
    speaker_count: int = 1

    @property
    def accepted(self) -> bool:
        return self.decision == "accept"

    def __bool__(self) -> bool:
        return self.accepted


@dataclass(frozen=True)
class Candidate:
    speaker: str
    score: float


@dataclass(frozen=True)
class Identification:
    """The enrolled speakers, ranked. `speaker` is None unless `decision` is "accept"."""

    speaker: str | None
    decision: Decision
    ranking: list[Candidate]
    threshold: float
    speech_seconds: float
    reason: str
    code: Code
    watchlist_match: WatchlistMatch | None = None
    speaker_count: int = 1

    def __bool__(self) -> bool:
        return self.decision == "accept"


def round_score(value: float) -> float:
    """Round a score or threshold to its printed precision, so that every decision agrees with the printed values."""
    return round(float(value), 4)
