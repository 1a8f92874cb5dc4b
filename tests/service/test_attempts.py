import secrets
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.service.attempts import AttemptTracker, generate_digits
from speakerver.service.policy import Policy, RefusalError
from speakerver.store.audit import Actor, Event
from speakerver.store.profiles import Store
from speakerver.store.table import ProfileMetadata

POLICY = Policy()
DAY = 86_400


class Cluster:
    """Eight trackers with their own connections to one store, and a shared fake clock, `now`."""

    def __init__(self, address):
        self.stores, self.now = [Store(address) for _ in range(8)], 1000.0
        self.stores[0].ensure_tables()
        self.stores[0].state.ensure_database()
        self.hosts = [AttemptTracker(store, POLICY, lambda: self.now) for store in self.stores]


@pytest.fixture(scope="module")
def cluster(address_factory):
    cluster = Cluster(address_factory())
    yield cluster
    for store in cluster.stores:
        store.close()


def create_speaker():
    return ProfileMetadata(1, b"", "", b"", 0, secrets.token_hex(16), secrets.token_hex(16))


def create_event(speaker, outcome):
    return Event.from_actor(Actor("verify", "key", "request"), "verify", speaker.id, outcome)


def get_refusal_code(function, *args):
    try:
        function(*args)
    except RefusalError as error:
        return error.code
    return None


def test_digits_are_uniform_and_keep_leading_zeros():
    samples = [generate_digits(6) for _ in range(2000)]
    assert len(set(samples)) > 1950
    for position in zip(*samples, strict=True):
        assert all(100 < position.count(digit) < 300 for digit in "0123456789")


def test_challenge_is_single_use_and_bound_to_speaker_across_hosts(cluster):
    (first, second, *_), speaker = cluster.hosts, create_speaker()
    issued = first.create_challenge(speaker)
    assert (
        get_refusal_code(second.admit_attempt, create_speaker(), issued.challenge, cluster.now) == "invalid-challenge"
    )
    assert get_refusal_code(second.admit_attempt, speaker, "not\0one", cluster.now) == "invalid-challenge"
    assert second.admit_attempt(speaker, issued.challenge, cluster.now).digits == issued.digits
    assert get_refusal_code(first.admit_attempt, speaker, issued.challenge, cluster.now) == "invalid-challenge"


def test_challenge_expiry_uses_arrival_time(cluster):
    attempts, speaker = cluster.hosts[0], create_speaker()
    early, late, expiry = (
        attempts.create_challenge(speaker),
        attempts.create_challenge(speaker),
        cluster.now + POLICY.challenge_seconds,
    )
    cluster.now = expiry + POLICY.queue_timeout
    attempts.delete_expired_rows()
    assert get_refusal_code(attempts.admit_attempt, speaker, early.challenge, expiry - 1) is None
    assert get_refusal_code(attempts.admit_attempt, speaker, late.challenge, expiry) == "invalid-challenge"


def test_only_one_concurrent_attempt_consumes_challenge(cluster):
    speaker = create_speaker()
    with ThreadPoolExecutor(8) as pool:
        for _ in range(15):
            challenge = cluster.hosts[0].create_challenge(speaker).challenge
            futures = [
                pool.submit(get_refusal_code, host.admit_attempt, speaker, challenge, cluster.now)
                for host in cluster.hosts
            ]
            assert [future.result() for future in futures].count(None) == 1


def test_concurrent_attempts_do_not_exceed_max_failures(cluster):
    hosts, speaker = cluster.hosts * 2, create_speaker()
    earlier_challenge = hosts[0].create_challenge(speaker).challenge
    assert not any(get_refusal_code(host.admit_attempt, speaker, None, cluster.now) for host in hosts)
    with ThreadPoolExecutor(16) as pool:
        outcomes = list(
            pool.map(
                lambda host: get_refusal_code(host.record_decision, speaker, create_event(speaker, "reject")), hosts
            )
        )
    assert outcomes.count(None) == POLICY.max_failures
    assert get_refusal_code(hosts[0].record_decision, speaker, create_event(speaker, "accept")) == "locked"
    assert len(cluster.stores[0].audit.list_events(99, speaker_ids=[speaker.id])) == POLICY.max_failures
    assert (
        get_refusal_code(hosts[0].create_challenge, speaker)
        == get_refusal_code(hosts[0].admit_attempt, speaker, earlier_challenge, cluster.now)
        == "locked"
    )
    assert hosts[0].list_locks()[speaker.subject] == POLICY.lock_seconds
    assert get_refusal_code(hosts[0].create_challenge, create_speaker()) is None


def test_lock_refuses_all_reserved_attempts_except_the_latest(cluster):
    attempts, speaker, reservations = cluster.hosts[0], create_speaker(), []
    for host in cluster.hosts[: POLICY.max_failures]:
        cluster.now += 1
        reservations.append(host.reserve_failure(speaker))
    assert get_refusal_code(attempts.reserve_failure, speaker) == "locked"
    for outcome in ("accept", "reject"):
        assert (
            get_refusal_code(attempts.record_decision, speaker, create_event(speaker, outcome), reservations[0])
            == "locked"
        )
    assert (
        get_refusal_code(attempts.record_decision, speaker, create_event(speaker, "accept"), reservations[-1]) is None
    )
    assert attempts.get_locked_seconds(speaker) == 0


