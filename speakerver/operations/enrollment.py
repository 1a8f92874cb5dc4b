"""Enroll speakers into a store, handling name conflicts and concurrent writers."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from speakerver import parallel
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.enrollment.builder import MIN_SECONDS, build_profile
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest
from speakerver.errors import (
    AudioError,
    InputError,
    OptedOutError,
    SpeakerChangedError,
    SpeakerExistsError,
    SpeakerverError,
)
from speakerver.models.model import Model
from speakerver.models.names import build_profile_key, format_profile_key
from speakerver.models.profile import Consent, Profile, SpeakerInfo
from speakerver.operations.arguments import align_texts, index_texts_by_clip, normalize_speaker_names
from speakerver.operations.duplicates import DuplicateDetector
from speakerver.operations.profile_cache import create_changed_error
from speakerver.results import WatchlistMatch
from speakerver.store.profiles import StaleProfileError, Store
from speakerver.store.replacement import check_voice_only_replacement

type ConflictPolicy = Literal["refuse", "add", "replace", "resume"]


@dataclass(frozen=True)
class Enrolment:
    """The result of enrolling one speaker.

    Attributes:
        speaker: The normalized name.
        status: "enrolled", "failed", or "skipped" if the speaker was already enrolled.
        speech_seconds: The duration of speech in the whole profile.
        enough: Whether `speech_seconds` reaches the recommended 8 s.
        recordings: The number of recordings in the whole profile.
        missing_digits: The digits that are not enrolled yet, or None if no digit string was ever enrolled.
        unreadable: A message for each file that could not be decoded.
        left_out: A message for each file that has no speech, is a duplicate, has another speaker, or does not match
            its text.
        error: The reason if `status` is "failed", and otherwise None.
        duplicate_of: The other speakers who have this voice, best match first. The enrollment succeeds regardless.
        watchlist_match: The watchlist entry that has this speaker's voice, if any.
    """

    speaker: str
    status: Literal["enrolled", "skipped", "failed"]
    speech_seconds: float = 0.0
    enough: bool = False
    recordings: int = 0
    missing_digits: str | None = None
    unreadable: list[str] = field(default_factory=list)
    left_out: list[str] = field(default_factory=list)
    error: str | None = None
    duplicate_of: list[str] = field(default_factory=list)
    watchlist_match: WatchlistMatch | None = None


@dataclass(frozen=True)
class EnrollmentContext:
    """What all the enrollments of one run share, apart from their training."""

    watchlist: str | None = None  # if set, the profiles are its entries
    consent: Consent | None = None
    duplicate_detector: DuplicateDetector | None = None

    def build_key(self, request: EnrollmentRequest) -> str:
        return build_profile_key(request.name, self.watchlist)

    def annotate_profile(self, profile: Profile) -> Profile:
        """Return `profile` with the watchlist and the consent. Without a new consent, that of `profile` remains."""
        info = dataclasses.replace(profile.info, watchlist=self.watchlist, consent=self.consent or profile.info.consent)
        return dataclasses.replace(profile, info=info)


_DEFAULT_CONTEXT = EnrollmentContext()


@dataclass(frozen=True)
class _Job:
    request: EnrollmentRequest  # with `previous` filled in
    revision: bytes | None  # the revision that the job may overwrite
    model: Model | None  # of `request.previous`, since the features of two models cannot be mixed
    is_stale: bool  # the profile to add to has been deleted or replaced
    error: InputError | None = None  # the reason why `revision` must not be overwritten, or the name is blocked


def select_conflict_policy(**flags: bool) -> ConflictPolicy:
    choices: list[ConflictPolicy] = [choice for choice in ("add", "replace", "resume") if flags.get(choice)]
    if len(choices) > 1:
        raise InputError(f"{' and '.join(f'`{choice}`' for choice in choices)} are mutually exclusive")
    return choices[0] if choices else "refuse"


def create_requests(
    speakers: Mapping[str, Sequence[Clip]],
    transcripts: Mapping[Clip, str] | None = None,
    *,
    channel: int | None = None,
    auto: bool = False,
    force: bool = False,
    allow_voice_only: bool = False,
) -> list[EnrollmentRequest]:
    texts, options = None if transcripts is None else index_texts_by_clip(transcripts), DecodeOptions(channel=channel)
    return [
        EnrollmentRequest(
            name, clips, align_texts(clips, texts), options, auto=auto, force=force, allow_voice_only=allow_voice_only
        )
        for name, clips in normalize_speaker_names(speakers).items()
    ]


def enroll_speaker(
    store: Store,
    model: Model,
    request: EnrollmentRequest,
    policy: ConflictPolicy,
    context: EnrollmentContext = _DEFAULT_CONTEXT,
) -> Enrolment:
    """Enroll one speaker. Unlike `enroll_batch`, this raises the error of a failed enrollment."""
    _check_names_available(store, [context.build_key(request)], policy)
    job = _prepare_job(store, request, policy, context, None)
    with parallel.limit_blas_threads():
        job, outcome = _save_outcome(store, model, job, _run_job(model, job), policy, context)
        if outcome.profile is None:
            raise _create_failure_error(request, outcome)
        return _summarize_job(model, job, outcome, context)


def enroll_batch(
    store: Store,
    model: Model,
    requests: Sequence[EnrollmentRequest],
    policy: ConflictPolicy,
    scheduler: str | None,
    context: EnrollmentContext = _DEFAULT_CONTEXT,
) -> Iterator[Enrolment]:
    """Yield the result of each of `requests`. Profiles are saved one by one, so an interrupted run can resume."""
    keys = {request.name: context.build_key(request) for request in requests}
    _check_names_available(store, list(keys.values()), policy)
    skipped_names = {name for name, key in keys.items() if policy == "resume" and store.find_revision(key)}
    expected_ids = {
        name: metadata.id for name, key in keys.items() if policy == "add" and (metadata := store.find_metadata(key))
    }
    pending = {}

    def generate_jobs() -> Iterator[_Job]:
        for request in requests:
            if request.name not in skipped_names:
                pending[request.name] = _prepare_job(store, request, policy, context, expected_ids.get(request.name))
                yield pending[request.name]

    outcomes = parallel.map_items(_run_job, model, generate_jobs(), scheduler=scheduler)
    for request in requests:
        if request.name in skipped_names:
            yield summarize_profile(store.read_info(keys[request.name]), "skipped")
        else:
            outcome = next(outcomes)
            try:
                job, outcome = _save_outcome(store, model, pending.pop(request.name), outcome, policy, context)
                result = _summarize_job(model, job, outcome, context)
            except (SpeakerChangedError, OptedOutError) as error:
                result = Enrolment(request.name, "failed", error=str(error))
            yield result


def _check_names_available(store: Store, keys: list[str], policy: ConflictPolicy) -> None:
    existing = [key for key in keys if policy == "refuse" and store.find_revision(key)]
    if existing:
        label = format_profile_key(existing[0], quote=True)
        subject = f"{label} is" if len(existing) == 1 else f"{label} and {len(existing) - 1} more are"
        resume_hint = ", `resume` to skip them," if len(keys) > 1 else ""
        raise SpeakerExistsError(
            f"{subject} already enrolled; use `add` to add audio{resume_hint} or `replace` to overwrite"
        )


def _prepare_job(
    store: Store,
    request: EnrollmentRequest,
    policy: ConflictPolicy,
    context: EnrollmentContext,
    expected_id: str | None,
) -> _Job:
    """Return the job for the store's current state. `expected_id` is the profile's id when the addition began."""
    if context.watchlist is None and store.find_opt_out_time(request.name):  # the audio must not even be processed
        return _Job(request, None, model=None, is_stale=False, error=OptedOutError.from_name(request.name))
    key = context.build_key(request)
    revision = store.find_revision(key) if policy in ("add", "replace") else None
    if revision and policy == "replace" and request.texts is None and not request.allow_voice_only:
        try:
            check_voice_only_replacement(store, key)
        except InputError as error:
            return _Job(request, revision, model=None, is_stale=False, error=error)
    previous = store.read_profile(key) if revision and policy == "add" else None
    is_stale = expected_id not in (None, previous and previous.info.id)
    model = store.get_model(previous.info.model_hash) if previous else None
    return _Job(dataclasses.replace(request, previous=previous), revision, model, is_stale)


def _run_job(model: Model, job: _Job) -> EnrollmentOutcome:
    if job.is_stale or job.error:
        return EnrollmentOutcome(error=job.error)
    return build_profile(job.model or model, job.request)


def _save_outcome(
    store: Store,
    model: Model,
    job: _Job,
    outcome: EnrollmentOutcome,
    policy: ConflictPolicy,
    context: EnrollmentContext,
) -> tuple[_Job, EnrollmentOutcome]:
    """Save the profile of `outcome`. Return the job and the outcome of the last attempt."""
    while outcome.profile:
        try:
            outcome.profile = context.annotate_profile(outcome.profile)
            store.save_profiles(job.model or model, [(outcome.profile, job.revision)])
            break
        except StaleProfileError:
            # A concurrent write changed the profile. Retry from the new revision, so that neither update is lost.
            request = job.request
            _check_names_available(store, [context.build_key(request)], "refuse" if policy == "resume" else policy)
            job = _prepare_job(store, request, policy, context, request.previous.info.id if request.previous else None)
            if policy == "add" or job.error:
                outcome = _run_job(model, job)
    if job.is_stale:
        raise create_changed_error(job.request.name)
    return job, outcome


def _summarize_job(model: Model, job: _Job, outcome: EnrollmentOutcome, context: EnrollmentContext) -> Enrolment:
    result = summarize_outcome(job.request, outcome)
    if outcome.profile is None or context.duplicate_detector is None:
        return result
    names, match = context.duplicate_detector.find_matches(job.model or model, outcome.profile)
    return dataclasses.replace(result, duplicate_of=names, watchlist_match=match)


def _create_failure_error(request: EnrollmentRequest, outcome: EnrollmentOutcome) -> SpeakerverError:
    if outcome.error:
        return outcome.error
    if not request.recordings:
        return InputError(f"{request.name!r} has no recordings")
    if len(outcome.unreadable) == len(request.recordings):
        return outcome.unreadable[0]
    cause = outcome.left_out[0] if outcome.left_out else f"at least {MIN_SECONDS:g} s is needed"
    return AudioError(f"not enough usable speech to enroll {request.name!r} ({cause})")


def summarize_profile(info: SpeakerInfo, status: Literal["enrolled", "skipped"]) -> Enrolment:
    return Enrolment(info.name, status, info.speech_seconds, info.enough, info.recordings, info.missing_digits)


def summarize_outcome(request: EnrollmentRequest, outcome: EnrollmentOutcome) -> Enrolment:
    if outcome.profile:
        result = summarize_profile(outcome.profile.info, "enrolled")
    else:
        result = Enrolment(request.name, "failed", error=str(_create_failure_error(request, outcome)))
    return dataclasses.replace(result, unreadable=list(map(str, outcome.unreadable)), left_out=outcome.left_out)
