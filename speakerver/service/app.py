"""The ASGI app (routes, browser page and OpenAPI page) and its Uvicorn server."""

import contextlib
import dataclasses
import functools
import gc
import socket
from collections.abc import AsyncIterator, Callable
from importlib.metadata import version
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from fastapi_offline import FastAPIOffline
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from speakerver.errors import InputError, SpeakerverError
from speakerver.service import routes
from speakerver.service.auth import AuthenticatedRoute
from speakerver.service.connections import ConnectionLimits, LimitedHttpProtocol, reserve_file_descriptors
from speakerver.service.policy import Policy
from speakerver.service.problems import build_error_response
from speakerver.service.runtime import VerificationService
from speakerver.service.streams.handshake import GracefulWebSocketProtocol, authenticate_websocket
from speakerver.service.streams.websocket import handle_enrollment_stream, handle_stream
from speakerver.service.telemetry import RequestLogMiddleware
from speakerver.service.telephony import routes as call_routes
from speakerver.service.telephony.audiosocket import serve_audiosocket
from speakerver.service.telephony.calls import CallRunner
from speakerver.service.telephony.config import TelephonyConfig
from speakerver.service.telephony.twilio import TWILIO_PATH, TwilioEndpoint

_ROUTERS = (*routes.ROUTERS, *call_routes.ROUTERS)
_PAGE_DIRECTORY = Path(__file__).with_name("page")
_PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def create_app(
    service: VerificationService,
    on_ready: Callable[[], object] = lambda: None,
    telephony: TelephonyConfig | None = None,
) -> ASGIApp:
    """Return the app. Its lifespan starts the workers of `service`, calls `on_ready`, and stops them."""
    telephony = telephony or TelephonyConfig()
    call_runner = CallRunner(service, telephony.callback)

    @contextlib.asynccontextmanager
    async def manage_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with service.run_workers():
            gc.freeze()  # the objects loaded so far are permanent, so the garbage collector can skip them
            async with contextlib.aclosing(call_runner), serve_audiosocket(call_runner, telephony.audiosocket_listener):
                on_ready()
                yield

    async def handle_error(request: Request, error: Exception) -> Response:
        return build_error_response(request, error)

    app = FastAPIOffline(
        title="speakerver",
        version=version("speakerver"),
        description="Speaker verification by challenge. Press Authorize and enter a key to try it here.",
        redoc_url=None,
        redirect_slashes=False,  # behind a proxy, the redirect would lead from HTTPS to HTTP
        swagger_ui_parameters={"validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
        exception_handlers={HTTPException: handle_error, SpeakerverError: handle_error},
        lifespan=manage_lifespan,
    )
    app.state.service, app.state.health_check, app.state.key_cache = service, None, {}
    for router in _ROUTERS:
        app.include_router(router)
    app.add_api_websocket_route("/stream", handle_stream, name="stream")
    app.add_api_websocket_route("/stream/enroll", handle_enrollment_stream, name="enroll_stream")

    @app.get("/", name="page", include_in_schema=False)
    async def get_page() -> FileResponse:
        return FileResponse(_PAGE_DIRECTORY / "index.html", headers=_PAGE_HEADERS)

    app.mount("/page", StaticFiles(directory=_PAGE_DIRECTORY))
    _add_security_scheme(app.openapi())
    return RequestLogMiddleware(_create_dispatcher(app, TwilioEndpoint(call_runner, telephony.twilio)))


def _create_dispatcher(app: FastAPI, twilio_endpoint: ASGIApp) -> ASGIApp:
    """Wrap `app` so that every WebSocket is authenticated: Twilio's by its signature, and the others by a key.

    Authenticated HTTP routes are dispatched from a table, because they need neither the middleware nor the routers.
    """
    route_table = {
        (method, route.path): route
        for router in _ROUTERS
        for route in router.routes
        if isinstance(route, AuthenticatedRoute)
        for method in route.methods or ()
    }

    async def dispatch_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            if scope["path"].removeprefix(scope["root_path"]) == TWILIO_PATH:
                return await twilio_endpoint(scope, receive, send)
            return await authenticate_websocket(app, scope, receive, send)
        is_http = scope["type"] == "http"
        route = is_http and route_table.get((scope["method"], scope["path"].removeprefix(scope["root_path"])))
        if not route:
            return await app(scope, receive, send)
        scope.update(app=app, route=route)
        response = await route.handle_request(Request(scope, receive))
        return await response(scope, receive, send)

    return dispatch_request


def _add_security_scheme(openapi: dict[str, Any]) -> None:
    """Declare bearer authentication in `openapi`. Doing so with a FastAPI dependency would slow every request."""
    scheme = {"type": "http", "scheme": "bearer", "description": "Created by `speakerver keys add`."}
    openapi["components"]["securitySchemes"] = {"HTTPBearer": scheme}
    for path in openapi["paths"].values():
        for operation in path.values():
            if operation["tags"] != routes.public_router.tags:
                operation["security"] = [{"HTTPBearer": []}]


def create_listener(host: str, port: int, port_parameter: str = "port") -> socket.socket:
    """Return a listening socket. With `port` 0, the system selects a free port."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, backlog=1024)
    except OSError as error:
        cause = (error.strerror or "").partition(" (while")[0]
        message = f"cannot listen on {host}, port {port}: {cause}; try another `host` or `{port_parameter}`"
        raise InputError(message) from error
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


class _Server(uvicorn.Server):
    """Calls `on_shutdown` before it waits for the open connections, which precedes the end of the app's lifespan."""

    def __init__(self, config: uvicorn.Config, on_shutdown: Callable[[], object]) -> None:
        super().__init__(config)
        self._on_shutdown = on_shutdown

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._on_shutdown()
        await super().shutdown(sockets)


def create_server(
    app: ASGIApp, root_path: str = "", *, limits: ConnectionLimits, on_shutdown: Callable[[], object] = lambda: None
) -> uvicorn.Server:
    limits = dataclasses.replace(limits, max_connections=reserve_file_descriptors(limits.max_connections))
    config = uvicorn.Config(
        app,
        root_path=root_path,
        lifespan="on",
        log_level="warning",
        access_log=False,  # it would retain the names of deleted speakers
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=900,
        http=functools.partial(LimitedHttpProtocol, limits, {}),  # type: ignore[arg-type]
        ws=GracefulWebSocketProtocol,
        ws_max_size=4 * Policy.max_frame_bytes,  # an oversized message below this size gets a JSON error
        ws_per_message_deflate=False,
        ws_ping_interval=None,  # a stream has its own timeouts
    )
    return _Server(config, on_shutdown)
