"""The client side of a stream, with the limits on its rate and duration. A subclass supplies the transport."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator

from speakerver.audio import SAMPLE_RATE
from speakerver.audio.live import BLOCK_SAMPLES
from speakerver.service.policy import Policy, RefusalError
from speakerver.service.schemas import VerifyResponse

_MAX_FRAMES_PER_SECOND = 500  # including frames without audio
_PROGRESS_INTERVAL = 0.25  # seconds of speech between two progress messages
# In seconds, for audio that is already in transit. A real-time client has next to none, and must get its verdict soon.
_DRAIN_TIMEOUT, _DRAIN_IDLE_TIMEOUT, _REAL_TIME_DRAIN_IDLE_TIMEOUT = 0.25, 0.01, 0.001
_MAX_REAL_TIME_LEAD = 0.1  # seconds of audio


class StreamSession(ABC):
    """Its methods raise `RefusalError` if the client exceeds a limit or disconnects."""

    def __init__(self, policy: Policy) -> None:
        self.is_ended = False  # whether the client has signaled the end of the audio
        self._policy, self._start_time = policy, time.time()
        self.set_timeout(policy.stream_timeout)
        self._drain_error: RefusalError | None = None
        self._bytes_per_second = self._block_bytes = 1
        self._received_bytes = self._frame_count = 0
        self._first_frame_time = 0.0
        self._reported_seconds = -_PROGRESS_INTERVAL

    def set_timeout(self, seconds: float) -> None:
        """Replace the deadline with one that is `seconds` after the start of the stream."""
        self._deadline = self._start_time + seconds
        self._deadline_error = RefusalError(408, "stalled", f"a stream must end within {seconds:g} s")

    def set_audio_format(self, sample_rate: int, encoding: str) -> None:
        sample_bytes = 2 if encoding == "s16le" else 1
        self._bytes_per_second = sample_bytes * sample_rate
        self._block_bytes = sample_bytes * round(sample_rate * BLOCK_SAMPLES / SAMPLE_RATE)

    def limit_deadline(self, deadline: float, error: RefusalError) -> None:
        """Raise `error` at the Unix time `deadline`, unless the current deadline is earlier."""
        if deadline < self._deadline:
            self._deadline, self._deadline_error = deadline, error

    async def receive_audio(self) -> bytes:
        """Return the frames that complete the decoder's next block, which is its unit of work, or the last frames."""
        if self._drain_error:
            raise self._drain_error
        frames, block_index = [], self._received_bytes // self._block_bytes
        async with self._enforce_timeouts():
            while self._received_bytes // self._block_bytes == block_index and not self.is_ended:
                if (frame := await self._receive_frame()) is None:
                    self.is_ended = True
                else:
                    self._count_frame(frame)
                    frames.append(frame)
        return b"".join(frames)

    async def drain_audio(self) -> bytes:
        """Return the frames that have already arrived. The verdict is due, so `receive_audio` raises any error."""
        lead_seconds = self._received_bytes / self._bytes_per_second - (time.time() - self._first_frame_time)
        idle_timeout = _DRAIN_IDLE_TIMEOUT if lead_seconds > _MAX_REAL_TIME_LEAD else _REAL_TIME_DRAIN_IDLE_TIMEOUT
        frames = []
        try:
            async with asyncio.timeout(_DRAIN_TIMEOUT):
                while not self.is_ended:
                    if (frame := await asyncio.wait_for(self._receive_frame(), idle_timeout)) is None:
                        self.is_ended = True
                        break
                    frames.append(frame)
                    self._count_frame(frame)
        except TimeoutError:
            pass
        except RefusalError as error:
            self._drain_error = error
        return b"".join(frames)

    async def report_progress(self, speech_seconds: float) -> None:
        if abs(speech_seconds - self._reported_seconds) >= _PROGRESS_INTERVAL:
            self._reported_seconds = speech_seconds
            await self.send_progress(speech_seconds)

    @abstractmethod
    async def send_acceptance(self, response: VerifyResponse) -> None:
        """Deliver the verdict of a stream that continues for monitoring."""

    @abstractmethod
    async def send_progress(self, speech_seconds: float) -> None:
        """Must not raise if the client has disconnected, because the audio received so far is still to be analyzed."""

    @abstractmethod
    async def _receive_frame(self) -> bytes | None:
        """Return the next frame of encoded audio, or None at the end of the audio. Cancellation must lose no data."""

    def _count_frame(self, frame: bytes) -> None:
        self._first_frame_time = self._first_frame_time or time.time()
        self._received_bytes += len(frame)
        self._frame_count += 1
        audio_seconds = max(self._received_bytes / self._bytes_per_second, self._frame_count / _MAX_FRAMES_PER_SECOND)
        if audio_seconds > time.time() - self._start_time + (max_lead := self._policy.max_lead_seconds):
            message = f"the audio is over {max_lead:g} s ahead of real time; send a file to /verify instead"
            raise RefusalError(429, "too-fast", message)

    @contextlib.asynccontextmanager
    async def _enforce_timeouts(self) -> AsyncIterator[None]:
        remaining_seconds, read_timeout = self._deadline - time.time(), self._policy.read_timeout
        try:
            async with asyncio.timeout(min(remaining_seconds, read_timeout)):
                yield
        except TimeoutError:
            timeout_error = RefusalError(408, "stalled", f"too little data was received in {read_timeout:g} s")
            raise (self._deadline_error if remaining_seconds < read_timeout else timeout_error) from None
