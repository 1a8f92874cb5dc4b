"""Twilio Media Streams: a WebSocket of JSON events with base64 µ-law audio, authenticated by a signature."""

import base64
import contextlib
import hmac
import json
from typing import Any
from urllib.parse import urlsplit

from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket, WebSocketDisconnect

from speakerver.service.call_registry import CALL_SID_PATTERN
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.problems import build_error_response
from speakerver.service.streams.websocket import receive_message
from speakerver.service.telephony.calls import CallRunner, CallSession
from speakerver.service.telephony.config import SignedEndpoint

TWILIO_PATH = "/twilio"

_CALLER_TRACK = "inbound"  # the audio that Twilio receives; "outbound" has the agent and the prompts
_MEDIA_FORMAT = {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}


def compute_signatures(endpoint: SignedEndpoint) -> list[bytes]:
    """Return the valid values of X-Twilio-Signature: the base64 HMAC-SHA1 of the public URL under the auth token.

    Twilio documents that it may sign the URL without its port, and for WebSockets with a trailing slash.
    """
    url = urlsplit(endpoint.url)
    host = url.netloc.rpartition(":")[0] if url.port else url.netloc
    return [
        base64.b64encode(hmac.digest(endpoint.secret, f"wss://{netloc}{url.path.rstrip('/')}{end}".encode(), "sha1"))
        for netloc in (host, f"{host}:{url.port or 443}")
        for end in ("", "/")
    ]


class TwilioEndpoint:
    """An ASGI app for the WebSocket `TWILIO_PATH`. Without `endpoint`, it refuses every handshake."""

    name = "twilio"  # the operation in the log and the metrics

    def __init__(self, runner: CallRunner, endpoint: SignedEndpoint | None) -> None:
        self._runner, self._signatures = runner, compute_signatures(endpoint) if endpoint else []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["route"] = self
        socket, service = WebSocket(scope, receive, send), self._runner.service
        try:
            self._check_signature(socket)
        except RefusalError as error:
            service.metrics.count_request(self.name, error.status, 0)
            return await socket.send_denial_response(build_error_response(socket, error))
        await socket.accept()
        status = await self._runner.run_call(TwilioSession(socket, service.policy), self.name, socket.state.log_fields)
        with contextlib.suppress(WebSocketDisconnect, RuntimeError):  # Twilio has closed the socket
            await socket.close(1000 if status == 200 else 4000 + status)
        return None

    def _check_signature(self, socket: WebSocket) -> None:
        if not self._signatures:
            raise RefusalError(404, "bad-request", "Twilio streams are disabled; start the service with --twilio-url")
        signature = socket.headers.get("X-Twilio-Signature", "").encode()
        if not any(hmac.compare_digest(signature, expected) for expected in self._signatures):
            message = "X-Twilio-Signature is missing, or does not match the configured public URL and auth token"
            raise RefusalError(403, "bad-signature", message)


class TwilioSession(CallSession):
    def __init__(self, socket: WebSocket, policy: Policy) -> None:
        super().__init__(policy)
        self._socket = socket
        self._start: dict[str, Any] = {}

    async def receive_call_id(self) -> str:
        async with self._enforce_timeouts():
            if (event := await self._receive_event())["event"] == "connected":
                event = await self._receive_event()
        if event["event"] != "start" or not isinstance(start := event.get("start"), dict):
            raise RefusalError(400, "bad-request", "the events must begin with 'connected' and 'start'")
        if not (isinstance(call_sid := start.get("callSid"), str) and CALL_SID_PATTERN.fullmatch(call_sid)):
            raise RefusalError(400, "bad-request", "start.callSid must be CA and 32 hexadecimal digits")
        self._start = start
        return call_sid

    async def receive_audio_format(self) -> tuple[int, str]:
        media_format, tracks = self._start.get("mediaFormat"), self._start.get("tracks")
        if not (isinstance(media_format, dict) and _MEDIA_FORMAT.items() <= media_format.items()):
            raise RefusalError(422, "bad-audio", "start.mediaFormat must be audio/x-mulaw at 8000 Hz, in one channel")
        if not (isinstance(tracks, list) and _CALLER_TRACK in tracks):
            raise RefusalError(422, "bad-audio", 'the stream lacks the caller\'s track; use track="inbound_track"')
        return 8000, "mulaw"

    async def _receive_frame(self) -> bytes | None:
        """Other tracks and other events, such as 'dtmf' and 'mark', give an empty frame."""
        if (event := await self._receive_event())["event"] != "media":
            return None if event["event"] == "stop" else b""
        try:
            media = event["media"]
            return base64.b64decode(media["payload"], validate=True) if media["track"] == _CALLER_TRACK else b""
        except KeyError, TypeError, ValueError:
            raise RefusalError(400, "bad-request", "a media event requires a track and a base64 payload") from None

    async def _receive_event(self) -> dict[str, Any]:
        message = await receive_message(self._socket, self._policy)
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(event := json.loads(message), dict) and "event" in event:
                return event
        raise RefusalError(400, "bad-request", "each message must be a JSON object with an event")
