"""The service's conditions for an acceptance. A stub replaces the scorer, so no worker is started."""

import time
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import pytest

from speakerver.errors import AudioError, SpeakerChangedError
from speakerver.results import Verdict
from speakerver.service.claims import ClaimRequest
from speakerver.service.key_limits import KeyLimits
from speakerver.service.policy import Policy, RefusalError, build_busy_refusal
from speakerver.service.runtime import VerificationService
from speakerver.store.audit import Actor

NAME = "synthetic-bass"
WEB = Actor("verify", "web", None)
ACCEPTANCE = Verdict(NAME, "accept", 5.0, 1.0, 2.0, "the voice matches", "match")
REJECTION = Verdict(NAME, "reject", 0.0, 1.0, 2.0, "the voice does not match", "voice-mismatch")
NO_DECISION = Verdict(NAME, "no-decision", None, 1.0, 0.0, "not enough usable speech", "not-enough-speech")
PARTIAL_RESULT = SimpleNamespace(speech_seconds=1.0)


@pytest.fixture
def service(store):
    """A service whose scorer returns `service.outcome`, or raises it."""

    def get_outcome(*args, **kwargs):
        if isinstance(service.outcome, Exception):
            raise service.outcome
        return service.outcome

    service = VerificationService(store, None, Policy(max_key_failures=8), 1)
    service.store.state.ensure_database()
    service.claims._run_in_scorer, service.outcome = get_outcome, ACCEPTANCE
    with service.store:
        yield service


def create_claim(service, name=NAME, **fields):
    return ClaimRequest(name, b"audio", time.time(), service.claims.issue_challenge(WEB, name).challenge, **fields)


def open_stream(service, name=NAME):
    """Return the admission of a stream in which speech has been scored without a verdict."""
    admission, service.outcome = service.claims.admit_stream(WEB, create_claim(service, name)), PARTIAL_RESULT
    service.claims.run_stream_task(admission, None, lambda: None)
    return admission


def get_refusal_code(function, *args):
    with pytest.raises(RefusalError) as error:
        function(*args)
    return error.value.code


def get_failure_count(service):
    return service._attempts.get_count(service.store.find_metadata(NAME), "failures")


def test_stream_requires_a_challenge(service):
    assert (
        get_refusal_code(service.claims.admit_stream, WEB, ClaimRequest(NAME, b"", time.time())) == "challenge-required"
    )


def test_stream_with_verify_key_cannot_set_far(service):
    assert get_refusal_code(service.claims.admit_stream, WEB, create_claim(service, far=0.5)) == "forbidden"


@pytest.mark.parametrize("missing_digits", ["7", None])
def test_challenge_requires_all_ten_digits(service, monkeypatch, missing_digits):
    entry = service.store.read_entry(NAME)
    entry = entry._replace(info=replace(entry.info, missing_digits=missing_digits))
    monkeypatch.setattr(service.store, "read_entry", lambda name: entry)
    service.claims.policy = Policy(require_challenge=True)
    assert get_refusal_code(service.claims.issue_challenge, WEB, NAME) == "missing-digits"


def test_unlock_invalidates_open_challenges(service):
    claim = create_claim(service)
    service.admin.unlock_speaker(Actor("admin", "admin", None), NAME)
    assert get_refusal_code(service.claims.verify_upload, WEB, claim) == "invalid-challenge"


def test_undecodable_audio_consumes_the_challenge(service):
    claim, service.outcome = create_claim(service), AudioError("not audio")
    with pytest.raises(AudioError):
        service.claims.verify_upload(WEB, claim)
    assert get_refusal_code(service.claims.admit_stream, WEB, claim) == "invalid-challenge"


@pytest.mark.parametrize(
    ("has_speech", "refusal"), [(True, build_busy_refusal()), (False, RefusalError(408, "timeout", "timeout"))]
)
def test_aborted_stream_consumes_the_challenge_after_speech_or_a_client_error(service, has_speech, refusal):
    admission = open_stream(service) if has_speech else service.claims.admit_stream(WEB, create_claim(service))
    service.claims.abort_stream(admission, refusal)
    claim = ClaimRequest(NAME, b"", time.time(), admission.challenge.id)
    assert get_refusal_code(service.claims.admit_stream, WEB, claim) == "invalid-challenge"


def test_no_decision_cancels_no_failure(service):
    for service.outcome in (REJECTION, NO_DECISION):
        service.claims.verify_upload(WEB, create_claim(service))
    assert get_failure_count(service) == 1


