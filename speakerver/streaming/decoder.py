"""Endpointing and the scheduling of a stream's analysis tasks. Nothing here runs an encoder or accesses the store."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.live import Chunk, LiveAudio
from speakerver.models.calibration import Calibration
from speakerver.models.site_calibration import SiteCalibration
from speakerver.results import Verdict, round_score
from speakerver.streaming.accumulator import ScoreAccumulator
from speakerver.streaming.analysis import (
    AnalysisTask,
    DecisionTask,
    DigitTask,
    PartialResult,
    ScoringTask,
    SpeechDetectionTask,
    TaskResult,
    VadState,
)
from speakerver.streaming.buffer import MAX_PAUSE_SECONDS, AudioBuffer, concatenate_samples

SHORT_PAUSE_SECONDS = 1.0  # after which the speaker has probably finished
WINDOW_SECONDS = 2.5  # of speech, at which a window is closed
TOLERANCE_SECONDS = 0.15  # by which a task may detect less speech than the buffer estimated

_MIN_STAGE_FRACTION = 0.65  # of a stage's speech duration, at which a pause triggers the stage
# Seconds of active frames between two tasks:
_MIN_STEP_SECONDS = 0.1
_NON_SPEECH_STEP_SECONDS = 0.9
# Seconds without speech that end a prompted stream, if the speech so far is not the prompt, or is a prefix of it:
_MISMATCH_TIMEOUT_SECONDS = 2.5
_PREFIX_TIMEOUT_SECONDS = 10.0
_DIGIT_GAP_FACTOR = 1.5  # times the longest gap between digits: the pause after which no further digit is expected


class StreamDecoder(ABC):
    """Schedules the analysis tasks of one stream. It is not thread-safe.

    After each `feed_chunk` or `close_input`, run each task from `get_next_task`, then call `apply_result`.
    """

    def __init__(self, audio: LiveAudio) -> None:
        self.verdict: Verdict | None = None
        self.site_calibration: SiteCalibration | None = None  # under which the thresholds were computed
        self._audio, self._buffer = audio, AudioBuffer()
        self._pending_task: AnalysisTask | None = None
        self._is_end_of_input = self._is_in_pause = self._is_finished = False
        self._vad_state = VadState()
        self.audio_seconds = 0.0  # the position of the analysis in the stream
        self._closed_seconds = 0.0  # of speech in the closed windows
        self._detected_seconds = 0.0  # of speech in all windows, according to the last task
        self._analyzed_active_seconds = 0.0  # `AudioBuffer.active_seconds` after the last task

    def feed_chunk(self, chunk: Chunk) -> None:
        """Queue `chunk`. This is allowed while a task is running."""
        self._audio.write(chunk)

    def close_input(self) -> None:
        """Mark the end of the input, so that the remaining tasks lead to a verdict."""
        self._audio.close()

    def skip_audio(self, seconds: float) -> None:
        """Discard the queued audio up to the position `seconds`, before the first task."""
        while self.audio_seconds < seconds and (block := self._audio.read()) is not None:
            self.audio_seconds += len(block) / SAMPLE_RATE

    def get_next_task(self) -> AnalysisTask | None:
        """Return the pending task, the same one until `apply_result` is called. None if there is nothing to analyze."""
        while self._pending_task is None and not self._is_finished:
            if (block := self._audio.read()) is not None:
                self.audio_seconds += len(block) / SAMPLE_RATE
                self._buffer.add_block(block)
                self._pending_task = self._schedule_task()
            elif self._audio.closed:
                self._is_end_of_input = True
                self._pending_task = self._create_endpoint_task()
            else:
                break
        if isinstance(task := self._pending_task, DecisionTask) and task.site_calibration != self.site_calibration:
            self._pending_task = replace(task, site_calibration=self.site_calibration)
        return self._pending_task

    def attach_unscored_audio(self, task: DecisionTask) -> DecisionTask:
        """Return `task` with all audio that was fed after its `samples`, for the replay history."""
        unscored_samples = np.append(self._buffer.get_samples()[len(task.samples) :], self.read_queued_audio())
        return replace(task, unscored_samples=unscored_samples)

    def read_queued_audio(self) -> FloatArray:
        """Remove and return the audio that was fed but not analyzed. Call it only once a `DecisionTask` exists."""
        blocks = []
        while (block := self._audio.read()) is not None:
            blocks.append(block)
        return concatenate_samples(blocks)

    @property
    def is_closed(self) -> bool:
        """Whether the input has ended or reached its maximum duration."""
        return self._audio.closed

    @property
    def is_finished(self) -> bool:
        """Whether there will be no further task."""
        return self._is_finished

    def apply_result(self, result: TaskResult) -> None:
        if isinstance(result, Verdict):
            self.verdict, self._pending_task, self._buffer = result, None, AudioBuffer()
            self._is_finished = True
            return
        if result.remaining_samples is not None:
            self._buffer.replace_open_window(result.remaining_samples)
        self._detected_seconds = self._closed_seconds + result.speech_seconds
        self._vad_state = result.vad_state
        self._pending_task = self._schedule_decision(result)
        self._analyzed_active_seconds = self._buffer.active_seconds

    @property
    def speech_seconds(self) -> float:
        """The speech duration so far. Active frames since the last task count only if that task ended in speech."""
        if self.verdict is not None:
            return self.verdict.speech_seconds
        is_speaking = self._detected_seconds and not self._is_in_non_speech
        return round(self._detected_seconds + (self._unanalyzed_seconds if is_speaking else 0), 2)

    @property
    def _is_in_non_speech(self) -> bool:
        return self._vad_state.in_speech is False

    @property
    def _unanalyzed_seconds(self) -> float:
        """The duration of the active frames since the last task."""
        return max(self._buffer.active_seconds - self._analyzed_active_seconds, 0.0)

    def _get_speech_samples(self) -> FloatArray:
        """Return the audio up to the last task, without trailing non-speech."""
        return self._buffer.get_samples(self._vad_state.final_sample_count if self._is_in_non_speech else None)

    def _is_window_full(self, result: PartialResult) -> bool:
        return result.speech_seconds >= WINDOW_SECONDS - 2 * TOLERANCE_SECONDS and not self._is_in_non_speech

    def _close_window(self) -> None:
        self._vad_state = VadState(0, not self._is_in_non_speech)
        self._buffer.close_window()

    def _has_estimated_speech(self, seconds: float) -> bool:
        """Return whether the estimated speech duration has reached `seconds`, at least one step after the last task."""
        step_seconds = _NON_SPEECH_STEP_SECONDS if self._is_in_non_speech else _MIN_STEP_SECONDS
        return self._unanalyzed_seconds >= max(seconds - self._detected_seconds, step_seconds)

    def _detect_pause(self, min_seconds: float) -> bool:
        """Return True once for each pause, when it reaches `min_seconds`.

        A task must run then, to remove loud non-speech that would put quiet speech below the energy threshold.
        """
        was_in_pause, self._is_in_pause = self._is_in_pause, self._buffer.pause_seconds >= min_seconds
        return self._is_in_pause and not was_in_pause

    @abstractmethod
    def _schedule_task(self) -> AnalysisTask | None:
        """Return the task that the latest block triggers, if any."""

    @abstractmethod
    def _create_endpoint_task(self) -> AnalysisTask:
        """Return the task that analyzes the open window as the end of the utterance."""

    @abstractmethod
    def _schedule_decision(self, result: PartialResult) -> DecisionTask | None:
        """Update the state with `result`, and return the decision task if the stream ends there."""


class AccumulatingDecoder(StreamDecoder):
    """Scores the voice at each stage, when the speech duration reaches the stage's value in `stage_seconds`."""

    def __init__(self, audio: LiveAudio, stage_seconds: Sequence[float]) -> None:
        super().__init__(audio)
        self._stage_seconds = stage_seconds
        self._next_stage_index = 0
        self._closed_accumulator = ScoreAccumulator()  # of the closed windows
        self._accumulator = ScoreAccumulator()  # at the last stage
        self._scored_samples: FloatArray = np.zeros(0, np.float32)  # the audio of `_accumulator`
        self._window_ends: list[int] = []

    def _schedule_task(self) -> AnalysisTask | None:
        seconds = self._stage_seconds[self._next_stage_index]
        if self._detect_pause(SHORT_PAUSE_SECONDS):
            # The speaker may be waiting for a verdict, so a stage that has most of its speech is scored now.
            min_seconds = max(_MIN_STAGE_FRACTION * seconds, self._accumulator.seconds + 2 * TOLERANCE_SECONDS)
            return self._create_scoring_task(min_seconds)
        return self._create_scoring_task(seconds - TOLERANCE_SECONDS) if self._has_estimated_speech(seconds) else None

    def _create_endpoint_task(self) -> AnalysisTask:
        return self._create_scoring_task(0)

    def _create_scoring_task(self, min_total_seconds: float) -> ScoringTask:
        min_seconds = min_total_seconds - self._closed_accumulator.seconds
        return ScoringTask(self._buffer.get_open_window(), self._vad_state, min_seconds)

    def _schedule_decision(self, result: PartialResult) -> DecisionTask | None:
        if result.accumulator.seconds:
            self._accumulator = self._closed_accumulator + result.accumulator
            self._scored_samples = self._get_speech_samples()
            if self._is_window_full(result):
                self._closed_accumulator, self._closed_seconds = self._accumulator, self._accumulator.seconds
                self._close_window()
                self._window_ends.append(len(self._scored_samples))
        elif not self._is_end_of_input:
            return None
        self._next_stage_index += 1
        return self._apply_stopping_rule(
            self._accumulator, self._next_stage_index - 1, is_closing=self._is_end_of_input
        )

    @abstractmethod
    def _apply_stopping_rule(
        self, accumulator: ScoreAccumulator, stage_index: int, *, is_closing: bool
    ) -> DecisionTask | None:
        """Return the decision task if the stream ends here. It must if `is_closing`, or at the last stage."""


