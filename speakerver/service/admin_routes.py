"""The HTTP routes for the audit log and the API keys. The endpoints' docstrings appear on the OpenAPI page."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Form, Query, Request

from speakerver.operations import audit
from speakerver.operations.audit import AuditEntry, Outcome
from speakerver.service.auth import AdminRoute, get_service
from speakerver.service.route_fields import Time, create_router
from speakerver.store.keys import ApiKeyInfo, Role

router = create_router(AdminRoute)


@dataclass(frozen=True)
class CreatedKey:
    """Only the hash of `key` is stored, so it cannot be shown again."""

    name: str
    role: Role
    key: str


@router.get("/audit", name="audit_log")
def list_audit_entries(
    request: Request,
    limit: Annotated[int, Query(ge=1, le=audit.MAX_LIMIT)] = audit.DEFAULT_LIMIT,
    before: Annotated[int | None, Query(description="Only entries with a lower number.")] = None,
    speaker: Annotated[str | None, Query(description="Only this speaker's entries.")] = None,
    since: Time = None,
    until: Time = None,
    action: Annotated[str | None, Query(description="Such as verify, enroll or unlock.")] = None,
    outcome: Outcome | None = None,
    code: Annotated[str | None, Query(description="Such as voice-mismatch or locked.")] = None,
    key_name: Annotated[str | None, Query(description="Only requests with this API key.")] = None,
) -> list[AuditEntry]:
    """List decisions, refusals and changes, newest first."""
    return audit.list_audit_entries(
        get_service(request).store,
        speaker,
        action=action,
        outcome=outcome,
        code=code,
        key_name=key_name,
        since=since,
        until=until,
        limit=limit,
        before=before,
    )


@router.get("/keys")
def list_keys(request: Request) -> list[ApiKeyInfo]:
    """List the names and roles of the API keys."""
    return get_service(request).store.keys.list_keys()


@router.post("/keys", status_code=201)
def create_key(
    request: Request,
    name: Annotated[str, Form(description="1 to 64 letters, digits or . @ _ -")],
    role: Annotated[Role, Form()] = "verify",
) -> CreatedKey:
    """Create an API key. This response is the only one that contains it."""
    return CreatedKey(name, role, get_service(request).admin.create_key(request.state.actor, name, role))


@router.delete("/keys", status_code=204)
def revoke_key(request: Request, name: str) -> None:
    """Revoke an API key, with immediate effect. The last admin key is refused with `last-admin-key`."""
    get_service(request).admin.revoke_key(request.state.actor, name)
