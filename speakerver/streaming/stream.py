"""The public API for verifying a claim on live audio."""

from collections.abc import Callable

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.live import Chunk
from speakerver.audio.waveform import preprocess_waveform
from speakerver.results import Verdict
from speakerver.streaming.analysis import AnalysisTask, DecisionTask, TaskResult
from speakerver.streaming.decoder import StreamDecoder
from speakerver.streaming.monitor import MonitorDecoder, MonitorResult

_FIRST_BATCH_SAMPLES = 2 * SAMPLE_RATE


class Stream:
    """A verification in progress, created by `Verifier.stream`. It is not thread-safe.

    Once there is a verdict, every call returns it. If `add_to_history` is given, an accepted stream passes it the audio
    that is fed afterwards, for replay detection. With `monitor`, an accepted stream continues until the speaker
    changes or the input ends, and then has a `monitor_result`.
    """

    def __init__(
        self,
        decoder: StreamDecoder,
        run_task: Callable[[AnalysisTask], TaskResult],
        add_to_history: Callable[[FloatArray], None] | None = None,
        monitor: MonitorDecoder | None = None,
    ) -> None:
        self._monitor = monitor
        self._decoder, self._run_task, self._add_to_history = decoder, run_task, add_to_history
        self._batch: list[FloatArray] = []  # fed after the verdict, and not yet in the replay history
        self._batch_size, self._max_batch_size = 0, _FIRST_BATCH_SAMPLES

    @property
    def is_listening(self) -> bool:
        """Whether another chunk would be used, for the verdict, for the replay history or for monitoring."""
        return self._is_decoder_listening or self._is_monitor_listening

    @property
    def monitor_result(self) -> MonitorResult | None:
        """None until a monitored, accepted stream has detected a speaker change or has ended."""
        return self._monitor.result if self._monitor else None

    @property
    def _is_decoder_listening(self) -> bool:
        verdict = self._decoder.verdict
        return verdict is None or bool(verdict.accepted and self._add_to_history and not self._decoder.is_closed)

    @property
    def _is_monitor_listening(self) -> bool:
        verdict = self._decoder.verdict
        return bool(self._monitor and not self._monitor.is_finished and (verdict is None or verdict.accepted))

    @property
    def speech_seconds(self) -> float:
        """The duration of the speech detected so far."""
        return self._decoder.speech_seconds

    def feed(self, chunk: Chunk) -> Verdict | None:
        """Process `chunk`, which holds samples or bytes in the stream's encoding. Return None until there is a verdict.

        A rejecting verdict is falsy, so test the result with `is not None`.
        """
        if self._is_decoder_listening:
            self._decoder.feed_chunk(chunk)
        if self._monitor and self._is_monitor_listening:
            self._monitor.feed_chunk(chunk)
        return self._run_pending_tasks()

    def finish(self) -> Verdict:
        """End the input, and return the verdict on the audio so far."""
        self._decoder.close_input()
        if self._monitor:
            self._monitor.close_input()
        verdict = self._run_pending_tasks()
        assert verdict is not None, "the end of the input always leads to a verdict"
        return verdict

    def _run_pending_tasks(self) -> Verdict | None:
        while task := self._decoder.get_next_task():
            if self._add_to_history and isinstance(task, DecisionTask):
                task = self._decoder.attach_unscored_audio(task)
            self._decoder.apply_result(self._run_task(task))
        verdict = self._decoder.verdict
        if self._add_to_history and verdict is not None and verdict.accepted:
            self._record_queued_audio(self._add_to_history)
        if self._monitor and verdict is not None and verdict.accepted:
            self._monitor.skip_audio(self._decoder.audio_seconds)
            while task := self._monitor.get_next_task():
                self._monitor.apply_result(self._run_task(task))
        return verdict

    def _record_queued_audio(self, add_to_history: Callable[[FloatArray], None]) -> None:
        """Add queued audio to the replay history in batches. Each takes a history entry, so the batch size doubles."""
        if len(samples := self._decoder.read_queued_audio()):
            self._batch.append(samples)
            self._batch_size += len(samples)
        if self._batch and (self._batch_size >= self._max_batch_size or self._decoder.is_closed):
            add_to_history(preprocess_waveform(np.concatenate(self._batch)))
            self._batch, self._batch_size, self._max_batch_size = [], 0, 2 * self._max_batch_size
