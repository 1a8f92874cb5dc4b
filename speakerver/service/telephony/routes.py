"""The HTTP interface for calls. The endpoints' docstrings appear on the OpenAPI page."""

from typing import Annotated

from fastapi import Form, Request

from speakerver.service.auth import AdminRoute, AuthenticatedRoute, get_bearer_key, get_service
from speakerver.service.call_registry import Call
from speakerver.service.claims import ClaimRequest
from speakerver.service.live import EnrollmentOptions
from speakerver.service.route_fields import ConsentReference, ConsentTime, Far, Force, Name, create_router
from speakerver.streaming.enrollment import DEFAULT_SPEECH_SECONDS

CallId = Annotated[
    str | None, Form(description="Twilio's CallSid, or a random UUID for AudioSocket. By default a UUID is generated.")
]

default_router, admin_router = ROUTERS = create_router(AuthenticatedRoute), create_router(AdminRoute)


@default_router.post("/calls", name="register_call", status_code=201)
def register_claim(
    request: Request,
    speaker: Name,
    call_id: CallId = None,
    challenge: Annotated[str | None, Form(description="Required if the speaker enrolled with digit strings.")] = None,
    monitor: Annotated[bool, Form(description="After an acceptance, continue and report a speaker change.")] = False,
    far: Far = None,
) -> Call:
    """Register the claim that a telephone call is from `speaker`. Its stream must connect within five minutes."""
    claim = ClaimRequest(speaker, b"", request.state.arrival_time, challenge, far)
    calls = get_service(request).calls
    return calls.register_claim(request.state.actor, get_bearer_key(request), call_id, claim, monitor)


@admin_router.post("/calls/enroll", name="register_enrollment_call", status_code=201)
def register_enrollment(
    request: Request,
    speaker: Name,
    call_id: CallId = None,
    speech_seconds: Annotated[float, Form(description="The speech that ends the stream.")] = DEFAULT_SPEECH_SECONDS,
    add: Annotated[bool, Form(description="Add the speech to an existing profile.")] = False,
    replace: Annotated[bool, Form(description="Replace an existing profile. A lockout remains.")] = False,
    allow_voice_only: Annotated[
        bool, Form(description="With `replace`: let a speaker who needs a challenge become voice-only.")
    ] = False,
    force: Force = False,
    consent: ConsentReference = None,
    consent_time: ConsentTime = None,
) -> Call:
    """Register the enrollment of `speaker` from a telephone call. Its stream must connect within five minutes."""
    options = EnrollmentOptions(
        speaker=speaker,
        speech_seconds=speech_seconds,
        add=add,
        replace=replace,
        allow_voice_only=allow_voice_only,
        force=force,
        consent=consent,
        consent_time=consent_time,
    )
    return get_service(request).calls.register_enrollment(
        request.state.actor, get_bearer_key(request), call_id, options
    )


@default_router.get("/calls", name="read_call")
def read_call(request: Request, call_id: str) -> Call:
    """Return the status and the results of a call, for one hour after its end, to its key or an admin key."""
    return get_service(request).calls.read_call(request.state.actor, get_bearer_key(request), call_id)
