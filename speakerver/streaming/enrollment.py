"""Collection of enrollment speech from live audio. The ordinary enrollment path then receives it as one recording."""

from collections.abc import Callable
from numbers import Real

from speakerver.arrays import FloatArray
from speakerver.audio.live import Chunk, LiveAudio
from speakerver.errors import AudioError, InputError
from speakerver.models.model import Model
from speakerver.models.profile import RECOMMENDED_SECONDS
from speakerver.streaming.analysis import AnalysisTask, PartialResult, SpeechDetectionTask
from speakerver.streaming.decoder import SHORT_PAUSE_SECONDS, WINDOW_SECONDS, StreamDecoder

DEFAULT_SPEECH_SECONDS, MIN_SPEECH_SECONDS, MAX_SPEECH_SECONDS = 15.0, 10.0, 60.0
MAX_ENROLLMENT_SECONDS = 300  # of audio, by default


def validate_speech_seconds(speech_seconds: float) -> float:
    if not (isinstance(speech_seconds, Real) and MIN_SPEECH_SECONDS <= speech_seconds <= MAX_SPEECH_SECONDS):
        limits = f"{MIN_SPEECH_SECONDS:g} to {MAX_SPEECH_SECONDS:g}"
        raise InputError(f"`speech_seconds` must be from {limits}, not {speech_seconds!r}")
    return float(speech_seconds)


class EnrollmentDecoder(StreamDecoder):
    """Collects `speech_seconds` of speech, without non-speech. Run each task with its `measure_speech`.

    Unless `add` is set, a stream that ends with less than the recommended speech is an error, so that a dropped call
    neither creates a weak profile nor replaces a good one.
    """

    def __init__(self, audio: LiveAudio, speech_seconds: float, *, add: bool) -> None:
        super().__init__(audio)
        self._target_seconds = validate_speech_seconds(speech_seconds)
        self._min_seconds = 0.0 if add else RECOMMENDED_SECONDS

    def get_recording(self) -> FloatArray:
        """Return the collected audio (mono, 16 kHz), once `is_finished` is true."""
        if not self._detected_seconds:
            raise AudioError("the stream ended without speech; nothing was enrolled")
        if self._detected_seconds < self._min_seconds:
            raise AudioError(
                f"the stream ended after {self._detected_seconds:.1f} s of speech, and enrollment requires "
                f"{self._min_seconds:g} s; nothing was enrolled"
            )
        return self._get_speech_samples()

    def _schedule_task(self) -> AnalysisTask | None:
        next_seconds = min(self._closed_seconds + WINDOW_SECONDS, self._target_seconds)
        is_due = self._detect_pause(SHORT_PAUSE_SECONDS) or self._has_estimated_speech(next_seconds)
        return self._create_endpoint_task() if is_due else None

    def _create_endpoint_task(self) -> AnalysisTask:
        return SpeechDetectionTask(self._buffer.get_open_window(), self._vad_state)

    def _schedule_decision(self, result: PartialResult) -> None:
        if self._is_end_of_input or self._detected_seconds >= self._target_seconds:
            self._is_finished = True
        elif self._is_window_full(result):
            self._closed_seconds = self._detected_seconds
            self._close_window()


class EnrollmentStream[Result]:
    """An enrollment in progress, created by `Verifier.enroll_stream`. It is not thread-safe."""

    def __init__(self, decoder: EnrollmentDecoder, model: Model, enroll: Callable[[FloatArray], Result]) -> None:
        self._decoder, self._model, self._enroll = decoder, model, enroll
        self._result: Result | None = None

    @property
    def is_listening(self) -> bool:
        """Whether another chunk would be used."""
        return not self._decoder.is_finished

    @property
    def speech_seconds(self) -> float:
        """The duration of the speech detected so far."""
        return self._decoder.speech_seconds

    def feed(self, chunk: Chunk) -> Result | None:
        """Process `chunk`. Return None until there is sufficient speech; then enroll, and return the result."""
        if self.is_listening:
            self._decoder.feed_chunk(chunk)
        return self._run_pending_tasks()

    def finish(self) -> Result:
        """End the input, and enroll the speech so far. Raises `AudioError` if there is too little."""
        self._decoder.close_input()
        result = self._run_pending_tasks()
        assert result is not None, "the end of the input always finishes the decoder"
        return result

    def _run_pending_tasks(self) -> Result | None:
        while isinstance(task := self._decoder.get_next_task(), SpeechDetectionTask):
            self._decoder.apply_result(task.measure_speech(self._model))
        if self._result is None and self._decoder.is_finished:
            self._result = self._enroll(self._decoder.get_recording())
        return self._result
