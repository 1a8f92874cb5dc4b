"""The HTTP interface. The endpoints' docstrings appear on the OpenAPI page.

A route's `name` is its operation id there, and its label in the log and the metrics. A speaker's name is a field and
never part of the path, where "a/b" or ".." would be altered.
"""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Form, Query, Request, Response, UploadFile
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from speakerver.operations.enrollment import Enrolment
from speakerver.results import Identification
from speakerver.service import admin_routes, fraud_routes
from speakerver.service.auth import (
    AdminRoute,
    AdminScoringRoute,
    AuthenticatedRoute,
    EnrollmentRoute,
    ScoringRoute,
    get_service,
)
from speakerver.service.claims import ClaimRequest, build_decision_event
from speakerver.service.policy import RefusalError
from speakerver.service.route_fields import (
    Channel,
    ConsentReference,
    ConsentTime,
    Far,
    Force,
    Name,
    Recording,
    Recordings,
    Texts,
    create_router,
    read_upload,
)
from speakerver.service.schemas import AttemptStatus, Challenge, Speaker, VerifyResponse
from speakerver.store.watchlist_hits import record_hit

public_router = APIRouter(tags=["No key"])
verify_router, default_router, enrollment_router, admin_router, identify_router = map(
    create_router, (ScoringRoute, AuthenticatedRoute, EnrollmentRoute, AdminRoute, AdminScoringRoute)
)
ROUTERS = (
    verify_router,
    default_router,
    enrollment_router,
    admin_router,
    identify_router,
    admin_routes.router,
    *fraud_routes.ROUTERS,
    public_router,
)


@public_router.get("/health", name="health")
async def check_health(request: Request) -> dict[str, str]:
    """Return 200 if the store is readable, the audit log is writable, and a worker responds."""
    service, state = get_service(request), request.app.state
    # This endpoint is unauthenticated, so concurrent requests share one check.
    if state.health_check is None or state.health_check.done():
        state.health_check = asyncio.ensure_future(asyncio.to_thread(service.check_health))
        state.health_check.add_done_callback(lambda check: check.cancelled() or check.exception())
    check = state.health_check
    if not (await asyncio.wait([check], timeout=service.policy.health_timeout))[0]:
        raise RefusalError(503, "unavailable", "the store or a worker does not respond")
    check.result()
    return {"status": "ok"}


@default_router.post("/challenges", name="challenge", status_code=201)
def issue_challenge(request: Request, speaker: Name) -> Challenge:
    """Issue random digits for `speaker` to say. The challenge is valid for one attempt, until it expires."""
    return get_service(request).claims.issue_challenge(request.state.actor, speaker)


@default_router.get("/attempts", name="attempts")
def get_attempt_status(request: Request, speaker: str) -> AttemptStatus:
    """Return how many attempts of `speaker` may still fail, and the remaining duration of their lockout."""
    return get_service(request).claims.get_attempt_status(request.state.actor, speaker)


@verify_router.post("/verify", name="verify")
def verify_speaker(
    request: Request,
    speaker: Name,
    audio: Recording,
    challenge: Annotated[str | None, Form(description="Required if the speaker enrolled with digit strings.")] = None,
    far: Far = None,
    channel: Channel = None,
) -> VerifyResponse:
    """Verify that `audio` is `speaker` saying the challenge's digits. A rejection is also a 200: read `decision`.

    With an `Idempotency-Key` header, an identical request gets the same response for one minute.
    """
    arrival_time, idempotency_key = request.state.arrival_time, request.headers.get("Idempotency-Key")
    claim = ClaimRequest(speaker, read_upload(audio), arrival_time, challenge, far, channel, idempotency_key)
    return get_service(request).claims.verify_upload(request.state.actor, claim)


@default_router.get("/stream", name="stream", status_code=101)
def require_upgrade(request: Request) -> None:
    """A WebSocket that verifies live audio, under the rules of /verify. It cannot be tried on this page.

    Send a JSON object with `speaker`, `sample_rate` and optionally `challenge`, `encoding` (s16le, mulaw or alaw) and
    `far`; then the audio, in binary messages; and the text `end` after the last one. The service sends messages of the
    `type` `progress`, and finally one of the `type` `verdict` or `error`. With `monitor` set to true, an accepted
    stream continues until the speaker changes or the audio ends; its last message is then `monitor` or `error`.
    """
    raise RefusalError(426, "bad-request", "this is a WebSocket; a proxy must forward the Upgrade header")


