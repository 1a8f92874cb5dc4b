"""Conversion of exceptions to error responses."""

import traceback
from dataclasses import asdict

from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, HTTPConnection

from speakerver import errors
from speakerver.errors import OptedOutError
from speakerver.service.policy import RefusalError
from speakerver.service.schemas import Problem
from speakerver.service.workers import WorkerLostError

_RETRY_HEADERS = {"Retry-After": "1"}
_UNAVAILABLE_MESSAGE = "the service cannot process the request; its log has the cause"


def build_error_response(connection: HTTPConnection, error: Exception) -> JSONResponse:
    refusal = log_error(connection, error)
    return JSONResponse(asdict(Problem(refusal.code, str(refusal))), refusal.status, refusal.headers)


def log_error(connection: HTTPConnection, error: Exception) -> RefusalError:
    return record_error(connection.state.log_fields, error)


def record_error(log_fields: dict[str, object], error: Exception) -> RefusalError:
    """Add `error` to the fields of a log line, and return the refusal for the client."""
    refusal = to_refusal(error)
    if refusal is not error and refusal.code == "unavailable":
        log_fields["cause"] = str(error) if isinstance(error, errors.SpeakerverError) else _format_traceback(error)
    log_fields["error"] = refusal.code
    return refusal


def to_refusal(error: Exception) -> RefusalError:
    match error:
        case RefusalError():
            return error
        case HTTPException():
            return RefusalError(error.status_code, "bad-request", error.detail, dict(error.headers or {}))
        case ClientDisconnect():
            return RefusalError(400, "bad-request", "the client disconnected during the upload")
        case WorkerLostError():
            return RefusalError(503, "worker-lost", f"{error}; try again", _RETRY_HEADERS)
        # The library's messages for these five contain the speaker's name, the store's path or Python parameters.
        case errors.DamagedProfileError():
            return RefusalError(503, "damaged-profile", "the speaker's profile is damaged; delete it and enroll again")
        case errors.SpeakerChangedError():
            return RefusalError(409, "speaker-changed", "the speaker was deleted or replaced during the request")
        case errors.UnknownSpeakerError():
            return RefusalError(404, "unknown-speaker", "no such speaker is enrolled")
        case errors.SpeakerExistsError():
            message = "this name is already enrolled; use `replace`, or add audio with POST /recordings"
            return RefusalError(409, "speaker-exists", message)
        case OptedOutError():
            return RefusalError(409, "opted-out", "this speaker has opted out; DELETE /opt-outs lifts that")
        case errors.LimitError():
            return RefusalError(413, "too-large", str(error))
        case errors.AudioError():
            return RefusalError(422, "bad-audio", str(error))
        case errors.InputError():  # `texts` is the only Python parameter whose request field has another name
            return RefusalError(422, "bad-input", str(error).replace("`texts`", "`text`"))
        case errors.SpeakerverError():
            return RefusalError(503, "unavailable", _UNAVAILABLE_MESSAGE, _RETRY_HEADERS)
    return RefusalError(500, "unavailable", _UNAVAILABLE_MESSAGE)


def _format_traceback(error: Exception) -> str:
    """Return the traceback and type of `error` without its message, which may contain request data."""
    return "".join([*traceback.format_tb(error.__traceback__), *getattr(error, "__notes__", ()), type(error).__name__])
