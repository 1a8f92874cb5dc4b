"""Limits on what a client can consume before its key is checked. Uvicorn's httptools protocol sets none."""

import asyncio
import json
import sys
from dataclasses import asdict, dataclass
from typing import Any, Self

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from speakerver.service.policy import Policy, RefusalError, build_busy_refusal
from speakerver.service.schemas import Problem


@dataclass(frozen=True)
class ConnectionLimits:
    max_connections: int  # WebSockets included
    max_header_bytes: int = 32 << 10  # request line included
    max_header_count: int = 100
    max_pipelined_requests: int = 16
    header_timeout: float = 20  # seconds from the connection, or from the previous response
    write_timeout: float = 20  # seconds in which a client reads nothing of a response

    @classmethod
    def from_policy(cls, policy: Policy, worker_count: int) -> Self:
        """Return limits that allow all the streams of `policy`, plus 1,024 other connections."""
        return cls(max_connections=1024 + policy.max_streams_per_worker * worker_count)


def reserve_file_descriptors(max_connections: int) -> int:
    """Raise the soft limit on open files as far as needed and allowed, and return how many connections fit in it.

    Half of the descriptors are reserved for spooled uploads, the store and the workers.
    """
    if sys.platform == "win32":
        return max_connections
    import resource

    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    soft_limit = max(soft_limit, min(2 * max_connections, hard_limit))
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft_limit, hard_limit))
    return min(max_connections, soft_limit // 2)


class LimitedHttpProtocol(HttpToolsProtocol):
    """One HTTP connection within `limits`.

    `header_timers` is shared by a server's connections. It holds those that wait for a request, oldest first. At
    `max_connections` the oldest of them is closed, so that idle clients cannot exhaust the limit.
    """

    def __init__(
        self, limits: ConnectionLimits, header_timers: dict[LimitedHttpProtocol, asyncio.TimerHandle], **options: Any
    ) -> None:
        super().__init__(**options)
        self._limits, self._header_timers = limits, header_timers
        self._write_timer: asyncio.TimerHandle | None = None
        self._header_bytes = 0  # since the parser last completed a header, a request or a body chunk
        self._is_reading_header = False

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_header_timer()
        if len(self.connections) > self._limits.max_connections:
            next(iter(self._header_timers))._abort_connection(build_busy_refusal())

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_header_timer()
        self._cancel_write_timer()
        super().connection_lost(exc)

    def data_received(self, data: bytes | memoryview) -> None:
        # The parser buffers a header or trailer field without a callback, so its input is capped at the limit.
        remaining = memoryview(data)
        while remaining and self in self.connections and not self.transport.is_closing():
            size = min(len(remaining), self._limits.max_header_bytes - self._header_bytes)
            self._header_bytes += size
            super().data_received(remaining[:size])
            remaining = remaining[size:]
            if self._header_bytes >= self._limits.max_header_bytes:
                self._refuse_header(f"{self._limits.max_header_bytes} bytes")

    def on_message_begin(self) -> None:
        self._is_reading_header = True
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= self._limits.max_header_count:
            self._refuse_header(f"{self._limits.max_header_count} fields")
            raise ConnectionAbortedError  # stops the parser
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if len(self.pipeline) >= self._limits.max_pipelined_requests:
            self._abort_connection()
            raise ConnectionAbortedError  # stops the parser
        self._header_bytes, self._is_reading_header = 0, False
        self._cancel_header_timer()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes = 0
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.transport.get_write_buffer_size():
            self._start_write_timer()
        elif not self.pipeline and self in self.connections:
            self._start_header_timer()  # it also bounds the rest of a body that was refused unread
        super().on_response_complete()

    def pause_writing(self) -> None:
        self._start_write_timer()
        super().pause_writing()

    def send_400_response(self, msg: str) -> None:
        if not self.transport.is_closing():
            super().send_400_response(msg)

    def _start_header_timer(self) -> None:
        self._cancel_header_timer()
        self._header_timers[self] = self.loop.call_later(self._limits.header_timeout, self._on_header_timeout)

    def _cancel_header_timer(self) -> None:
        if timer := self._header_timers.pop(self, None):
            timer.cancel()

    def _on_header_timeout(self) -> None:
        message = f"the request header was not complete within {self._limits.header_timeout:g} s"
        self._abort_connection(RefusalError(408, "stalled", message) if self._is_reading_header else None)

    def _start_write_timer(self) -> None:
        self._cancel_write_timer()
        buffer_size = self.transport.get_write_buffer_size()
        self._write_timer = self.loop.call_later(self._limits.write_timeout, self._on_write_timeout, buffer_size)

    def _cancel_write_timer(self) -> None:
        if self._write_timer:
            self._write_timer.cancel()

    def _on_write_timeout(self, previous_buffer_size: int) -> None:
        buffer_size = self.transport.get_write_buffer_size()
        if buffer_size >= previous_buffer_size:
            self._abort_connection()
        elif buffer_size:
            self._start_write_timer()
        elif self.cycle.response_complete and self in self.connections:
            self._start_header_timer()

    def _refuse_header(self, limit: str) -> None:
        self._abort_connection(RefusalError(431, "too-large", f"the request header exceeds the limit of {limit}"))

    def _abort_connection(self, refusal: RefusalError | None = None) -> None:
        """Close the connection at once. `refusal` is sent first, unless it would corrupt a response in progress."""
        if refusal and not self.transport.is_closing() and (self.cycle is None or self.cycle.response_complete):
            self.transport.write(_encode_response(refusal))
            self.transport.close()  # flushes the write
        self._cancel_header_timer()
        self.connections.discard(self)
        self.transport.abort()


def _encode_response(refusal: RefusalError) -> bytes:
    body = json.dumps(asdict(Problem(refusal.code, str(refusal)))).encode()
    headers = {"content-type": "application/json", "content-length": len(body), "connection": "close"}
    lines = (f"{name}: {value}\r\n" for name, value in {**headers, **(refusal.headers or {})}.items())
    return STATUS_LINE[refusal.status] + "".join(lines).encode() + b"\r\n" + body
