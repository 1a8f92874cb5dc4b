"""The WebSockets /stream and /stream/enroll. Each receives a request and audio, and sends progress and a result."""

import asyncio
import json
import time
from collections.abc import Callable, Coroutine
from dataclasses import asdict
from typing import Any

import pydantic
from starlette.websockets import WebSocket, WebSocketDisconnect, WebSocketState

from speakerver.service.auth import authenticate_key, get_service
from speakerver.service.fields import parse_json_fields, validate_fields
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.problems import log_error
from speakerver.service.runtime import VerificationService
from speakerver.service.schemas import VerifyResponse
from speakerver.service.streams.claims import StreamRequest, verify_stream
from speakerver.service.streams.enrollment import EnrollmentStreamRequest, enroll_stream
from speakerver.service.streams.handshake import SUBPROTOCOL
from speakerver.service.streams.results import StreamResult, get_result_type
from speakerver.service.streams.session import StreamSession
from speakerver.store.audit import Actor

_SEND_TIMEOUT = 5  # seconds, for a client that has stopped reading


async def handle_stream(socket: WebSocket) -> None:
    await _run_stream(socket, "stream", StreamRequest, verify_stream)


async def handle_enrollment_stream(socket: WebSocket) -> None:
    await _run_stream(socket, "enroll_stream", EnrollmentStreamRequest, enroll_stream)


async def _run_stream[Request: pydantic.BaseModel](
    socket: WebSocket,
    operation: str,
    schema: type[Request],
    run_operation: Callable[
        [VerificationService, StreamSession, Request, Callable[[], Actor]], Coroutine[Any, Any, StreamResult]
    ],
) -> None:
    """Run one stream. It is counted and logged with the HTTP status that an upload would get."""
    service, start_time = get_service(socket), time.perf_counter()
    session, queue = WebSocketSession(socket, service.policy), service.queues.stream
    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)
    try:
        queue.check_capacity("queued")
        with queue.reserve_capacity("open"), service.metrics.open_streams.track_inprogress():
            request = await session.receive_request(schema)
            # Without a task of its own, every frame would resume the coroutines of all the app's middleware.
            response = await asyncio.create_task(
                run_operation(service, session, request, lambda: authenticate_key(socket, socket.state.key))
            )
        status, final_message = 200, {"type": get_result_type(response), **asdict(response)}
    except Exception as error:
        refusal = log_error(socket, error)
        status, final_message = refusal.status, {"type": "error", "error": refusal.code, "detail": str(refusal)}
        if retry_after := (refusal.headers or {}).get("Retry-After"):
            final_message["retry_after"] = int(retry_after)
    socket.state.log_fields["status"] = status
    service.metrics.count_request(operation, status, time.perf_counter() - start_time)
    await session.send_message(final_message, close_code=1000 if status == 200 else 4000 + status)


class WebSocketSession(StreamSession):
    def __init__(self, socket: WebSocket, policy: Policy) -> None:
        super().__init__(policy)
        self._socket, self._is_connected = socket, True

    async def receive_request[Request: pydantic.BaseModel](self, schema: type[Request]) -> Request:
        async with self._enforce_timeouts():
            message = await receive_message(self._socket, self._policy)
        if isinstance(message, bytes):
            raise RefusalError(400, "bad-request", "the first message must be text: a JSON object with the claim")
        return validate_fields(schema, parse_json_fields(message, "the first message"))

    async def send_acceptance(self, response: VerifyResponse) -> None:
        await self.send_message({"type": get_result_type(response), **asdict(response)})

    async def send_progress(self, speech_seconds: float) -> None:
        await self.send_message({"type": "progress", "speech_seconds": speech_seconds})

    async def send_message(self, message: dict[str, Any], close_code: int | None = None) -> None:
        """Send `message`, unless the client has disconnected. With `close_code`, then close the socket."""
        if not self._is_connected or self._socket.client_state == WebSocketState.DISCONNECTED:
            return
        try:
            async with asyncio.timeout(_SEND_TIMEOUT):
                await self._socket.send_text(json.dumps(message))
                if close_code:
                    await self._socket.close(close_code)
        except WebSocketDisconnect, RuntimeError, TimeoutError:  # RuntimeError: the server has closed the socket
            self._is_connected = False

    async def _receive_frame(self) -> bytes | None:
        if isinstance(message := await receive_message(self._socket, self._policy), bytes):
            return message
        if message != "end":
            raise RefusalError(400, "bad-request", "audio must be sent in binary messages; the only text one is 'end'")
        return None


async def receive_message(socket: WebSocket, policy: Policy) -> bytes | str:
    event = await socket.receive()
    if event["type"] == "websocket.disconnect":
        raise RefusalError(499, "hung-up", "the client disconnected")
    message = event["text"] if event.get("bytes") is None else event["bytes"]
    if len(message) > (max_bytes := policy.max_frame_bytes):
        raise RefusalError(413, "too-large", f"a message is larger than the limit of {max_bytes >> 10} KiB")
    return message