class VoiceDecoder(AccumulatingDecoder):
    """Applies the sequential rule: stops at the first score at or above its stage's threshold, or below its floor."""

    def __init__(self, audio: LiveAudio, calibration: Calibration, far: float) -> None:
        self._stages, self._calibration = calibration.compute_stages(far), calibration.stream_calibration
        self._file_threshold = calibration.compute_threshold(far)
        super().__init__(audio, [stage.seconds for stage in self._stages])

    def _apply_stopping_rule(
        self, accumulator: ScoreAccumulator, stage_index: int, *, is_closing: bool
    ) -> DecisionTask | None:
        if is_closing and stage_index == 0:  # the stream is scored only once, so the threshold for files applies
            return DecisionTask(self._get_speech_samples(), self._file_threshold)
        _, threshold, closing_threshold, floor = self._stages[stage_index]
        threshold = round_score(closing_threshold if is_closing else threshold)
        score = self._calibration.compute_llr(accumulator.features).item()
        if floor <= round_score(score) < threshold and not is_closing and stage_index + 1 < len(self._stages):
            return None
        return DecisionTask(
            self._scored_samples, threshold, accumulator=accumulator, window_ends=tuple(self._window_ends)
        )


class PromptDecoder(StreamDecoder):
    """Detects the endpoint of a prompted utterance, which is then verified once, as a file is."""

    def __init__(self, audio: LiveAudio, threshold: float, prompt: str) -> None:
        super().__init__(audio)
        self._threshold, self._prompt = threshold, prompt
        self._max_speech_seconds = 3 + 1.5 * len(prompt)  # far more than the digits take
        # The speech duration when it last increased, and the stream time at which that speech ended:
        self._last_speech_seconds = self._speech_end_time = 0.0
        self._timeout_seconds = _MISMATCH_TIMEOUT_SECONDS

    def _schedule_task(self) -> AnalysisTask | None:
        # A speaker who leaves long gaps between digits may add another digit after a long pause.
        pause_seconds = min(
            max(SHORT_PAUSE_SECONDS, _DIGIT_GAP_FACTOR * self._buffer.max_gap_seconds), MAX_PAUSE_SECONDS
        )
        if self._detect_pause(pause_seconds) or self._has_timed_out():
            return self._create_endpoint_task()
        if self._has_estimated_speech(self._detected_seconds + _NON_SPEECH_STEP_SECONDS):
            return SpeechDetectionTask(self._buffer.get_open_window(), self._vad_state)
        return None

    def _has_timed_out(self) -> bool:
        return bool(self._last_speech_seconds) and self.audio_seconds >= self._speech_end_time + self._timeout_seconds

    def _create_endpoint_task(self) -> AnalysisTask:
        return DigitTask(self._buffer.get_open_window(), self._vad_state, self._prompt, self._threshold)

    def _schedule_decision(self, result: PartialResult) -> DecisionTask | None:
        if self._detected_seconds > self._last_speech_seconds + _MIN_STEP_SECONDS:
            self._last_speech_seconds = self._detected_seconds
            self._speech_end_time = self.audio_seconds - self._buffer.pause_seconds
        is_complete = False
        if check := result.prompt_check:
            self._timeout_seconds = _PREFIX_TIMEOUT_SECONDS if check.is_prefix else _MISMATCH_TIMEOUT_SECONDS
            is_complete = check.passed and not check.is_prefix and self._is_in_pause
        is_too_long = self._detected_seconds > self._max_speech_seconds
        if is_complete or is_too_long or self._is_end_of_input or self._has_timed_out():
            return DecisionTask(self._get_speech_samples(), self._threshold, self._prompt)
        return None
