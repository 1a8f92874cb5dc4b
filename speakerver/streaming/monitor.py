"""Detection of a speaker change after an acceptance: a CUSUM test on the scores of consecutive windows."""

from dataclasses import dataclass
from typing import Literal

from speakerver.audio.live import LiveAudio
from speakerver.models.calibration import Calibration
from speakerver.streaming.analysis import AnalysisTask, PartialResult, ScoringTask
from speakerver.streaming.decoder import SHORT_PAUSE_SECONDS, TOLERANCE_SECONDS, WINDOW_SECONDS, StreamDecoder

MAX_MONITOR_SECONDS = 3600

# In natural-log likelihood ratios. One window, which may be crosstalk or a cough, cannot reach the threshold.
_ALARM_THRESHOLD = 6.0
_MAX_WINDOW_EVIDENCE = 4.0


@dataclass(frozen=True)
class MonitorResult:
    """The result of monitoring an accepted stream. `reason` is for display, and `code` for programs.

    Attributes:
        audio_seconds: The position in the stream at which the change was detected, or at which monitoring ended.
        speech_seconds: The duration of the speech that was scored after the acceptance.
    """

    speaker: str
    changed: bool
    code: Literal["voice-changed", "voice-unchanged"]
    reason: str
    audio_seconds: float
    speech_seconds: float


class MonitorDecoder(StreamDecoder):
    """Feed it the stream from its start, and call `skip_audio` at the acceptance. Its memory use is constant."""

    def __init__(self, audio: LiveAudio, calibration: Calibration, speaker: str) -> None:
        super().__init__(audio)
        self.result: MonitorResult | None = None
        self._calibration, self._speaker = calibration.stream_calibration, speaker
        self._evidence = self._scored_seconds = 0.0

    def _schedule_task(self) -> AnalysisTask | None:
        is_due = self._detect_pause(SHORT_PAUSE_SECONDS) or self._has_estimated_speech(WINDOW_SECONDS)
        return self._create_endpoint_task() if is_due else None

    def _create_endpoint_task(self) -> AnalysisTask:
        return ScoringTask(self._buffer.get_open_window(), self._vad_state, WINDOW_SECONDS - 2 * TOLERANCE_SECONDS)

    def _schedule_decision(self, result: PartialResult) -> None:
        if result.accumulator.seconds:
            score = self._calibration.compute_llr(result.accumulator.features).item()
            self._evidence = max(self._evidence + min(-score, _MAX_WINDOW_EVIDENCE), 0.0)
            self._scored_seconds += result.accumulator.seconds
            self._close_window()
            self._buffer.discard_closed_windows()
            self._detected_seconds = 0.0
        is_changed = self._evidence >= _ALARM_THRESHOLD
        if is_changed or self._is_end_of_input:
            self._is_finished = True
            self.result = MonitorResult(
                self._speaker,
                is_changed,
                "voice-changed" if is_changed else "voice-unchanged",
                "the voice no longer matches" if is_changed else "no other voice was detected",
                round(self.audio_seconds, 2),
                round(self._scored_seconds, 2),
            )
