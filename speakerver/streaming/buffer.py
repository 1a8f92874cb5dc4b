"""The buffered audio of a stream, with energy-based estimates of its speech and pause durations."""

import numpy as np

from speakerver.arrays import BoolArray, FloatArray
from speakerver.audio.live import BLOCK_SAMPLES
from speakerver.features import vad
from speakerver.features.spectrum import FRAMES_PER_SECOND, HOP

MAX_PAUSE_SECONDS = 2.5  # longer pauses are shortened, so that silence costs neither CPU time nor memory

_BLOCK_FRAMES = BLOCK_SAMPLES // HOP
_MAX_PAUSE_BLOCKS = round(MAX_PAUSE_SECONDS * FRAMES_PER_SECOND / _BLOCK_FRAMES) + 1
_CONTEXT_FRAMES = 400  # kept from before the open window, to estimate the speech and noise levels


class AudioBuffer:
    """The closed windows of a stream, and the open window to which blocks are appended."""

    def __init__(self) -> None:
        self._closed_windows: list[FloatArray] = []
        self._open_blocks: list[FloatArray] = []
        self._energy: FloatArray = np.zeros(0, np.float32)  # of each frame of the context and the open window
        self._is_active: BoolArray = np.zeros(0, bool)
        self._window_start_frame = 0

    def add_block(self, block: FloatArray) -> None:
        """Append `block`. If the pause before it exceeds `MAX_PAUSE_SECONDS`, drop a block from the pause's middle."""
        if (
            len(self._open_blocks) > _MAX_PAUSE_BLOCKS
            and not self._is_active[-_MAX_PAUSE_BLOCKS * _BLOCK_FRAMES :].any()
        ):
            block_index = -_MAX_PAUSE_BLOCKS // 2
            del self._open_blocks[block_index]
            self._energy = np.delete(self._energy, block_index * _BLOCK_FRAMES + np.arange(_BLOCK_FRAMES))
        self._append_samples(block)

    @property
    def active_seconds(self) -> float:
        """The duration of the open window's active frames, which may be speech or non-speech."""
        return int(np.count_nonzero(self._is_active[self._window_start_frame :])) / FRAMES_PER_SECOND

    @property
    def pause_seconds(self) -> float:
        """The time since the last active frame, or 0 if there is none."""
        return int(self._is_active[::-1].argmax()) / FRAMES_PER_SECOND

    @property
    def max_gap_seconds(self) -> float:
        """The longest gap between two active frames of the context and the open window."""
        return int(np.diff(np.flatnonzero(self._is_active)).max(initial=0)) / FRAMES_PER_SECOND

    def get_open_window(self) -> FloatArray:
        return concatenate_samples(self._open_blocks)

    def get_samples(self, end: int | None = None) -> FloatArray:
        """Return the closed windows, followed by the open window up to its sample `end`."""
        return concatenate_samples([*self._closed_windows, self.get_open_window()[:end]])

    def replace_open_window(self, samples: FloatArray) -> None:
        self._open_blocks, self._energy = [], self._energy[: self._window_start_frame]
        self._append_samples(samples)

    def close_window(self) -> None:
        self._closed_windows.append(self.get_open_window())
        self._open_blocks = []
        self._energy, self._is_active = self._energy[-_CONTEXT_FRAMES:], self._is_active[-_CONTEXT_FRAMES:]
        self._window_start_frame = len(self._energy)

    def discard_closed_windows(self) -> None:
        self._closed_windows = []

    def _append_samples(self, samples: FloatArray) -> None:
        self._open_blocks.append(samples)
        self._energy = np.concatenate([self._energy, vad.compute_frame_energy(samples)])
        self._is_active = vad.detect_active_frames(self._energy, include_stationary=False)


def concatenate_samples(parts: list[FloatArray]) -> FloatArray:
    """Return `parts` as one array, which is empty if there are none."""
    return np.concatenate([np.zeros(0, np.float32), *parts])
