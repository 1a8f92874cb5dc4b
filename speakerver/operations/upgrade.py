"""Re-enroll speakers on another model, keeping their ids."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from speakerver import parallel
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.enrollment.builder import build_profile
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest, SourceProfile
from speakerver.errors import DamagedProfileError, OptedOutError, UnknownSpeakerError
from speakerver.models.model import Model
from speakerver.models.names import build_profile_key
from speakerver.operations.arguments import normalize_speaker_names, normalize_watchlist
from speakerver.operations.enrollment import Enrolment, summarize_outcome, summarize_profile
from speakerver.operations.model_selection import Source, find_upgrade_target
from speakerver.store.profiles import StaleProfileError, Store


def upgrade_speakers(
    store: Store,
    speakers: Mapping[str, Sequence[Clip]],
    model: Model | Source | None,
    encoder: Source | None,
    *,
    force: bool,
    channel: int | None,
    watchlist: str | None = None,
) -> Iterator[Enrolment]:
    """Yield the result of each of `speakers`. Those already on the model are skipped, so a run can be resumed."""
    watchlist = normalize_watchlist(watchlist)
    if watchlist is None and not store.list_entries(limit=1):
        raise UnknownSpeakerError(f"no speaker is enrolled in {store}")
    target, speakers = find_upgrade_target(store, model, encoder), normalize_speaker_names(speakers)
    pending: dict[str, tuple[EnrollmentRequest, bytes]] = {}  # with the revision that each may overwrite
    early_results: dict[str, Enrolment] = {}

    def prepare_request(name: str) -> EnrollmentRequest | None:
        try:
            metadata, info = store.read_entry(key := build_profile_key(name, watchlist))
            if metadata.model == target.hash:
                early_results[name] = summarize_profile(info, "skipped")
                return None
            source = SourceProfile(store.get_model(metadata.model), store.read_profile(key))
        except (UnknownSpeakerError, DamagedProfileError) as error:
            early_results[name] = Enrolment(name, "failed", error=str(error))
            return None
        request = EnrollmentRequest(
            name, speakers[name], options=DecodeOptions(channel=channel), source_profile=source, force=force
        )
        pending[name] = request, metadata.revision
        return request

    for name, outcome in zip(
        speakers, parallel.map_items(_run_request, target, map(prepare_request, speakers)), strict=True
    ):
        yield (
            early_results.pop(name)
            if name in early_results
            else _save_outcome(store, target, *pending.pop(name), outcome)
        )


def _save_outcome(
    store: Store, model: Model, request: EnrollmentRequest, revision: bytes, outcome: EnrollmentOutcome
) -> Enrolment:
    try:
        if outcome.profile and request.source_profile:
            old = request.source_profile.profile.info
            info = replace(outcome.profile.info, name=old.name, consent=old.consent, watchlist=old.watchlist)
            store.save_profiles(model, [(replace(outcome.profile, info=info), revision)], set_enrollment_model=True)
    except OptedOutError as opted_out:
        return Enrolment(request.name, "failed", error=str(opted_out))
    except StaleProfileError:
        error = (
            f"the profile of {request.name!r} changed during the upgrade and was not replaced; run the upgrade again"
        )
        return Enrolment(request.name, "failed", error=error)
    return summarize_outcome(request, outcome)


def _run_request(model: Model, request: EnrollmentRequest | None) -> EnrollmentOutcome:
    return build_profile(model, request) if request else EnrollmentOutcome()
