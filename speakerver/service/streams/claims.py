"""The verification of a claim on a stream, over any transport: admit it, run its tasks, and record the outcome."""

import functools
import time
from collections.abc import Callable
from typing import Annotated

import pydantic

from speakerver.audio import MAX_STREAM_SECONDS
from speakerver.audio.live import LiveAudio
from speakerver.service.attempts import build_challenge_refusal
from speakerver.service.claims import ClaimRequest
from speakerver.service.policy import RefusalError
from speakerver.service.problems import to_refusal
from speakerver.service.runtime import VerificationService
from speakerver.service.schemas import VerifyResponse
from speakerver.service.streams.monitoring import monitor_stream
from speakerver.service.streams.session import StreamSession
from speakerver.store.audit import Actor
from speakerver.streaming.analysis import AnalysisTask, DecisionTask, PartialResult, SpeechDetectionTask
from speakerver.streaming.decoder import StreamDecoder
from speakerver.streaming.monitor import MonitorDecoder, MonitorResult


class StreamRequest(pydantic.BaseModel):
    """The claim and the audio format of a stream."""

    speaker: str
    sample_rate: Annotated[int, pydantic.Field(ge=8000, le=48_000)]
    encoding: str = "s16le"
    challenge: str | None = None
    far: float | None = None
    monitor: bool = False


async def verify_stream(
    service: VerificationService, session: StreamSession, request: StreamRequest, authenticate: Callable[[], Actor]
) -> VerifyResponse | MonitorResult:
    """Verify the audio of `session`. The decoder, which is cheap, runs on the event loop, and its tasks in workers.

    With `request.monitor`, an acceptance goes to `session.send_acceptance`, and the monitor's result is returned.
    `authenticate` must raise for a revoked key. It is called on a thread, at the start and before the verdict.
    """
    claims, queues = service.claims, service.queues
    claim = ClaimRequest(request.speaker, b"", time.time(), request.challenge, request.far)
    audio = LiveAudio(request.sample_rate, MAX_STREAM_SECONDS, request.encoding)
    session.set_audio_format(request.sample_rate, request.encoding)
    admission = await queues.default.run_call(lambda: claims.admit_stream(authenticate(), claim))

    async def run_task(task: AnalysisTask) -> PartialResult | VerifyResponse:
        return await queues.stream.run_admitted_call(lambda: claims.run_stream_task(admission, task, authenticate))

    def create_decoders() -> tuple[StreamDecoder, MonitorDecoder | None]:
        decoder = claims.create_decoder(admission, audio)
        if not request.monitor:
            return decoder, None
        return decoder, service.live.create_monitor(admission.entry, request.sample_rate, request.encoding)

    async def run_decoder(decoder: StreamDecoder, monitor: MonitorDecoder | None) -> VerifyResponse:
        def feed_chunk(chunk: bytes) -> None:
            decoder.feed_chunk(chunk)
            if monitor:
                monitor.feed_chunk(chunk)

        while True:
            while task := decoder.get_next_task():
                if isinstance(task, DecisionTask) and len(task.samples) and not service.policy.allow_replay:
                    feed_chunk(await session.drain_audio())
                    task = decoder.attach_unscored_audio(task)
                if isinstance(result := await run_task(task), VerifyResponse):
                    return result
                decoder.apply_result(result)
            await session.report_progress(decoder.speech_seconds)
            try:
                feed_chunk(await session.receive_audio())
            except RefusalError:
                decoder.close_input()  # one more task, which gives no verdict, counts the attempt if there was speech
                if not admission.reserved_failure and isinstance(task := decoder.get_next_task(), SpeechDetectionTask):
                    await run_task(task)
                raise
            if session.is_ended:
                decoder.close_input()

    try:
        if admission.challenge:
            session.limit_deadline(admission.challenge.expires, build_challenge_refusal())
        decoder, monitor = await queues.default.run_admitted_call(create_decoders)
        response = await run_decoder(decoder, monitor)
    except Exception as error:
        await queues.default.run_admitted_call(functools.partial(claims.abort_stream, admission, to_refusal(error)))
        raise
    if monitor is None or response.decision != "accept":
        return response
    await session.send_acceptance(response)
    monitor.skip_audio(decoder.audio_seconds)
    return await monitor_stream(service, session, admission, monitor, authenticate)