@admin_router.get("/stream/enroll", name="enroll_stream", status_code=101)
def require_enrollment_upgrade(request: Request) -> None:
    """A WebSocket that enrolls a speaker from live audio. It cannot be tried on this page.

    It works as /stream does. The first message has `sample_rate`, optionally `encoding`, and the fields of
    POST /calls/enroll except `call_id`. The last message has the `type` `enrollment` or `error`.
    """
    require_upgrade(request)


@default_router.get("/key", name="key")
def describe_key(request: Request) -> dict[str, str]:
    """Return the role and the name of the request's key."""
    return {"role": request.state.actor.role, "name": request.state.actor.key_name}


@default_router.get("/metrics", name="metrics", response_class=Response)
def get_metrics(request: Request) -> Response:
    """Return counters and latencies in the Prometheus text format."""
    return Response(generate_latest(get_service(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


@enrollment_router.post("/speakers", name="enroll", status_code=201)
def enroll_speaker(
    request: Request,
    speaker: Name,
    audio: Recordings,
    text: Texts = None,
    replace: Annotated[bool, Form(description="Replace an existing profile. A lockout remains.")] = False,
    allow_voice_only: Annotated[
        bool, Form(description="With `replace` and no `text`: let a speaker who needs a challenge become voice-only.")
    ] = False,
    force: Force = False,
    channel: Channel = None,
    consent: ConsentReference = None,
    consent_time: ConsentTime = None,
) -> Enrolment:
    """Enroll a new speaker. With `text`, they can be verified only by challenge.

    A voice that is already enrolled, or is on a watchlist, is enrolled too: read `duplicate_of` and `watchlist_match`.
    """
    return _enroll_uploads(
        request,
        speaker,
        audio,
        consent=consent,
        consent_time=consent_time,
        texts=text,
        replace=replace,
        allow_voice_only=allow_voice_only,
        force=force,
        channel=channel,
    )


@enrollment_router.post("/recordings")
def add_audio(
    request: Request,
    speaker: Name,
    audio: Recordings,
    text: Texts = None,
    force: Force = False,
    channel: Channel = None,
    consent: ConsentReference = None,
    consent_time: ConsentTime = None,
) -> Enrolment:
    """Add recordings to an enrolled speaker."""
    return _enroll_uploads(
        request,
        speaker,
        audio,
        texts=text,
        add=True,
        force=force,
        channel=channel,
        consent=consent,
        consent_time=consent_time,
    )


def _enroll_uploads(request: Request, speaker: str, audio: list[UploadFile], **options: Any) -> Enrolment:
    admin = get_service(request).admin
    return admin.enroll_speaker(request.state.actor, speaker, [*map(read_upload, audio)], **options)


@admin_router.get("/speakers")
def list_speakers(
    request: Request,
    speaker: Annotated[str | None, Query(description="Only this speaker.")] = None,
    limit: Annotated[int | None, Query(ge=1, le=10_000, description="The page size.")] = None,
    after: Annotated[int | None, Query(ge=0, lt=1 << 62, description="The previous page's last `number`.")] = None,
) -> list[Speaker]:
    """List all speakers sorted by name or, with `limit` or `after`, one page in enrollment order."""
    return get_service(request).admin.list_speakers(speaker, after, limit)


@admin_router.delete("/speakers", name="delete", status_code=204)
def delete_speaker(request: Request, speaker: str) -> None:
    """Erase a speaker's profile and name."""
    get_service(request).admin.delete_speaker(request.state.actor, speaker)


@admin_router.delete("/locks", name="unlock", status_code=204)
def unlock_speaker(request: Request, speaker: str) -> None:
    """End a speaker's lockout."""
    get_service(request).admin.unlock_speaker(request.state.actor, speaker)


@identify_router.post("/identify", name="identify")
def identify_speaker(
    request: Request, audio: Recording, far: Far = None, top: Annotated[int, Form(ge=1)] = 5, channel: Channel = None
) -> Identification:
    """Rank the enrolled speakers by voice. This has no challenge and no lockout: do not use it for authentication."""
    service, actor = get_service(request), request.state.actor
    result = service.admin.identify_speaker(actor, read_upload(audio), far, top, channel)
    if result.watchlist_match:
        record_hit(service.store, build_decision_event(actor, "identify", None, result, None), result.watchlist_match)
    return result
