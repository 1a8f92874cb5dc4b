"""The service's limits, and the error for a request that exceeds one."""

import math
from dataclasses import dataclass

from speakerver.errors import SpeakerverError


@dataclass(frozen=True)
class Policy:
    """Timeouts are in seconds."""

    far: float = 0.01
    challenge_digits: int = 6
    challenge_seconds: float = 60
    require_challenge: bool = False
    allow_replay: bool = False
    max_failures: int = 5
    lock_seconds: float = 900  # duration of a speaker's first lockout
    max_key_failures: int | None = None  # also the limit on unknown names; None scales with the speaker count
    # Without this limit, an attacker with one recording could request challenges until one matches its digits.
    max_unanswered: int = 20
    idempotency_ttl: float = 60  # seconds for which the response to a request with an Idempotency-Key is cached
    max_test_bytes: int = 32 << 20
    max_test_seconds: float = 300
    max_enrollment_bytes: int = 256 << 20
    max_enrollment_seconds: float = 7200
    # An upload may take `read_timeout` plus 1 s per `min_upload_rate` bytes received, up to its upload timeout.
    read_timeout: float = 20
    min_upload_rate: int = 4000
    test_upload_timeout: float = 120
    enrollment_upload_timeout: float = 900
    max_queued_per_worker: int = 64
    queue_timeout: float = 30
    max_streams_per_worker: int = 128
    stream_timeout: float = 90  # wall-clock time; the duration of the audio has a separate limit
    max_frame_bytes: int = 256 << 10
    max_lead_seconds: float = 10  # by which a stream's audio may be ahead of real time
    health_timeout: float = 5
    # A worker that exceeds one of these timeouts is killed and replaced.
    verify_timeout: float = 20
    identify_timeout: float = 300

    def compute_enrollment_timeout(self, upload_bytes: int) -> float:
        return 300 + upload_bytes / 50_000


class RefusalError(SpeakerverError):
    """An error response: the HTTP `status`, a machine-readable `code`, a message for display, and `headers`."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.headers = status, code, headers


def build_busy_refusal() -> RefusalError:
    return RefusalError(503, "busy", "the service is overloaded; try again in 1 s", {"Retry-After": "1"})


def build_retry_refusal(code: str, cause: str, wait_seconds: int) -> RefusalError:
    duration = f"{wait_seconds} s" if wait_seconds < 120 else f"{math.ceil(wait_seconds / 60)} minutes"
    return RefusalError(429, code, f"{cause}; try again in {duration}", {"Retry-After": str(wait_seconds)})
