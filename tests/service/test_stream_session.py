import asyncio

import pytest

from speakerver.service.policy import Policy
from speakerver.service.streams import session

BYTES_PER_SECOND = 32_000


class DelayedSession(session.StreamSession):
    """Delivers `first_frame` at once, then one more frame after a delay, then the end of the audio."""

    def __init__(self, first_frame):
        super().__init__(Policy())
        self.set_audio_format(16_000, "s16le")
        self._frames = [first_frame, b"late", None]

    async def _receive_frame(self):
        if self._frames[0] == b"late":
            await asyncio.sleep(0.2)
        return self._frames.pop(0)

    async def send_acceptance(self, response):
        raise NotImplementedError

    async def send_progress(self, speech_seconds):
        raise NotImplementedError


@pytest.mark.parametrize(("first_frame_seconds", "expected"), [(5, b"late"), (0.1, b"")])
def test_drain_waits_only_for_client_ahead_of_real_time(monkeypatch, first_frame_seconds, expected):
    monkeypatch.setattr(session, "_DRAIN_TIMEOUT", 10)
    monkeypatch.setattr(session, "_DRAIN_IDLE_TIMEOUT", 10)

    async def receive_and_drain():
        stream = DelayedSession(bytes(int(first_frame_seconds * BYTES_PER_SECOND)))
        await stream.receive_audio()
        return await stream.drain_audio()

    assert asyncio.run(receive_and_drain()) == expected
