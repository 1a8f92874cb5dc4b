"""Key limits prevent name enumeration and mass lockouts, and legitimate traffic does not reach them."""

import random
import time

import pytest

from speakerver.errors import UnknownSpeakerError
from speakerver.results import Verdict
from speakerver.service.claims import ClaimRequest
from speakerver.service.key_limits import DRAIN_SECONDS, KeyLimits
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.runtime import VerificationService
from speakerver.store.audit import Actor
from speakerver.store.profiles import Store

WEB, OTHER, ADMIN = Actor("verify", "web", None), Actor("verify", "other", None), Actor("admin", "admin", None)
CODES = {"accept": "match", "reject": "voice-mismatch"}
NAMES = [f"synthetic-{voice}" for voice in ("alto", "baritone", "bass", "mezzo", "soprano", "tenor")]


class StubPartialResult:
    """The result of a stream task that found speech but gave no verdict."""

    speech_seconds = 1.0


@pytest.fixture
def service(address):
    """A service whose scorer returns `service.outcome`, so no worker is started."""

    def get_outcome(function, entry, *args, **kwargs):
        if service.outcome == "progress":
            return StubPartialResult()
        return Verdict(entry.info.name, service.outcome, 0.0, 1.0, 2.0, "", CODES[service.outcome])

    service = VerificationService(address, None, Policy(max_key_failures=8), 1)
    service.store.state.ensure_database()
    service.claims._run_in_scorer = get_outcome
    with service.store:
        yield service


def create_claim(service, actor, name):
    return ClaimRequest(name, b"", time.time(), service.claims.issue_challenge(actor, name).challenge)


def verify_claim(service, actor, name, outcome):
    """Return the decision, or the refusal's code."""
    service.outcome = outcome
    try:
        return service.claims.verify_upload(actor, create_claim(service, actor, name)).decision
    except RefusalError as error:
        return error.code
    except UnknownSpeakerError:
        return "unknown-speaker"


def open_stream(service, name):
    admission, service.outcome = service.claims.admit_stream(WEB, create_claim(service, WEB, name)), "progress"
    service.claims.run_stream_task(admission, None, lambda: None)
    return admission


def count_locked_speakers(service):
    return sum(bool(speaker.locked_seconds) for speaker in service.admin.list_speakers(None, None, None))


def test_key_cannot_lock_all_speakers(service):
    outcomes = [verify_claim(service, WEB, name, "reject") for name in NAMES for _ in range(5)]
    assert (outcomes, count_locked_speakers(service)) == (["reject"] * 8 + ["key-limited"] * 22, 1)
    assert verify_claim(service, OTHER, NAMES[-1], "accept") == "accept"
    assert {verify_claim(service, ADMIN, name, "reject") for name in NAMES[2:] for _ in range(3)} == {"reject"}


def test_key_cannot_lock_all_speakers_by_challenges_or_streams(service):
    with pytest.raises(RefusalError, match="this key"):
        for _ in range(Policy.max_unanswered):
            service.claims.issue_challenge(OTHER, NAMES[-1])
    with pytest.raises(RefusalError, match="this key"):
        for name in NAMES[:5]:
            for _ in range(5):
                open_stream(service, name)
    assert count_locked_speakers(service) == 2


def test_decisions_in_flight_are_withheld_once_the_key_is_limited(service):
    admissions = [service.claims.admit_stream(WEB, create_claim(service, WEB, NAMES[-1])) for _ in range(2)]
    assert [verify_claim(service, WEB, NAMES[index % 4], "reject") for index in range(8)] == ["reject"] * 8
    for admission, service.outcome in zip(admissions, CODES, strict=True):
        with pytest.raises(RefusalError, match="this key"):
            service.claims.run_stream_task(admission, None, lambda: None)


def test_key_cannot_enumerate_names(service):
    assert {verify_claim(service, WEB, "former customer", "reject") for _ in range(20)} == {"unknown-speaker"}
    outcomes = [verify_claim(service, WEB, name, "reject") for name in [*map(str, range(9)), NAMES[0]]]
    assert outcomes == ["unknown-speaker"] * 7 + ["key-limited"] * 3


def test_legitimate_streams_and_retries_leave_the_key_usable(service):
    for _ in range(5):
        for name in NAMES:
            assert verify_claim(service, WEB, name, "reject") == "reject"
        for name in NAMES:
            admission, service.outcome = open_stream(service, name), "accept"
            assert service.claims.run_stream_task(admission, None, lambda: None).decision == "accept"
    admissions = [open_stream(service, name) for name in NAMES]
    assert service.store.key_counters.get_expiry_times("web")["failures"] < time.time()
    for admission in admissions:
        service.claims.abort_stream(admission, RefusalError(499, "hung-up", ""))
    assert [verify_claim(service, WEB, NAMES[0], "reject") for _ in range(3)] == ["reject", "reject", "key-limited"]


@pytest.fixture
def clocked_limits(address_factory):
    """Key limits with the default policy, and a one-element list with the time of their clock."""
    with Store(address_factory()) as store:
        store.ensure_tables()
        store.state.ensure_database()
        clock = [1e9]
        yield KeyLimits(store, Policy(), lambda: clock[0]), clock


def test_busy_site_with_many_rejections_and_typos_is_never_limited(clocked_limits):
    (limits, _), rng, rejection_count = clocked_limits, random.Random(0), 0
    for index in range(600):  # with no time for the buckets to drain
        limits.check_actor(WEB)
        if (draw := rng.random()) < 0.4:
            limits.count_failure(WEB)
            rejection_count += 1
        elif draw < 0.6:
            limits.count_unknown_name(WEB, str(index))
        else:
            limits.credit_acceptance(WEB)
    assert rejection_count > 200


def test_bucket_drains_with_time_and_accumulates_no_credit(clocked_limits):
    def count_allowed_failures():
        for failure_count in range(1000):
            try:
                limits.count_failure(WEB)
            except RefusalError as error:
                return failure_count, int(error.headers["Retry-After"])
        return None

    limits, clock = clocked_limits
    limits.count_failure(WEB)
    for _ in range(20):
        limits.credit_acceptance(WEB)
    assert count_allowed_failures() == (50, DRAIN_SECONDS / 50)
    clock[0] += DRAIN_SECONDS / 2
    assert count_allowed_failures()[0] == 25