def test_accepted_stream_cancels_its_own_failure_and_one_other(service):
    admission, service.outcome = open_stream(service), REJECTION
    for _ in range(3):
        service.claims.verify_upload(WEB, create_claim(service))
    service.outcome = ACCEPTANCE
    assert service.claims.run_stream_task(admission, None, lambda: None).decision == "accept"
    assert get_failure_count(service) == 2


def test_aborted_first_streams_count_against_the_key(service):
    service._key_limits._capacity = 2
    for name in (NAME, "synthetic-alto"):
        service.claims.abort_stream(open_stream(service, name), build_busy_refusal())
    assert get_refusal_code(service.claims.issue_challenge, WEB, "synthetic-tenor") == "key-limited"


def test_cached_acceptance_hides_scores_from_verify_key(service):
    claim = create_claim(service, idempotency_key="retry")
    service.claims.verify_upload(WEB, claim)
    response = service.claims.verify_upload(WEB, claim)
    assert (response.decision, response.score, response.threshold) == ("accept", None, None)


@pytest.mark.parametrize(
    ("actor", "changes"),
    [
        (Actor("verify", "other", None), {}),
        (WEB, {"speaker": "synthetic-alto"}),
        (WEB, {"audio": b"other audio"}),
        (WEB, {"challenge": "0" * 32}),
    ],
    ids=["key", "speaker", "audio", "challenge"],
)
def test_cached_acceptance_is_returned_only_for_an_identical_request(service, actor, changes):
    claim = create_claim(service, idempotency_key="retry")
    assert service.claims.verify_upload(WEB, claim).decision == "accept"
    assert get_refusal_code(service.claims.verify_upload, actor, replace(claim, **changes)) == "invalid-challenge"


def test_lock_refuses_cached_acceptance_and_earlier_challenge(service):
    accepted_claim = create_claim(service, idempotency_key="retry")
    assert service.claims.verify_upload(WEB, accepted_claim).decision == "accept"
    unused_claim, service.outcome = create_claim(service), REJECTION
    for _ in range(Policy.max_failures):
        service.claims.verify_upload(WEB, create_claim(service))
    assert get_refusal_code(service.claims.verify_upload, WEB, accepted_claim) == "locked"
    assert get_refusal_code(service.claims.admit_stream, WEB, unused_claim) == "locked"


def test_voice_mismatch_hides_digit_result_from_verify_key(service):
    service.outcome = replace(REJECTION, reason="the voice does not match, but the digits are those prompted")
    assert service.claims.verify_upload(WEB, create_claim(service)).reason == "the voice does not match"


def test_acceptance_is_withheld_if_speaker_is_deleted_during_a_stream(service):
    admission, service.outcome = open_stream(service), ACCEPTANCE
    service.store.delete_profile(NAME)
    with pytest.raises(SpeakerChangedError):
        service.claims.run_stream_task(admission, None, lambda: None)


def test_scorer_gets_the_policy_far_and_the_replay_check_by_default(service):
    service.claims._run_in_scorer, service.claims.policy = Mock(return_value=ACCEPTANCE), Policy(far=0.002)
    service.claims.verify_upload(WEB, create_claim(service))
    assert (
        service.claims._run_in_scorer.call_args.kwargs["far"],
        service.claims._run_in_scorer.call_args.kwargs["fresh"],
    ) == (0.002, True)
    admission = service.claims.admit_stream(WEB, create_claim(service))
    service.claims.run_stream_task(admission, None, lambda: None)
    assert service.claims._run_in_scorer.call_args.kwargs == {"fresh": True}
    service._verifier.create_decoder = Mock()
    service.claims.create_decoder(admission, None)
    assert service._verifier.create_decoder.call_args.kwargs == {"far": 0.002, "prompt": admission.challenge.digits}


def test_cached_acceptance_expires(service):
    claim = create_claim(service, idempotency_key="retry")
    assert service.claims.verify_upload(WEB, claim).decision == "accept"
    late_claim = replace(claim, arrival_time=time.time() + Policy.idempotency_ttl + 1)
    assert get_refusal_code(service.claims.verify_upload, WEB, late_claim) == "invalid-challenge"


def test_challenge_has_six_digits_by_default(service):
    assert len(service.claims.issue_challenge(WEB, NAME).digits) == 6


def test_acceptance_cancels_three_of_a_keys_failures(service):
    limits = KeyLimits(service.store, Policy(max_key_failures=8), clock=lambda: 1000.0)
    for _ in range(8):
        limits.count_failure(WEB)
    limits.credit_acceptance(WEB)
    for _ in range(3):
        limits.count_failure(WEB)
    assert get_refusal_code(limits.count_failure, WEB) == "key-limited"
