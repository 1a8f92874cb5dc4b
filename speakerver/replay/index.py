"""Search for candidate alignments of an excerpt to stored landmarks. `matching.py` scores them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from speakerver.arrays import FloatArray, IntArray
from speakerver.replay.landmarks import BIN_COUNT, EMPTY_LANDMARKS, FIRST_BIN, RECORDING_MARKER, Excerpt, Landmarks

type Spectra = NDArray[np.complex64]

TIME_SCALE_STEP = 0.035

_TIME_SCALES = 1 + TIME_SCALE_STEP * np.arange(-3, 4)
_RECORDING_GAP_FRAMES = 16
_VOTED_CANDIDATES = 3

# The peak density has bands wide enough that a change of pitch by 10% moves few peaks into another.
_BAND_COUNT = 6
_BANDS = (_BAND_COUNT * np.log1p(np.arange(BIN_COUNT) / FIRST_BIN) / np.log1p(BIN_COUNT / FIRST_BIN)).astype(np.intp)
_CELL_FRAMES = 2
_KERNEL_CELLS = 128  # holds the longest excerpt at the largest time scale
_FFT_CELLS = 512
_STEP_CELLS = _FFT_CELLS - _KERNEL_CELLS
_HIGH_PASS = (1 - np.exp(-2 * (np.pi * 3.5 * np.fft.rfftfreq(_FFT_CELLS)) ** 2)).astype(np.float32)


class Alignments(NamedTuple):
    """Linear maps from an excerpt's frames to an index's, as two arrays of equal length."""

    center_frames: NDArray[np.floating]  # in the index, of the excerpt's middle
    time_scales: NDArray[np.floating]  # frames of the index for each frame of the excerpt


class LandmarkIndex:
    """The landmarks of `recordings`, concatenated on one time axis. `frames` is ascending."""

    def __init__(self, recordings: Sequence[Landmarks]) -> None:
        gaps, self.bins = np.concatenate([EMPTY_LANDMARKS, *recordings]).T.copy()
        gaps[gaps == RECORDING_MARKER] = _RECORDING_GAP_FRAMES
        self.frames = np.cumsum(gaps, dtype=np.int32)
        self._frames_by_bin = self.frames[np.argsort(self.bins, kind="stable")]
        self._bin_counts = np.bincount(self.bins, minlength=BIN_COUNT)
        self._bin_ends = self._bin_counts.cumsum()
        self._density_spectra = self._compute_density_spectra()

    def vote_on_offsets(self, excerpt: Excerpt) -> Alignments:
        """Return the offsets at which most peaks coincide. One word is enough, if its speed and pitch are unchanged."""
        frame_count = len(excerpt.power)
        counts, ends = self._bin_counts[excerpt.peak_bins], self._bin_ends[excerpt.peak_bins]
        ranges = zip((ends - counts).tolist(), ends.tolist(), strict=True)
        end_frames = np.concatenate([self._frames_by_bin[start:end] for start, end in ranges], dtype=np.intp)
        end_frames += np.repeat(frame_count - excerpt.peak_frames, counts)
        votes = np.bincount(end_frames, minlength=2)
        best = _find_highest_peaks(votes[:-1] + votes[1:], _VOTED_CANDIDATES)  # a cut may fall between two frames
        return Alignments(best + (votes[best + 1] > votes[best]) - frame_count / 2, np.ones(len(best)))

    def correlate_densities(self, kernel_spectra: Spectra, count: int) -> Alignments:
        """Return the `count` highest cross-correlations of peak densities over all time scales, by overlap-save."""
        products = (kernel_spectra @ self._density_spectra).transpose(1, 2, 0)
        correlations = np.fft.irfft(products)[:, :, :_STEP_CELLS]
        lags = _find_highest_peaks(correlations.max(0).ravel(), count)
        scale_indices = correlations[:, *np.divmod(lags, _STEP_CELLS)].argmax(0)
        return Alignments((lags - _KERNEL_CELLS / 2) * _CELL_FRAMES, _TIME_SCALES[scale_indices])

    def _compute_density_spectra(self) -> Spectra:
        """Return the high-passed spectra of overlapping blocks of peak density, shape (frequencies, bands, blocks)."""
        cells = self.frames // _CELL_FRAMES + _KERNEL_CELLS
        cell_count = (int(cells.max(initial=0)) // _STEP_CELLS + 1) * _STEP_CELLS + _KERNEL_CELLS
        counts = np.bincount((_BANDS * cell_count).take(self.bins) + cells, minlength=_BAND_COUNT * cell_count)
        density = _compute_density(counts).reshape(_BAND_COUNT, cell_count)
        blocks = sliding_window_view(density, _FFT_CELLS, 1)[:, ::_STEP_CELLS]
        return np.ascontiguousarray((np.fft.rfft(blocks, norm="forward") * _HIGH_PASS).transpose(2, 0, 1))


def compute_kernel_spectra(excerpt: Excerpt) -> Spectra:
    """Return the conjugate spectra of the peak density of `excerpt`, shape (frequencies, time scales, bands)."""
    centered_frames = excerpt.peak_frames - len(excerpt.power) / 2
    fractions, cells = np.modf((_TIME_SCALES[:, None] * centered_frames - 0.5) / _CELL_FRAMES + _KERNEL_CELLS / 2)
    rows = np.arange(len(_TIME_SCALES))[:, None] * _BAND_COUNT + _BANDS[excerpt.peak_bins]
    # Each peak is shared between the two cells around it.
    indices = (rows * _KERNEL_CELLS + cells.astype(np.intp)).ravel()
    size = len(_TIME_SCALES) * _BAND_COUNT * _KERNEL_CELLS
    counts = np.bincount(indices, 1 - fractions.ravel(), size) + np.bincount(indices + 1, fractions.ravel(), size)
    kernels = _compute_density(counts).reshape(len(_TIME_SCALES), _BAND_COUNT, _KERNEL_CELLS)
    return np.conjugate(np.fft.rfft(kernels, _FFT_CELLS, norm="forward").transpose(2, 0, 1), order="C")


def _compute_density(counts: np.ndarray) -> FloatArray:
    """Return the square root of `counts`. Without variance stabilization, dense passages would match everything."""
    return np.sqrt(counts.astype(np.float32))


def _find_highest_peaks(values: np.ndarray, count: int) -> IntArray:
    """Return the indices of the `count` highest `values` that are not within 2 of a higher one. Modifies `values`."""
    indices = []
    for _ in range(count):
        indices.append(index := int(values.argmax()))
        values[max(index - 2, 0) : index + 3] = -1
    return np.array(indices)
