"""Challenges and lockouts. Their state is in the store, so the rules hold across threads, processes and hosts."""

import re
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from speakerver.service import lockout_rules
from speakerver.service.policy import Policy, RefusalError, build_retry_refusal
from speakerver.service.schemas import Challenge
from speakerver.store.audit import Event
from speakerver.store.challenges import IssuedChallenge
from speakerver.store.counters import Counter, CounterName, Counters
from speakerver.store.database import NewRow
from speakerver.store.profiles import Store
from speakerver.store.table import ProfileMetadata

_RETENTION_SECONDS = 600  # after expiry, for requests that arrived in time and are still queued
_DURABLE_COUNTERS: tuple[CounterName, ...] = ("failures", "locks")  # an increase must survive a power failure


class CounterChange(NamedTuple):
    before: Counters
    after: Counters


def generate_digits(count: int) -> str:
    return f"{secrets.randbelow(10**count):0{count}}"


def build_challenge_refusal() -> RefusalError:
    message = "the `challenge` has expired, was already used, or is for another speaker; request a new one"
    return RefusalError(410, "invalid-challenge", message)


class AttemptTracker:
    def __init__(self, store: Store, policy: Policy, clock: Callable[[], float] = time.time) -> None:
        self._challenges, self._lockouts, self._state = store.challenges, store.lockouts, store.state
        self._policy, self._clock = policy, clock
        self._failure_limit: dict[CounterName, int] = {"failures": policy.max_failures}
        self._limits: dict[CounterName, int] = {**self._failure_limit, "unanswered": policy.max_unanswered}

    def create_challenge(self, speaker: ProfileMetadata) -> Challenge:
        challenge_id, digits = secrets.token_hex(16), generate_digits(self._policy.challenge_digits)
        issued = IssuedChallenge(challenge_id, speaker.id, digits, self._clock() + self._policy.challenge_seconds)
        self._increment_counter(speaker, "unanswered", self._limits, issued.to_row())
        return Challenge(challenge_id, digits, self._policy.challenge_seconds)

    def admit_attempt(
        self, speaker: ProfileMetadata, challenge_id: str | None, arrival_time: float
    ) -> IssuedChallenge | None:
        """Consume and return the challenge, if one is given. Raises if it is invalid or `speaker` is locked."""
        if challenge_id and re.fullmatch("[0-9a-f]{32}", challenge_id):
            max_failures = self._policy.max_failures
            if issued := self._challenges.consume_challenge(
                challenge_id, speaker, arrival_time, self._clock(), max_failures
            ):
                return issued
        self._check_unlocked(self._lockouts.get_counters(speaker.subject), self._failure_limit, self._clock())
        if challenge_id is None:
            return None
        raise build_challenge_refusal()

    def reserve_failure(self, speaker: ProfileMetadata) -> CounterChange:
        """Count an undecided attempt as a failure, and return what `record_decision` needs to undo that.

        A stream that has not been accepted yet reveals as much to its client as a rejection.
        """
        return self._increment_counter(speaker, "failures", self._failure_limit)

    def record_decision(self, speaker: ProfileMetadata, event: Event, reserved: CounterChange | None = None) -> None:
        """Update the counters and write `event` to the audit log. `reserved` is the result of `reserve_failure`.

        Raises if `speaker` was locked during the attempt, so that concurrent attempts give no additional guesses.
        """

        def apply_decision(counters: Counters, now: float) -> Counters:
            # The last permitted attempt must not be refused because of its own reserved failure.
            is_latest = reserved and counters.get("failures") == reserved.after["failures"]
            if not is_latest:
                self._check_unlocked(counters, self._failure_limit, now)
            if event.outcome != "accept":
                return counters
            if reserved and is_latest:
                return lockout_rules.cancel_failures(reserved.before, 1)
            return lockout_rules.cancel_failures(counters, 2 if reserved else 1)

        if event.outcome == "reject" and not reserved:
            self._increment_counter(speaker, "failures", self._failure_limit, event.to_row())
        else:
            self._update_counters(speaker, apply_decision, event.to_row())

    def get_count(self, speaker: ProfileMetadata, name: CounterName) -> int:
        counters = lockout_rules.remove_expired(self._lockouts.get_counters(speaker.subject), self._clock())
        return counters.get(name, Counter()).value

    def unlock_speaker(self, speaker: ProfileMetadata) -> None:
        """Reset all counters of `speaker`, including that of earlier lockouts, and delete their open challenges."""
        self._lockouts.clear_counters(speaker.subject)
        self._challenges.delete_challenges(speaker.id)

    def get_locked_seconds(self, speaker: ProfileMetadata) -> int:
        """Return the remaining duration of a lockout caused by failed attempts, or 0."""
        counters = self._lockouts.get_counters(speaker.subject)
        return lockout_rules.compute_wait_seconds(counters, "failures", self._policy.max_failures, self._clock())

    def list_locks(self) -> dict[str, int]:
        """Return the remaining seconds of every lockout, by subject."""
        now = self._clock()
        wait_seconds = {
            subject: max(lockout_rules.compute_wait_seconds(counters, *limit, now) for limit in self._limits.items())
            for subject, counters in self._lockouts.list_unexpired_counters(now).items()
        }
        return {subject: seconds for subject, seconds in wait_seconds.items() if seconds}

    def delete_expired_rows(self) -> None:
        self._challenges.drop_expired(self._clock() - _RETENTION_SECONDS)
        self._lockouts.drop_expired(self._clock() - _RETENTION_SECONDS)

    def _increment_counter(
        self, speaker: ProfileMetadata, name: CounterName, limits: dict[CounterName, int], row: NewRow | None = None
    ) -> CounterChange:
        def apply_increment(counters: Counters, now: float) -> Counters:
            self._check_unlocked(counters, limits, now)
            return lockout_rules.increment_counter(counters, name, limits[name], now, self._policy)

        return self._update_counters(speaker, apply_increment, row)

    def _update_counters(
        self, speaker: ProfileMetadata, update: Callable[[Counters, float], Counters], row: NewRow | None
    ) -> CounterChange:
        """Store `update(unexpired_counters, now)`, and insert `row` in the same commit."""
        while True:  # compare-and-set: retries only if a concurrent attempt changed the counters
            stored, now = self._lockouts.get_counters(speaker.subject), self._clock()
            before = lockout_rules.remove_expired(stored, now)
            after = update(before, now)
            if after == before:
                if row:
                    self._state.database.insert_row(row)
                return CounterChange(before, after)
            durable = any(after.get(name, Counter()) > before.get(name, Counter()) for name in _DURABLE_COUNTERS)
            if self._lockouts.compare_and_set(speaker.subject, stored, after, row, durable=durable):
                return CounterChange(before, after)

    def _check_unlocked(self, counters: Counters, limits: dict[CounterName, int], now: float) -> None:
        for name, limit in limits.items():
            if wait_seconds := lockout_rules.compute_wait_seconds(counters, name, limit, now):
                cause = "failed attempts" if name == "failures" else "challenges that were not passed"
                raise build_retry_refusal("locked", f"this speaker is locked after too many {cause}", wait_seconds)
