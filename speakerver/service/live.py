"""The steps of monitoring and of enrollment on a stream. Independent of the transport; every method blocks."""

import functools
from collections.abc import Callable
from typing import cast

import pydantic

from speakerver.models.model import SMALL, Model
from speakerver.models.profile import normalize_name
from speakerver.operations.live_enrollment import check_enrollable
from speakerver.service.claims import Admission
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.telemetry import Metrics
from speakerver.service.workers import WorkerPool
from speakerver.store.audit import Actor, Event
from speakerver.store.profiles import ProfileEntry
from speakerver.streaming.analysis import AnalysisTask, PartialResult, SpeechDetectionTask
from speakerver.streaming.enrollment import DEFAULT_SPEECH_SECONDS, validate_speech_seconds
from speakerver.streaming.monitor import MonitorDecoder, MonitorResult
from speakerver.verifier import Verifier


class EnrollmentOptions(pydantic.BaseModel):
    """`speech_seconds` ends the stream. The other fields are arguments of `AdminOperations.enroll_speaker`."""

    speaker: str
    speech_seconds: float = DEFAULT_SPEECH_SECONDS
    add: bool = False
    replace: bool = False
    allow_voice_only: bool = False
    force: bool = False
    consent: str | None = None
    consent_time: str | None = None


class LiveOperations:
    def __init__(self, verifier: Verifier, scorers: WorkerPool, policy: Policy, metrics: Metrics) -> None:
        self._verifier, self._store, self._scorers = verifier, verifier.store, scorers
        self._policy, self._metrics = policy, metrics

    def create_monitor(self, entry: ProfileEntry, sample_rate: int, encoding: str) -> MonitorDecoder:
        return self._verifier.create_monitor(entry, sample_rate, encoding)

    def run_monitor_task(
        self, admission: Admission, task: AnalysisTask, check_key: Callable[[], object]
    ) -> PartialResult:
        """Raises if the key was revoked, or the profile was deleted or replaced."""
        check_key()
        self._verifier.check_unchanged(admission.entry)
        result = self._scorers.run_function(self._policy.verify_timeout, Verifier.run_task, admission.entry, task)
        return cast(PartialResult, result)

    def record_monitor_result(self, admission: Admission, result: MonitorResult | RefusalError) -> None:
        """Audit the end of monitoring. A speaker change is not a failed attempt, so it does not count toward a lock."""
        if isinstance(result, RefusalError):
            outcome, reason = "refused", result.code
        else:
            outcome, reason = "reject" if result.changed else "done", result.reason
            self._metrics.decisions.labels("monitor", outcome).inc()
        event = Event.from_actor(admission.actor, "monitor", admission.entry.metadata.id, outcome)
        self._store.audit.record_event(event._replace(code=result.code, reason=reason))

    def check_enrollment(self, actor: Actor, options: EnrollmentOptions) -> None:
        """Raise for an enrollment that must fail, before any audio is received."""
        if actor.role != "admin":
            raise RefusalError(403, "forbidden", "this operation requires an admin key")
        validate_speech_seconds(options.speech_seconds)
        name = normalize_name(options.speaker)
        check_enrollable(self._store, name, **options.model_dump(include={"add", "replace", "consent", "consent_time"}))
        if options.add:
            self._store.read_entry(name)  # as for POST /recordings, a mistyped name must not create a profile

    def measure_speech(self, task: SpeechDetectionTask) -> PartialResult:
        return self._scorers.run_function(self._policy.verify_timeout, _measure_speech, task)


def _measure_speech(verifier: Verifier, task: SpeechDetectionTask) -> PartialResult:
    return task.measure_speech(verifier.store.get_enrollment_model() or _load_small_model())


@functools.cache
def _load_small_model() -> Model:
    """Every model detects speech with this one's encoder, so a scorer of an empty store downloads nothing."""
    return Model.load(SMALL)
