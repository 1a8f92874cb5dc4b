"""Authentication and graceful shutdown for all WebSocket routes."""

import time

from starlette.applications import Starlette
from starlette.types import Receive, Scope, Send
from starlette.websockets import WebSocket
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol

from speakerver.service.auth import authenticate_key, get_bearer_key, get_service
from speakerver.service.policy import RefusalError
from speakerver.service.problems import build_error_response

# A browser cannot set headers on a WebSocket, so it offers two subprotocols: this one, and the prefixed key.
SUBPROTOCOL = "speakerver"
_KEY_PREFIX = "bearer."


async def authenticate_websocket(app: Starlette, scope: Scope, receive: Receive, send: Send) -> None:
    """Pass a WebSocket to `app` with the `key` and the `actor` in its state, or refuse the handshake."""
    scope["app"] = app
    socket, start_time = WebSocket(scope, receive, send), time.perf_counter()
    service = get_service(socket)
    offered_keys = (name.removeprefix(_KEY_PREFIX) for name in scope["subprotocols"] if name.startswith(_KEY_PREFIX))
    socket.state.key = key = get_bearer_key(socket) or next(offered_keys, "")
    try:
        await service.queues.default.run_call(lambda: authenticate_key(socket, key))
        _check_origin(socket)
        if scope["query_string"]:
            raise RefusalError(422, "bad-input", "a stream takes its fields in its first message, not in the URL")
    except Exception as error:
        response = build_error_response(socket, error)
        service.metrics.count_request("stream", response.status_code, time.perf_counter() - start_time)
        return await socket.send_denial_response(response)
    return await app(scope, receive, send)


def _check_origin(socket: WebSocket) -> None:
    """Refuse cross-origin connections. Browsers do not apply the same-origin policy to WebSockets."""
    origin = socket.headers.get("Origin")
    if origin is not None and origin.partition("://")[2].lower() != socket.headers.get("Host", "").lower():
        raise RefusalError(403, "forbidden", "the Origin header, if present, must name the same host as Host")


class GracefulWebSocketProtocol(WebSocketsSansIOProtocol):
    """Uvicorn's WebSocket protocol, except that shutdown waits for an open connection as it does for a request."""

    def shutdown(self) -> None:
        if self.close_sent or not self.handshake_initiated:
            super().shutdown()
