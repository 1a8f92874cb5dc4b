"""The rules for registering a call, starting it, and reading its result. Every method blocks."""

import re
import secrets
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import pydantic

from speakerver.operations.enrollment import Enrolment
from speakerver.service.claims import ClaimProcessor, ClaimRequest
from speakerver.service.live import EnrollmentOptions, LiveOperations
from speakerver.service.policy import RefusalError
from speakerver.service.schemas import Problem, VerifyResponse
from speakerver.store.audit import Actor
from speakerver.store.calls import CallRow, Calls
from speakerver.store.codec import hash_api_key
from speakerver.store.profiles import Store
from speakerver.streaming.monitor import MonitorResult

CONNECT_TIMEOUT = 300  # seconds from the registration to the stream
RESULT_TTL = 3600  # seconds from the end of the stream
HEARTBEAT_INTERVAL = 15  # seconds between two updates of an active call
_HEARTBEAT_TIMEOUT = 4 * HEARTBEAT_INTERVAL

CALL_SID_PATTERN = re.compile("CA[0-9a-f]{32}")
_UUID_PATTERN = re.compile("[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}")

type Action = Literal["verify", "enroll"]
type Status = Literal["pending", "active", "monitoring", "done", "failed", "expired"]


@dataclass(frozen=True)
class Call:
    """A registered call. The caller is verified only if `verdict.decision` is "accept" and `monitor` has no change.

    `status` is "pending" until the stream connects, and "expired" if it did not in time. It is then "active", after an
    acceptance possibly "monitoring", and finally "done", or "failed" with an `error`.
    """

    call_id: str
    action: Action
    status: Status
    verdict: VerifyResponse | None = None
    monitor: MonitorResult | None = None
    enrollment: Enrolment | None = None
    error: Problem | None = None


CALL_ADAPTER = pydantic.TypeAdapter(Call)


class CallRegistry:
    """A row's `record` has the `action`, its `request`, the `request_id`, the `speaker_id`, and the `results`."""

    def __init__(
        self, store: Store, claims: ClaimProcessor, live: LiveOperations, clock: Callable[[], float] = time.time
    ) -> None:
        self._store, self._calls, self._claims, self._live, self._clock = store, Calls(store.state), claims, live, clock

    def register_claim(self, actor: Actor, key: str, call_id: str | None, claim: ClaimRequest, monitor: bool) -> Call:
        call_id, entry = _normalize_call_id(call_id or str(uuid.uuid4())), self._claims.check_claim(actor, claim)
        request = {"speaker": claim.speaker, "challenge": claim.challenge, "far": claim.far, "monitor": monitor}
        return self._add_call(actor, key, call_id, action="verify", request=request, speaker_id=entry.metadata.id)

    def register_enrollment(self, actor: Actor, key: str, call_id: str | None, options: EnrollmentOptions) -> Call:
        call_id = _normalize_call_id(call_id or str(uuid.uuid4()))
        self._live.check_enrollment(actor, options)
        request = options.model_dump(mode="json")
        return self._add_call(actor, key, call_id, action="enroll", request=request, speaker_id=None)

    def read_call(self, actor: Actor, key: str, call_id: str) -> Call:
        """Only the registering key and admin keys may read a call. The result of a deleted speaker is unreadable."""
        row = self._calls.find_call(_normalize_call_id(call_id))
        if (
            row is None
            or row.deadline + RESULT_TTL < self._clock()
            or (actor.role != "admin" and row.key_hash != hash_api_key(key))
            or ((speaker_id := row.record["speaker_id"]) and not self._store.resolve_names([speaker_id]))
        ):
            raise RefusalError(404, "unknown-call", "this key has registered no such call, or its result has expired")
        return self.describe_call(row)

    def describe_call(self, row: CallRow) -> Call:
        results, is_overdue = dict(row.record["results"]), row.deadline <= self._clock()
        status: Status
        if row.state == "pending":
            status = "expired" if is_overdue else "pending"
        elif row.state == "ended":
            status = "failed" if "error" in results else "done"
        elif is_overdue:
            status = "failed"
            results["error"] = {"error": "unavailable", "detail": "the instance that had this call has stopped"}
        else:
            status = "monitoring" if "verdict" in results else "active"
        fields = {"call_id": row.call_id, "action": row.record["action"], "status": status, **results}
        return CALL_ADAPTER.validate_python(fields)

    def start_call(self, call_id: str) -> CallRow:
        """Mark a pending call as active. Each registration admits one stream, across all instances."""
        row, now = self._calls.find_call(call_id), self._clock()
        if row and row.state == "pending" and row.deadline > now:
            row = row._replace(state="active", deadline=now + _HEARTBEAT_TIMEOUT)
            if self._calls.update_call(row, "pending"):
                return row
        raise RefusalError(404, "unknown-call", "no registration is pending for this call")

    def authenticate_call(self, row: CallRow) -> Actor:
        """Return the actor that registered the call. Raises if its key has been revoked."""
        if (role_and_name := self._calls.find_key(row)) is None:
            raise RefusalError(401, "unauthorized", "the key that registered this call was revoked")
        return Actor(*role_and_name, row.record["request_id"])

    def extend_deadline(self, row: CallRow) -> None:
        self._calls.extend_deadline(row, self._clock() + _HEARTBEAT_TIMEOUT)

    def add_result(self, row: CallRow, name: str, fields: dict[str, Any], *, is_final: bool) -> CallRow:
        """Store `fields` as the result `name` of an active call, and return the updated row."""
        record = row.record | {"results": row.record["results"] | {name: fields}}
        if name == "enrollment" and (metadata := self._store.find_metadata(fields["speaker"])):
            record["speaker_id"] = metadata.id
        deadline = self._clock() + (0 if is_final else _HEARTBEAT_TIMEOUT)
        row = row._replace(state="ended" if is_final else "active", deadline=deadline, record=record)
        self._calls.update_call(row, "active")
        return row

    def delete_expired_rows(self) -> None:
        self._calls.drop_expired(self._clock() - RESULT_TTL)

    def _add_call(self, actor: Actor, key: str, call_id: str, **record: Any) -> Call:
        record |= {"request_id": actor.request_id, "results": {}}
        now = self._clock()
        row = CallRow(call_id, hash_api_key(key), secrets.token_hex(8), "pending", now + CONNECT_TIMEOUT, record)
        if not self._calls.add_call(row, now):
            raise RefusalError(409, "call-exists", "this `call_id` has an open stream, or another key registered it")
        return self.describe_call(row)


def _normalize_call_id(call_id: str) -> str:
    if _UUID_PATTERN.fullmatch(call_id):
        return call_id.lower()
    if not CALL_SID_PATTERN.fullmatch(call_id):
        message = "`call_id` must be a UUID with hyphens, or a Twilio CallSid: CA and 32 hexadecimal digits"
        raise RefusalError(422, "bad-input", message)
    return call_id
