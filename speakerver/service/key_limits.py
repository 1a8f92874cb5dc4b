"""Rate limits on each verify key's failures and unknown names, against mass lockouts and name enumeration.

Each is a leaky bucket that acceptances also drain, so legitimate traffic does not fill it at any volume.
"""

import functools
import hashlib
import math
import time
from collections.abc import Callable

from speakerver.service.policy import Policy, build_retry_refusal
from speakerver.store.audit import Actor
from speakerver.store.counters import KeyCounterName
from speakerver.store.profiles import Store

DRAIN_SECONDS = 6 * 3600  # for a full bucket
CREDIT_PER_ACCEPTANCE = 3  # from each bucket

_CAUSES: dict[KeyCounterName, str] = {"failures": "failed attempts", "unknown_names": "unknown names"}


class KeyLimits:
    """Admin keys are exempt."""

    def __init__(self, store: Store, policy: Policy, clock: Callable[[], float] = time.time) -> None:
        self._store, self._counters, self._policy, self._clock = store, store.key_counters, policy, clock
        # Repeated requests for one unknown name reveal nothing more, so they count once.
        self._count_name_once = functools.lru_cache(4096)(
            lambda actor, name_hash: self._add_to_bucket(actor, "unknown_names")
        )
        self.update_capacity()

    def update_capacity(self) -> None:
        """By default a full bucket of failures locks 10 speakers, or 2% of them if that is more."""
        speaker_count = max(10, self._store.count_profiles() // 50)
        self._capacity = self._policy.max_key_failures or speaker_count * self._policy.max_failures

    def check_actor(self, actor: Actor) -> None:
        """Raise if one of the key's buckets is full."""
        expiry_times = self._counters.get_expiry_times(name) if (name := _get_limited_name(actor)) else {}
        for counter, expiry in expiry_times.items():
            if (wait_seconds := math.ceil(expiry - self._get_max_expiry())) > 0:
                raise build_retry_refusal("key-limited", f"this key has had too many {_CAUSES[counter]}", wait_seconds)

    def count_unknown_name(self, actor: Actor, name: str) -> None:
        self._count_name_once(actor._replace(request_id=None), hashlib.sha256(name.encode()).digest())

    def count_failure(self, actor: Actor, *, is_revealed: bool = False) -> None:
        """Raise if the bucket is full, unless the client already knows of the failure (`is_revealed`)."""
        self._add_to_bucket(actor, "failures", allow_overflow=is_revealed)

    def credit_acceptance(self, actor: Actor, *, is_counted: bool = False) -> None:
        """With `is_counted`, also cancel the attempt's own `count_failure`."""
        name = _get_limited_name(actor)
        if name and max(self._counters.get_expiry_times(name).values(), default=0) > self._clock():
            credit = CREDIT_PER_ACCEPTANCE * self._get_unit_seconds()
            self._counters.reduce_expiry(name, credit + is_counted * self._get_unit_seconds(), credit)

    def _add_to_bucket(self, actor: Actor, counter: KeyCounterName, *, allow_overflow: bool = False) -> None:
        while name := _get_limited_name(actor):  # retries only if the bucket drained between the two steps
            max_expiry = math.inf if allow_overflow else self._get_max_expiry()
            if self._counters.extend_expiry(name, counter, self._get_unit_seconds(), self._clock(), max_expiry):
                return
            self.check_actor(actor)

    def _get_unit_seconds(self) -> float:
        return DRAIN_SECONDS / self._capacity

    def _get_max_expiry(self) -> float:
        """Return the latest expiry of a bucket that has capacity for one more unit."""
        return self._clock() + DRAIN_SECONDS - self._get_unit_seconds() + 0.001  # allows for rounding errors


def _get_limited_name(actor: Actor) -> str | None:
    return None if actor.role == "admin" else actor.key_name