def test_max_unanswered_challenges_lock_speaker(cluster):
    attempts, speaker = cluster.hosts[0], create_speaker()
    for _ in range(POLICY.max_unanswered):
        attempts.admit_attempt(speaker, attempts.create_challenge(speaker).challenge, cluster.now)
        attempts.record_decision(speaker, create_event(speaker, "no-decision"))
    assert get_refusal_code(attempts.create_challenge, speaker) == "locked"
    cluster.now += POLICY.lock_seconds
    assert get_refusal_code(attempts.create_challenge, speaker) is None


def count_guesses(cluster, speaker, seconds, max_burst=None):
    """Return how many rejections an attacker gets in `seconds`, pausing for a day after each `max_burst`."""
    attempts, end, guess_count = cluster.hosts[0], cluster.now + seconds, 0
    while cluster.now < end:
        attempts.record_decision(speaker, create_event(speaker, "reject"))
        guess_count += 1
        cluster.now += DAY if max_burst and guess_count % max_burst == 0 else attempts.get_locked_seconds(speaker)
    return guess_count


def test_lock_duration_doubles_up_to_one_day_despite_acceptances(cluster):
    attempts, speaker, lock_minutes = cluster.hosts[0], create_speaker(), []
    for _ in range(9):
        for _ in range(POLICY.max_failures):
            attempts.record_decision(speaker, create_event(speaker, "reject"))
        lock_minutes.append(attempts.get_locked_seconds(speaker) / 60)
        cluster.now += attempts.get_locked_seconds(speaker)
        attempts.delete_expired_rows()
        attempts.record_decision(speaker, create_event(speaker, "accept"))
    assert lock_minutes == [15, 30, 60, 120, 240, 480, 960, 1440, 1440]


def test_guess_count_in_first_and_later_days(cluster):
    speaker = create_speaker()
    assert count_guesses(cluster, speaker, DAY) == 35
    assert count_guesses(cluster, speaker, 10 * DAY) == 50
    assert count_guesses(cluster, create_speaker(), 10 * DAY, max_burst=POLICY.max_failures - 1) == 40


def test_acceptance_cancels_one_failure(cluster):
    attempts, speaker = cluster.hosts[0], create_speaker()
    for outcome in ["reject"] * 4 + ["accept", "reject"]:
        attempts.record_decision(speaker, create_event(speaker, outcome))
    assert attempts.get_locked_seconds(speaker) == 0
    attempts.record_decision(speaker, create_event(speaker, "reject"))
    assert attempts.get_locked_seconds(speaker) == POLICY.lock_seconds


def test_accepted_stream_reverts_its_lock_count(cluster):
    attempts, speaker = cluster.hosts[0], create_speaker()
    for _ in range(POLICY.max_failures - 1):
        attempts.record_decision(speaker, create_event(speaker, "reject"))
    attempts.record_decision(speaker, create_event(speaker, "accept"), attempts.reserve_failure(speaker))
    assert (attempts.get_count(speaker, "failures"), attempts.get_count(speaker, "locks")) == (
        POLICY.max_failures - 2,
        0,
    )


def test_lock_for_unanswered_challenges_doubles(cluster):
    attempts, speaker = cluster.hosts[0], create_speaker()
    for expected_seconds in (900, 1800):
        for _ in range(POLICY.max_unanswered):
            attempts.create_challenge(speaker)
        assert attempts.list_locks()[speaker.subject] == expected_seconds
        cluster.now += expected_seconds


EVENTS = ["reject"] * 9 + ["accept", "no-decision", 60, 899, 900, 1800, DAY - 1, DAY, 7 * DAY]


@given(st.lists(st.sampled_from(EVENTS), min_size=30, max_size=60))
def test_locks_follow_the_documented_rule(cluster, events):
    attempts, speaker = cluster.hosts[0], create_speaker()
    failure_count = lock_count = last_failure = lock_end = 0
    for event in events:
        if isinstance(event, int):
            cluster.now += event
            continue
        is_locked = cluster.now < lock_end
        assert get_refusal_code(attempts.record_decision, speaker, create_event(speaker, event)) == (
            "locked" if is_locked else None
        )
        if is_locked:
            continue
        failure_count *= cluster.now < last_failure + DAY
        lock_count *= cluster.now < lock_end + 7 * DAY
        if event == "accept":
            failure_count = max(failure_count - 1, 0)
        elif event == "reject":
            failure_count, last_failure = failure_count + 1, cluster.now
        if failure_count == POLICY.max_failures:
            lock_end = cluster.now + min(POLICY.lock_seconds * 2**lock_count, DAY)
            failure_count, lock_count = 0, lock_count + 1
