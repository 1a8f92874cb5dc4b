"""The rules for verifying a claim, for uploads and for streams. Independent of the transport; every method blocks."""

import contextlib
import hashlib
import io
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Concatenate

from speakerver.audio.live import LiveAudio
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import AudioError, InputError, SpeakerChangedError, StoreError, UnknownSpeakerError
from speakerver.models.profile import normalize_name
from speakerver.operations.arguments import validate_far
from speakerver.prompts import DIGITS
from speakerver.results import Decision, Identification, Verdict
from speakerver.service.attempts import AttemptTracker, CounterChange
from speakerver.service.key_limits import KeyLimits
from speakerver.service.policy import Policy, RefusalError, build_busy_refusal
from speakerver.service.schemas import AttemptStatus, Challenge, VerifyResponse
from speakerver.service.telemetry import Metrics
from speakerver.service.workers import WorkerLostError, WorkerPool
from speakerver.store.audit import Actor, Event
from speakerver.store.challenges import IssuedChallenge
from speakerver.store.profiles import ProfileEntry
from speakerver.store.table import ProfileMetadata
from speakerver.store.watchlist_hits import record_hit
from speakerver.streaming.analysis import AnalysisTask, PartialResult
from speakerver.streaming.decoder import StreamDecoder
from speakerver.verifier import Verifier

type Upload = bytes | io.BytesIO


@dataclass(frozen=True)
class ClaimRequest:
    speaker: str
    audio: Upload  # empty for a stream
    arrival_time: float  # when the request was complete; the challenge must have been valid then
    challenge: str | None = None
    far: float | None = None
    channel: int | None = None
    idempotency_key: str | None = None

    def compute_digest(self, actor: Actor, speaker: ProfileMetadata) -> bytes | None:
        """Return the key of this request in the idempotency cache, or None without an `idempotency_key`."""
        if not self.idempotency_key:
            return None
        fields = [self.idempotency_key, actor.key_name, speaker.id, self.challenge, self.far, self.channel]
        return hashlib.sha256(json.dumps(fields).encode() + get_upload_bytes(self.audio)).digest()


@dataclass
class Admission:
    """An attempt in progress. Its claim has passed the policy checks, and its challenge is consumed."""

    actor: Actor
    entry: ProfileEntry
    far: float
    challenge: IssuedChallenge | None
    reserved_failure: CounterChange | None = None  # its failure, if that was counted before the verdict
    is_counted_for_key: bool = False

    @property
    def prompt(self) -> str | None:
        return self.challenge.digits if self.challenge else None


