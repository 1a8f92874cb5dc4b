"""The HTTP routes for watchlists, consent and opt-outs. All require an admin key."""

from typing import Annotated

from fastapi import Form, Query, Request

from speakerver.errors import SpeakerExistsError, UnknownSpeakerError
from speakerver.models.names import build_profile_key
from speakerver.models.profile import normalize_name
from speakerver.operations.arguments import normalize_watchlist
from speakerver.operations.enrollment import Enrolment
from speakerver.operations.model_selection import find_outdated_models
from speakerver.service.auth import AdminRoute, EnrollmentRoute, get_service
from speakerver.service.policy import RefusalError
from speakerver.service.route_fields import Channel, Force, Name, Recordings, create_router, read_upload
from speakerver.service.schemas import ConsentStatus, OptOut, WatchlistEntry
from speakerver.store.timestamps import format_timestamp
from speakerver.store.watchlist_hits import WatchlistHit, list_hits

enrollment_router, admin_router = ROUTERS = create_router(EnrollmentRoute), create_router(AdminRoute)


@enrollment_router.post("/watchlists", status_code=201)
def add_watchlist_entry(
    request: Request,
    watchlist: Annotated[str, Form(description="The watchlist's name. Its first entry creates it.")],
    entry: Annotated[str, Form(description="The entry's name, such as a case number.")],
    audio: Recordings,
    replace: Annotated[bool, Form(description="Replace an existing entry.")] = False,
    force: Force = False,
    channel: Channel = None,
) -> Enrolment:
    """Enroll a known fraudster. `duplicate_of` lists the enrolled speakers who have this voice."""
    name, uploads = normalize_name(entry, "`entry`"), [*map(read_upload, audio)]
    try:
        return get_service(request).admin.enroll_speaker(
            request.state.actor, name, uploads, watchlist=watchlist, replace=replace, force=force, channel=channel
        )
    except SpeakerExistsError as error:
        raise RefusalError(409, "entry-exists", "the watchlist already has this entry; use `replace`") from error


@admin_router.get("/watchlists")
def list_watchlist_entries(
    request: Request, watchlist: Annotated[str | None, Query(description="Only this watchlist's entries.")] = None
) -> list[WatchlistEntry]:
    """List the entries, sorted by watchlist and name."""
    store = get_service(request).store
    outdated_hashes = find_outdated_models(store)
    return [
        WatchlistEntry(
            *(info.watchlist or "", info.name, info.id, info.speech_seconds, info.recordings, info.updated, info.model),
            needs_upgrade=info.model_hash in outdated_hashes,
        )
        for info in store.list_watchlist_entries(normalize_watchlist(watchlist))
    ]


@admin_router.delete("/watchlists", status_code=204)
def delete_watchlist_entry(request: Request, watchlist: str, entry: str) -> None:
    """Erase an entry's profile and name."""
    store = get_service(request).store
    try:
        with store.audit_changes(request.state.actor):
            store.delete_profile(build_profile_key(normalize_name(entry, "`entry`"), normalize_watchlist(watchlist)))
    except UnknownSpeakerError as error:
        raise RefusalError(404, "unknown-entry", "the watchlist has no such entry") from error


@admin_router.get("/watchlist-hits")
def list_watchlist_hits(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=10_000)] = 100,
    before: Annotated[int | None, Query(ge=1, lt=1 << 62, description="Only hits with a lower number.")] = None,
) -> list[WatchlistHit]:
    """List the requests whose voice matched a watchlist entry, newest first."""
    return list_hits(get_service(request).store, limit, before)


@admin_router.get("/consent")
def get_consent(request: Request, speaker: str) -> ConsentStatus:
    """Return the consent that is recorded for a name, and whether it has opted out."""
    store, name = get_service(request).store, normalize_name(speaker)
    try:
        info = store.read_info(name)
    except UnknownSpeakerError:
        seconds = store.find_opt_out_time(name)
        return ConsentStatus(name, False, None, None if seconds is None else format_timestamp(seconds))
    return ConsentStatus(info.name, True, info.consent, None)


@admin_router.post("/opt-outs", status_code=201)
def opt_out_speaker(request: Request, speaker: Name) -> OptOut:
    """Erase a speaker's profile, and block enrollment under the name. Only a keyed hash of the name is stored."""
    store, name = get_service(request).store, normalize_name(speaker)
    with store.audit_changes(request.state.actor):
        return OptOut(name, store.opt_out(name))


@admin_router.delete("/opt-outs", status_code=204)
def lift_opt_out(request: Request, speaker: str) -> None:
    """Allow a name to be enrolled again."""
    store = get_service(request).store
    with store.audit_changes(request.state.actor):
        if not store.lift_opt_out(normalize_name(speaker)):
            raise RefusalError(404, "not-opted-out", "this name has not opted out")
