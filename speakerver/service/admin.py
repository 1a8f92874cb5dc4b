"""The operations that require an admin key. Independent of the transport; every method blocks."""

from collections.abc import Sequence
from typing import Any

from speakerver.models.profile import normalize_name
from speakerver.operations.enrollment import Enrolment
from speakerver.operations.model_selection import find_outdated_models
from speakerver.results import Identification
from speakerver.service.attempts import AttemptTracker
from speakerver.service.claims import Upload, build_decision_event, get_upload_bytes, resolve_far
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.schemas import Speaker
from speakerver.service.telemetry import Metrics
from speakerver.service.workers import WorkerLostError, WorkerPool
from speakerver.store.audit import Actor, Event
from speakerver.store.keys import LastAdminKeyError, Role
from speakerver.store.profiles import ProfileEntry
from speakerver.verifier import Verifier


class AdminOperations:
    def __init__(
        self,
        verifier: Verifier,
        scorers: WorkerPool,
        trainer: WorkerPool,
        attempts: AttemptTracker,
        policy: Policy,
        metrics: Metrics,
    ) -> None:
        self._verifier, self._store, self._scorers, self._trainer = verifier, verifier.store, scorers, trainer
        self._attempts, self._policy, self._metrics = attempts, policy, metrics

    def identify_speaker(
        self, actor: Actor, audio: Upload, far: float | None, top: int, channel: int | None
    ) -> Identification:
        result = self._scorers.run_function(
            self._policy.identify_timeout,
            Verifier.identify,
            audio,
            far=resolve_far(far, self._policy),
            top=top,
            channel=channel,
            max_seconds=self._policy.max_test_seconds,
        )
        speaker_id = self._store.read_entry(result.speaker).metadata.id if result.speaker else None
        top_score = result.ranking[0].score if result.ranking else None
        self._store.audit.record_event(build_decision_event(actor, "identify", speaker_id, result, top_score))
        self._metrics.decisions.labels("identify", result.decision).inc()
        return result

    def enroll_speaker(
        self, actor: Actor, name: str, audio: Sequence[Upload], *, add: bool = False, **options: Any
    ) -> Enrolment:
        """`options` are passed to `Verifier.enroll`."""
        # With `add`, neither a mistyped name nor a speaker deleted while this is queued may create a new profile.
        expected_id = self._read_entry(name).metadata.id if add else None
        timeout = self._policy.compute_enrollment_timeout(sum(len(get_upload_bytes(upload)) for upload in audio))
        options |= {"add": add, "max_seconds": self._policy.max_enrollment_seconds}
        try:
            return self._trainer.run_function(timeout, _enroll_with_audit, actor, expected_id, name, audio, options)
        except WorkerLostError as error:
            message = f"{error}; check with GET /speakers whether the profile was saved"
            raise RefusalError(503, "worker-lost", message) from error

    def list_speakers(self, name: str | None, after: int | None, limit: int | None) -> list[Speaker]:
        """Return the speaker `name`, a page in enrollment order (with `after` or `limit`), or all sorted by name."""
        entries = self._store.list_entries(after=after or 0, limit=limit) if name is None else [self._read_entry(name)]
        if after is None and limit is None:
            entries.sort(key=lambda entry: entry.info.sort_key)
        locks, outdated_hashes = self._attempts.list_locks(), find_outdated_models(self._store)
        return [
            Speaker(
                *(info.name, info.speech_seconds, info.recordings, info.enough, info.missing_digits, info.updated),
                *(locks.get(metadata.subject, 0), info.prompted, info.model, info.model_hash, metadata.number),
                needs_upgrade=info.model_hash in outdated_hashes,
            )
            for metadata, info in entries
        ]

    def delete_speaker(self, actor: Actor, name: str) -> None:
        with self._store.audit_changes(actor):
            self._verifier.delete(name)

    def unlock_speaker(self, actor: Actor, name: str) -> None:
        metadata = self._read_entry(name).metadata
        with self._store.state.database.open_transaction(lock=None, durable=True):
            self._attempts.unlock_speaker(metadata)
            self._store.audit.record_event(Event.from_actor(actor, "unlock", metadata.id))

    def create_key(self, actor: Actor, name: str, role: Role) -> str:
        with self._store.state.database.open_transaction(durable=True):
            key = self._store.keys.create_key(name, role)
            self._record_key_change(actor, "create-key", f"created the {role} key {name}")
        return key

    def revoke_key(self, actor: Actor, name: str) -> None:
        """The last admin key is kept, because no request could create another."""
        try:
            with self._store.state.database.open_transaction(durable=True):
                self._store.keys.revoke_key(name, keep_last_admin=True)
                self._record_key_change(actor, "revoke-key", f"revoked the key {name}")
        except LastAdminKeyError as error:
            raise RefusalError(409, "last-admin-key", str(error)) from None

    def _record_key_change(self, actor: Actor, action: str, reason: str) -> None:
        self._store.audit.record_event(Event.from_actor(actor, action, None)._replace(reason=reason))

    def _read_entry(self, name: str) -> ProfileEntry:
        return self._store.read_entry(normalize_name(name))


def _enroll_with_audit(
    verifier: Verifier,
    actor: Actor,
    expected_id: str | None,
    name: str,
    audio: Sequence[Upload],
    options: dict[str, Any],
) -> Enrolment:
    with verifier.store.audit_changes(actor, expected_id=expected_id):
        return verifier.enroll(name, audio, **options)
