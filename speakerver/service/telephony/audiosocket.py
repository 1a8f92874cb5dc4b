"""Asterisk AudioSocket: a TCP stream of packets, each with a type byte, a 16-bit big-endian length, and a payload.

The protocol has no authentication except the call's UUID, and no encryption.
"""

import asyncio
import contextlib
import socket
import struct
import time
import uuid
from collections.abc import AsyncIterator

from speakerver.service.policy import Policy, RefusalError
from speakerver.service.telemetry import log_event
from speakerver.service.telephony.calls import CallRunner, CallSession

MAX_UNIDENTIFIED_CONNECTIONS = 64

_HEADER = struct.Struct(">BH")
_TERMINATE, _UUID, _AUDIO_8_KHZ, _ERROR = 0x00, 0x01, 0x10, 0xFF
_AUDIO_TYPES = range(0x10, 0x19)  # signed 16-bit little-endian PCM; the last two are 96 and 192 kHz
_SAMPLE_RATES = dict(zip(_AUDIO_TYPES, (8000, 12_000, 16_000, 24_000, 32_000, 44_100, 48_000), strict=False))
_SILENCE_PACKET = _HEADER.pack(_AUDIO_8_KHZ, 320) + bytes(320)
_KEEPALIVE_INTERVAL = 1  # seconds; Asterisk drops a call after 2 s without a packet in either direction
_CLOSE_TIMEOUT = 1


@contextlib.asynccontextmanager
async def serve_audiosocket(runner: CallRunner, listener: socket.socket | None) -> AsyncIterator[None]:
    """Accept calls on `listener`, unless it is None. On exit, wait for the calls in progress."""
    if listener is None:
        yield
        return
    handler = _ConnectionHandler(runner)
    server = await asyncio.start_server(handler.handle_connection, sock=listener.dup())
    try:
        yield
    finally:
        server.close()
        if handler.tasks:
            await asyncio.wait(handler.tasks)


class _ConnectionHandler:
    """At the limit of unidentified connections the oldest is closed, so that idle clients cannot block calls."""

    def __init__(self, runner: CallRunner) -> None:
        self.tasks: set[asyncio.Task[None]] = set()
        self._runner = runner
        self._unidentified: dict[asyncio.StreamWriter, None] = {}  # oldest first

    def handle_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        if len(self._unidentified) >= MAX_UNIDENTIFIED_CONNECTIONS:
            del self._unidentified[oldest := next(iter(self._unidentified))]
            oldest.transport.abort()
        self._unidentified[writer] = None
        self.tasks.add(task := asyncio.create_task(self._run_connection(reader, writer)))
        task.add_done_callback(self.tasks.discard)

    async def _run_connection(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        start_time, session = time.perf_counter(), AudioSocketSession(reader, self._runner.service.policy)
        log_fields: dict[str, object] = {}
        keepalive = asyncio.create_task(self._send_keepalives(writer))
        try:
            await self._runner.run_call(
                session, "audiosocket", log_fields, on_start=lambda: self._unidentified.pop(writer, None)
            )
            log_event(
                "request", operation="audiosocket", **log_fields, ms=round(1000 * (time.perf_counter() - start_time), 1)
            )
            keepalive.cancel()
            await _terminate_stream(reader, writer)
        finally:
            keepalive.cancel()
            self._unidentified.pop(writer, None)
            writer.transport.abort()

    async def _send_keepalives(self, writer: asyncio.StreamWriter) -> None:
        """Send silence, because a telephone with silence suppression sends nothing during a pause."""
        with contextlib.suppress(OSError):
            while True:
                await asyncio.sleep(_KEEPALIVE_INTERVAL)
                if writer not in self._unidentified and not writer.is_closing():
                    writer.write(_SILENCE_PACKET)
                    await writer.drain()


async def _terminate_stream(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    """Send the packet that resumes the dialplan. Closing with unread input would reset the connection and lose it."""
    if writer.is_closing():
        return
    with contextlib.suppress(OSError):  # includes TimeoutError
        writer.write(_HEADER.pack(_TERMINATE, 0))
        writer.write_eof()
        async with asyncio.timeout(_CLOSE_TIMEOUT):
            while await reader.read(1 << 16):
                pass


class AudioSocketSession(CallSession):
    def __init__(self, reader: asyncio.StreamReader, policy: Policy) -> None:
        super().__init__(policy)
        self._reader = reader
        self._header: bytes | None = None  # of a packet whose payload is still to be read
        self._audio_type: int | None = None
        self._first_frame = b""

    async def receive_call_id(self) -> str:
        async with self._enforce_timeouts():
            if await self._receive_header() != (_UUID, 16):
                raise RefusalError(400, "bad-request", "the first packet must have the type 0x01 and a 16-byte UUID")
            return str(uuid.UUID(bytes=(await self._receive_packet())[1]))

    async def receive_audio_format(self) -> tuple[int, str]:
        """The type of the first audio packet determines the sample rate."""
        async with self._enforce_timeouts():
            while self._audio_type is None:
                if (frame := await self._receive_frame()) is None:
                    raise RefusalError(499, "hung-up", "the call ended before any audio")
                self._count_frame(b"")
                self._first_frame = frame
        return _SAMPLE_RATES[self._audio_type], "s16le"

    async def _receive_frame(self) -> bytes | None:
        """DTMF packets and unknown types give an empty frame."""
        if self._first_frame:
            frame, self._first_frame = self._first_frame, b""
            return frame
        packet_type, payload = await self._receive_packet()
        if packet_type == _ERROR:
            raise RefusalError(499, "hung-up", f"Asterisk reported an error, with the code 0x{payload[:1].hex() or 0}")
        if packet_type not in _AUDIO_TYPES:
            return None if packet_type == _TERMINATE else b""
        if packet_type not in _SAMPLE_RATES or self._audio_type not in (None, packet_type) or len(payload) % 2:
            raise RefusalError(422, "bad-audio", "the audio must be 16-bit PCM at one sample rate of at most 48 kHz")
        self._audio_type = packet_type
        return payload

    async def _receive_header(self) -> tuple[int, int]:
        """Return the type and the payload length. The protocol treats a closed socket as a terminate packet."""
        if self._header is None:
            try:
                self._header = await self._reader.readexactly(_HEADER.size)
            except asyncio.IncompleteReadError, ConnectionError:
                return _TERMINATE, 0
        return _HEADER.unpack(self._header)

    async def _receive_packet(self) -> tuple[int, bytes]:
        packet_type, length = await self._receive_header()
        try:
            payload = await self._reader.readexactly(length) if length else b""
        except asyncio.IncompleteReadError, ConnectionError:
            raise RefusalError(499, "hung-up", "the connection closed in the middle of a packet") from None
        self._header = None
        return packet_type, payload
