"""The state transitions of a speaker's lockout counters, as pure functions.

A counter at its limit is a lock, which ends when the counter expires.
"""

import math

from speakerver.service.policy import Policy
from speakerver.store.counters import Counter, CounterName, Counters

DAY_SECONDS = 86_400
# Long enough that waiting for the lock count to reset yields fewer guesses than continuing with the longest lock.
LOCK_COUNT_TTL = 7 * DAY_SECONDS


def remove_expired(counters: Counters, now: float) -> Counters:
    return {name: counter for name, counter in counters.items() if counter.value and counter.expires > now}


def compute_wait_seconds(counters: Counters, name: CounterName, limit: int, now: float) -> int:
    counter = counters.get(name, Counter())
    return max(math.ceil(counter.expires - now), 0) if counter.value >= limit else 0


def increment_counter(counters: Counters, name: CounterName, limit: int, now: float, policy: Policy) -> Counters:
    """`counters` must not contain an expired counter."""
    count = counters.get(name, Counter()).value + 1
    if count < limit:
        return counters | {name: Counter(count, now + DAY_SECONDS)}
    lock_count = counters.get("locks", Counter()).value
    lock_seconds = min(policy.lock_seconds * 2 ** min(lock_count, 32), max(policy.lock_seconds, DAY_SECONDS))
    lock_end = now + lock_seconds
    return counters | {name: Counter(count, lock_end), "locks": Counter(lock_count + 1, lock_end + LOCK_COUNT_TTL)}


def cancel_failures(counters: Counters, failure_count: int) -> Counters:
    """Return the counters after an acceptance, which cancels `failure_count` failures and all unanswered challenges."""
    result: Counters = {name: counter for name, counter in counters.items() if name == "locks"}
    if (failures := counters.get("failures", Counter())).value > failure_count:
        return result | {"failures": failures._replace(value=failures.value - failure_count)}
    return result
