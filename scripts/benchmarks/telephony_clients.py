"""Clients that send a call as Asterisk and Twilio do, written from their protocol documentation."""

import base64
import contextlib
import hmac
import io
import json
import secrets
import socket
import struct
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import soundfile
import soxr
from websockets.exceptions import ConnectionClosed
from websockets.sync.client import ClientConnection, connect

TWILIO_URL, TWILIO_TOKEN = "wss://voice.example.com/twilio", b"12345"  # only signed, never contacted
TERMINATE_PACKET = bytes(3)


def encode_audio(samples: np.ndarray, subtype: str, sample_rate: int = 8000) -> bytes:
    """Return `samples` (16 kHz) as headerless "PCM_16" or "ULAW" at `sample_rate`."""
    resampled = soxr.resample(samples, 16_000, sample_rate).clip(-1, 1)
    soundfile.write(file := io.BytesIO(), resampled, sample_rate, subtype, "LITTLE", "RAW")
    return file.getvalue()


def split_frames(data: bytes, frame_bytes: int) -> list[bytes]:
    return [data[start : start + frame_bytes] for start in range(0, len(data), frame_bytes)]


def encode_packet(packet_type: int, payload: bytes) -> bytes:
    return struct.pack(">BH", packet_type, len(payload)) + payload


def encode_audio_packets(samples: np.ndarray, packet_type: int = 0x10, sample_rate: int = 8000) -> bytes:
    frames = split_frames(encode_audio(samples, "PCM_16", sample_rate), 2 * sample_rate // 50)
    return b"".join(encode_packet(packet_type, frame) for frame in frames)


def open_audiosocket(port: int, call_id: str) -> socket.socket:
    connection = socket.create_connection(("127.0.0.1", port), timeout=120)
    connection.sendall(encode_packet(0x01, uuid.UUID(call_id).bytes))
    return connection


def send_audiosocket_call(port: int, call_id: str, packets: bytes) -> bytes:
    """Send `packets`, and return all that the service sends until it closes the connection."""
    with open_audiosocket(port, call_id) as connection, connection.makefile("rb") as reader:
        connection.sendall(packets)
        return reader.read()


def create_call_sid() -> str:
    return f"CA{secrets.token_hex(16)}"


def create_twilio_events(
    call_sid: str, inbound: np.ndarray, outbound: np.ndarray | None = None, **start_fields: Any
) -> Iterator[dict[str, Any]]:
    """Yield the events of a call up to its last media event. `outbound` is at least as long as `inbound`."""
    tracks = {"inbound": inbound} | ({} if outbound is None else {"outbound": outbound})
    stream_sid, media_format = f"MZ{call_sid[2:]}", {"encoding": "audio/x-mulaw", "sampleRate": 8000, "channels": 1}
    start = {"accountSid": f"AC{32 * '0'}", "streamSid": stream_sid, "callSid": call_sid, "tracks": list(tracks)}
    start |= {"mediaFormat": media_format, "customParameters": {}} | start_fields
    yield {"event": "connected", "protocol": "Call", "version": "1.0.0"}
    yield {"event": "start", "sequenceNumber": "1", "start": start, "streamSid": stream_sid}
    track_frames = [split_frames(encode_audio(samples, "ULAW"), 160) for samples in tracks.values()]
    for index, frames in enumerate(zip(*track_frames, strict=False)):
        for number, (track, frame) in enumerate(zip(tracks, frames, strict=True), 2 + index * len(tracks)):
            media = {"track": track, "chunk": str(index + 1), "timestamp": str(20 * index)}
            media["payload"] = base64.b64encode(frame).decode()
            yield {"event": "media", "sequenceNumber": str(number), "media": media, "streamSid": stream_sid}


def open_twilio_socket(port: int, signature: str | None = None) -> ClientConnection:
    if signature is None:
        signature = base64.b64encode(hmac.digest(TWILIO_TOKEN, TWILIO_URL.encode(), "sha1")).decode()
    return connect(f"ws://127.0.0.1:{port}/twilio", additional_headers={"x-twilio-signature": signature}, proxy=None)


def send_twilio_call(port: int, events: list[Any]) -> int | None:
    """Send `events`, and return the code with which the service closes the socket."""
    with open_twilio_socket(port) as connection:
        with contextlib.suppress(ConnectionClosed):
            for event in events:
                connection.send(json.dumps(event))
            raise AssertionError(f"the service sent a message to Twilio: {connection.recv(120)!r}")
        return connection.close_code
