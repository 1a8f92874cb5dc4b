"""Enrollment from a stream, over any transport. The collected speech is enrolled as an upload is."""

import functools
import io
from collections.abc import Callable
from typing import Annotated

import pydantic
import soundfile

from speakerver.audio import SAMPLE_RATE
from speakerver.audio.live import LiveAudio
from speakerver.operations.enrollment import Enrolment
from speakerver.service.live import EnrollmentOptions
from speakerver.service.runtime import VerificationService
from speakerver.service.streams.session import StreamSession
from speakerver.store.audit import Actor
from speakerver.streaming.analysis import SpeechDetectionTask
from speakerver.streaming.enrollment import MAX_ENROLLMENT_SECONDS, EnrollmentDecoder


class EnrollmentStreamRequest(EnrollmentOptions):
    """The enrollment options and the audio format of a stream."""

    sample_rate: Annotated[int, pydantic.Field(ge=8000, le=48_000)]
    encoding: str = "s16le"


async def enroll_stream(
    service: VerificationService,
    session: StreamSession,
    request: EnrollmentStreamRequest,
    authenticate: Callable[[], Actor],
) -> Enrolment:
    """Collect speech from `session` and enroll it. `authenticate` is called at the start and before the enrollment."""
    live, queues = service.live, service.queues
    await queues.default.run_call(lambda: live.check_enrollment(authenticate(), request))
    queues.enrollment.check_capacity("queued")
    audio = LiveAudio(request.sample_rate, MAX_ENROLLMENT_SECONDS, request.encoding)
    decoder = EnrollmentDecoder(audio, request.speech_seconds, add=request.add)
    session.set_audio_format(request.sample_rate, request.encoding)
    session.set_timeout(MAX_ENROLLMENT_SECONDS + service.policy.read_timeout)
    while not decoder.is_finished:
        await session.report_progress(decoder.speech_seconds)
        decoder.feed_chunk(await session.receive_audio())
        if session.is_ended:
            decoder.close_input()
        while isinstance(task := decoder.get_next_task(), SpeechDetectionTask):
            decoder.apply_result(await queues.stream.run_admitted_call(functools.partial(live.measure_speech, task)))
    recording = decoder.get_recording()

    def enroll_recording() -> Enrolment:
        soundfile.write(file := io.BytesIO(), recording, SAMPLE_RATE, "FLOAT", format="WAV")
        options = request.model_dump(exclude={"speaker", "speech_seconds", "sample_rate", "encoding"})
        return service.admin.enroll_speaker(authenticate(), request.speaker, [file.getvalue()], **options)

    return await queues.enrollment.run_admitted_call(enroll_recording)
