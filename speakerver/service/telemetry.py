"""The log and the Prometheus metrics. Neither contains a speaker's name, audio or a key."""

import json
import logging
import re
import secrets
import sys
import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from speakerver.store.timestamps import format_timestamp

_LATENCY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_REQUEST_ID_PATTERN = re.compile(rb"[\w.:=+/@-]{1,128}")
_RESPONSE_START_TYPES = ("http.response.start", "websocket.http.response.start", "websocket.accept")


def log_event(event: str, **fields: object) -> None:
    """Write one line of JSON to standard error."""
    line = json.dumps({"time": format_timestamp(time.time()), "event": event, **fields})
    try:  # noqa: SIM105 - this runs for every request
        sys.stderr.write(line + "\n")
    except OSError:
        pass  # a full log disk must not change a response


def suppress_store_warnings() -> None:
    """The store's warnings about damaged profiles contain speaker names, so they must not reach the log."""
    logging.getLogger("speakerver.store").setLevel(logging.ERROR)


class RequestLogMiddleware:
    """Assigns each request an id, echoes it, and logs one line. Routes can add to `request.state.log_fields`."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._app(scope, receive, send)
        client_id = next((value for name, value in scope["headers"] if name == b"x-request-id"), b"")
        request_id = client_id.decode() if _REQUEST_ID_PATTERN.fullmatch(client_id) else secrets.token_hex(8)
        # The path and the query string are not logged, because either may contain a speaker's name.
        log_fields: dict[str, object] = {"request_id": request_id, "method": scope.get("method", "GET"), "status": None}
        scope.setdefault("state", {}).update(request_id=request_id, log_fields=log_fields)
        start_time = time.perf_counter()

        async def send_with_id(message: Message) -> None:
            if message["type"] in _RESPONSE_START_TYPES:
                log_fields["status"] = message.get("status", 101)
                message["headers"] = [*message.get("headers", ()), (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            return await self._app(scope, receive, send_with_id)
        finally:
            operation = getattr(scope.get("route"), "name", None)
            log_event(
                "request", operation=operation, **log_fields, ms=round(1000 * (time.perf_counter() - start_time), 1)
            )


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "speakerver_requests", "Requests, by operation and HTTP status.", ["operation", "status"], registry=registry
        )
        self.request_seconds = Histogram(
            "speakerver_request_seconds", "Response time.", ["operation"], buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.decisions = Counter(
            "speakerver_decisions", "Decisions of verify and identify.", ["operation", "decision"], registry=registry
        )
        self.refused_keys = Counter(
            "speakerver_refused_keys", "Requests with no key, or an unknown one.", registry=registry
        )
        self.lost_workers = Counter("speakerver_lost_workers", "Workers that crashed or timed out.", registry=registry)
        self.open_streams = Gauge("speakerver_open_streams", "Streams that are open now.", registry=registry)

    def count_request(self, operation: str, status: int, seconds: float) -> None:
        self.requests.labels(operation, status).inc()
        self.request_seconds.labels(operation).observe(seconds)