class ClaimProcessor:
    """An upload takes one call, `verify_upload`.

    A stream starts with `admit_stream`, and ends when `run_stream_task` returns a response or with `abort_stream`.
    """

    def __init__(
        self,
        verifier: Verifier,
        scorers: WorkerPool,
        attempts: AttemptTracker,
        key_limits: KeyLimits,
        policy: Policy,
        metrics: Metrics,
    ) -> None:
        self.policy, self._metrics = policy, metrics
        self._verifier, self._store, self._scorers = verifier, verifier.store, scorers
        self._attempts, self._key_limits = attempts, key_limits
        self._accepted_speakers: dict[str, ProfileMetadata] = {}  # by id, until `flush_last_use`

    def issue_challenge(self, actor: Actor, name: str) -> Challenge:
        metadata, info = self._read_entry(actor, name)
        with self._audit_refusals(actor, "challenge", metadata):
            if not info.prompted and not self.policy.require_challenge:
                message = "this speaker was enrolled without digit strings; verify them without a `challenge`"
                raise RefusalError(409, "no-digits", message)
            # Sampling only the enrolled digits would make a challenge easier to guess.
            if missing_digits := DIGITS if info.missing_digits is None else info.missing_digits:
                message = f"this speaker has not enrolled the digits {' '.join(missing_digits)}"
                raise RefusalError(409, "missing-digits", message)
            challenge = self._attempts.create_challenge(metadata)
            # Unanswered challenges also lock a speaker, so those beyond `max_failures` count as the key's failures.
            if self._attempts.get_count(metadata, "unanswered") > self.policy.max_failures:
                self._key_limits.count_failure(actor, is_revealed=True)
            return challenge

    def get_attempt_status(self, actor: Actor, name: str) -> AttemptStatus:
        metadata = self._read_entry(actor, name).metadata
        attempts_left = self.policy.max_failures - self._attempts.get_count(metadata, "failures")
        if attempts_left > 0 and self._attempts.get_count(metadata, "unanswered") < self.policy.max_unanswered:
            return AttemptStatus(attempts_left, 0)
        return AttemptStatus(0, self._attempts.list_locks().get(metadata.subject, 0))

    def verify_upload(self, actor: Actor, claim: ClaimRequest) -> VerifyResponse:
        if time.time() > claim.arrival_time + self.policy.queue_timeout:
            raise build_busy_refusal()
        entry = self._read_entry(actor, claim.speaker)
        with self._audit_refusals(actor, "verify", entry.metadata):
            self._check_policy(actor, entry, claim)
            digest = claim.compute_digest(actor, entry.metadata)
            if digest and (response := self._find_cached_response(actor, entry, claim, digest)):
                return response
            admission = self._admit_claim(actor, entry, claim)
            return self._record_verdict(admission, self._score_upload(admission, claim), digest)

    def check_claim(self, actor: Actor, claim: ClaimRequest) -> ProfileEntry:
        """Raise as `admit_stream` would, for a stream that starts later. The challenge is not checked or consumed."""
        entry = self._read_entry(actor, claim.speaker)
        with self._audit_refusals(actor, "verify", entry.metadata):
            self._check_policy(actor, entry, claim)
            self._admit_claim(actor, entry, replace(claim, challenge=None))
        return entry

    def admit_stream(self, actor: Actor, claim: ClaimRequest) -> Admission:
        entry = self._read_entry(actor, claim.speaker)
        with self._audit_refusals(actor, "verify", entry.metadata):
            self._check_policy(actor, entry, claim)
            return self._admit_claim(actor, entry, claim)

    def create_decoder(self, admission: Admission, audio: LiveAudio) -> StreamDecoder:
        return self._verifier.create_decoder(admission.entry, audio, far=admission.far, prompt=admission.prompt)

    def run_stream_task(
        self, admission: Admission, task: AnalysisTask, check_key: Callable[[], object]
    ) -> PartialResult | VerifyResponse:
        """Run `task` in a worker. Before a verdict is returned, `check_key` must raise if the key was revoked."""
        result = self._run_in_scorer(Verifier.run_task, admission.entry, task, fresh=not self.policy.allow_replay)
        if isinstance(result, Verdict):
            check_key()
            return self._record_verdict(admission, result)
        # Once speech has been analyzed, the absence of a verdict tells the client that the voice has not passed.
        if result.speech_seconds and not admission.reserved_failure:
            # A key may have many legitimate streams open, so a speaker's first attempt counts only once it fails.
            if self._attempts.get_count(admission.entry.metadata, "failures"):
                self._key_limits.count_failure(admission.actor)
                admission.is_counted_for_key = True
            admission.reserved_failure = self._attempts.reserve_failure(admission.entry.metadata)
        return result

    def abort_stream(self, admission: Admission, refusal: RefusalError) -> None:
        """Audit a stream that ends without a verdict. A reserved failure remains counted."""
        if not admission.reserved_failure and refusal.status == 503:
            self._restore_challenge(admission)
        outcome = "reject" if admission.reserved_failure else "refused"
        self._record_refusal(admission.actor, "verify", admission.entry.metadata, refusal.code, outcome)
        if admission.reserved_failure:
            self._update_key_limits(admission, "reject")
            self._metrics.decisions.labels("verify", outcome).inc()

    def flush_last_use(self) -> None:
        """Write the last-use time of the speakers accepted since the previous call, or keep them for the next one."""
        speakers = {speaker_id: self._accepted_speakers.pop(speaker_id) for speaker_id in list(self._accepted_speakers)}
        if not self._store.record_use(speakers.values()):
            self._accepted_speakers.update(speakers)

    def _read_entry(self, actor: Actor, name: str) -> ProfileEntry:
        """A rate-limited key is refused before the lookup, so that it cannot enumerate the enrolled names."""
        self._key_limits.check_actor(actor)
        try:
            return self._store.read_entry(name := normalize_name(name))
        except UnknownSpeakerError:
            self._key_limits.count_unknown_name(actor, name)
            raise

    def _check_policy(self, actor: Actor, entry: ProfileEntry, claim: ClaimRequest) -> None:
        if claim.far is not None and actor.role != "admin":
            raise RefusalError(403, "forbidden", "only an admin key may set `far`")
        if claim.challenge is None and (entry.info.prompted or self.policy.require_challenge):
            raise RefusalError(428, "challenge-required", "this speaker can be verified only with a `challenge`")

    def _find_cached_response(
        self, actor: Actor, entry: ProfileEntry, claim: ClaimRequest, digest: bytes
    ) -> VerifyResponse | None:
        if not (cached_json := self._store.idempotency_cache.find_response(digest, claim.arrival_time)):
            return None
        response = VerifyResponse(entry.info.name, *json.loads(cached_json))
        if response.decision == "accept":
            self._attempts.admit_attempt(entry.metadata, None, claim.arrival_time)  # raises if the speaker is locked
        self._store.audit.record_event(
            Event.from_actor(actor, "verify", entry.metadata.id, "repeated")._replace(code=response.code)
        )
        return _redact_response(response, actor)

    def _admit_claim(self, actor: Actor, entry: ProfileEntry, claim: ClaimRequest) -> Admission:
        far = resolve_far(claim.far, self.policy)
        challenge = self._attempts.admit_attempt(entry.metadata, claim.challenge, claim.arrival_time)
        return Admission(actor, entry, far, challenge)

    def _score_upload(self, admission: Admission, claim: ClaimRequest) -> Verdict:
        try:
            return self._run_in_scorer(
                Verifier.verify_entry,
                admission.entry,
                claim.audio,
                far=admission.far,
                prompt=admission.prompt,
                fresh=not self.policy.allow_replay,
                options=DecodeOptions(channel=claim.channel, max_seconds=self.policy.max_test_seconds),
            )
        except WorkerLostError, StoreError:
            self._restore_challenge(admission)
            raise

    def _run_in_scorer[**P, T](
        self, function: Callable[Concatenate[Verifier, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run `function` in a worker, with one retry after a crash but none after a timeout."""
        try:
            return self._scorers.run_function(self.policy.verify_timeout, function, *args, **kwargs)
        except WorkerLostError as error:
            if error.is_timeout:
                raise
            return self._scorers.run_function(self.policy.verify_timeout, function, *args, **kwargs)

    def _record_verdict(self, admission: Admission, verdict: Verdict, digest: bytes | None = None) -> VerifyResponse:
        """Update the counters and the audit log, and return the response. It is cached under `digest`, if given."""
        actor, metadata, decision = admission.actor, admission.entry.metadata, verdict.decision
        self._verifier.check_unchanged(admission.entry)
        self._update_key_limits(admission, decision)
        is_failure = decision == "reject" or (admission.reserved_failure and not verdict.accepted)
        with contextlib.ExitStack() as stack:
            if digest or not verdict.accepted:  # otherwise there is a single write
                stack.enter_context(self._store.state.database.open_transaction(None, durable=decision == "reject"))
            event = build_decision_event(actor, "verify", metadata.id, verdict, verdict.score)
            self._attempts.record_decision(metadata, event, admission.reserved_failure)
            fields = dict(vars(verdict))
            if match := fields.pop("watchlist_match"):  # only the audit log names the entry
                record_hit(self._store, event, match)
            response = VerifyResponse(
                **fields, locked_seconds=self._attempts.get_locked_seconds(metadata) if is_failure else 0
            )
            if digest:  # cached without the speaker's name, which must not outlive the profile
                cached_json = json.dumps(astuple(response)[1:])
                self._store.idempotency_cache.add_response(
                    digest, cached_json, time.time() + self.policy.idempotency_ttl
                )
        self._metrics.decisions.labels("verify", decision).inc()
        if verdict.accepted:
            self._accepted_speakers[metadata.id] = metadata
        return _redact_response(response, actor)

    def _update_key_limits(self, admission: Admission, decision: Decision) -> None:
        """Raises if the key reached its limit while an upload was being scored, which withholds the decision."""
        actor, is_reserved = admission.actor, admission.reserved_failure is not None
        if decision == "accept":
            if not is_reserved:
                self._key_limits.check_actor(actor)
            self._key_limits.credit_acceptance(actor, is_counted=admission.is_counted_for_key)
        elif (decision == "reject" or is_reserved) and not admission.is_counted_for_key:
            self._key_limits.count_failure(actor, is_revealed=is_reserved)
            admission.is_counted_for_key = True

    def _restore_challenge(self, admission: Admission) -> None:
        """Make the challenge valid again, after a server-side failure."""
        if admission.challenge:
            self._store.challenges.add_challenge(admission.challenge)

    @contextlib.contextmanager
    def _audit_refusals(self, actor: Actor, action: str, speaker: ProfileMetadata) -> Iterator[None]:
        try:
            yield
        except (RefusalError, AudioError, InputError, SpeakerChangedError) as error:
            code = "speaker-changed" if isinstance(error, SpeakerChangedError) else getattr(error, "code", "bad-input")
            self._record_refusal(actor, action, speaker, code)
            raise

    def _record_refusal(
        self, actor: Actor, action: str, speaker: ProfileMetadata, code: str, outcome: str = "refused"
    ) -> None:
        """Only `code` is stored, because an error message may contain request data."""
        self._store.audit.record_event(
            Event.from_actor(actor, action, speaker.id, outcome)._replace(code=code, reason=code)
        )


def build_decision_event(
    actor: Actor, action: str, speaker_id: str | None, result: Verdict | Identification, score: float | None
) -> Event:
    event = Event.from_actor(actor, action, speaker_id, result.decision)
    return event._replace(code=result.code, score=score, threshold=result.threshold, reason=result.reason)


def resolve_far(requested_far: float | None, policy: Policy) -> float:
    return policy.far if requested_far is None else validate_far(requested_far)


def get_upload_bytes(upload: Upload) -> bytes:
    return upload if isinstance(upload, bytes) else upload.getvalue()


def _redact_response(response: VerifyResponse, actor: Actor) -> VerifyResponse:
    if actor.role == "admin":
        return response
    reason = response.reason.partition(", ")[0] if response.code == "voice-mismatch" else response.reason
    return replace(response, reason=reason, score=None, threshold=None)
