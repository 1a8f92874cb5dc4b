"""Enrollment with a pretrained encoder: mean embeddings of the speech, its augmentations and its pseudo-impostors."""

import functools
from collections.abc import Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.augment import simulate_channel
from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.features.vad import Segment
from speakerver.models.profile import Embeddings

# (formant factor, pitch factor). The two differ, since the encoder still recognizes a speed-perturbed speaker.
_LOWER_SHIFTS = ((0.82, 0.75), (0.88, 1.25), (0.85, 1.35), (0.86, 0.8))
_HIGHER_SHIFTS = ((1.2, 1.35), (1.13, 0.8), (1.17, 0.72), (1.16, 1.25))

_AUGMENTATION_COUNT = 4
_AUGMENTATION_SECONDS, _PSEUDO_IMPOSTOR_SECONDS = 2.0, 1.6
_ENVELOPE_BANDWIDTH = 130  # Hz; finer spectral detail is treated as harmonics


def compute_enrollment_embeddings(
    encoder: PretrainedEncoder, segments: Sequence[Segment], *, augment: bool
) -> Embeddings:
    """Return the mean embeddings. Only model format 2 needs `augment`; without it, `augmented` equals `plain`."""
    plain, pseudo_impostors = encoder.compute_mean_embedding(segments), _embed_pseudo_impostors(encoder, segments)
    augmented = _embed_augmentations(encoder, segments).mean(0) if augment else plain
    return Embeddings(plain, augmented, pseudo_impostors[::2].mean(0), pseudo_impostors[1::2].mean(0))


def _embed_augmentations(encoder: PretrainedEncoder, segments: Sequence[Segment]) -> FloatArray:
    """Return embeddings of excerpts with simulated reverberation and noise."""
    rng, excerpts = np.random.default_rng(0), extract_excerpts(segments, _AUGMENTATION_COUNT, _AUGMENTATION_SECONDS)
    return np.array([encoder.embed(simulate_channel(samples, "room noise", rng)) for samples in excerpts])


def _embed_pseudo_impostors(encoder: PretrainedEncoder, segments: Sequence[Segment]) -> FloatArray:
    """Return embeddings of excerpts whose formants are shifted alternately down and up."""
    shifts = [shift for pair in zip(_LOWER_SHIFTS, _HIGHER_SHIFTS, strict=True) for shift in pair]
    fbanks = map(encoder.compute_fbank, extract_excerpts(segments, len(shifts), _PSEUDO_IMPOSTOR_SECONDS))
    return np.array(
        [encoder.embed_fbank(warp_fbank(fbank, *shift)) for fbank, shift in zip(fbanks, shifts, strict=True)]
    )


def extract_excerpts(segments: Sequence[Segment], count: int, seconds: float) -> list[FloatArray]:
    """Return `count` evenly spaced excerpts of at most `seconds` each. They overlap if the speech is short."""
    speech, size = np.concatenate([segment.samples_with_pauses for segment in segments]), round(seconds * SAMPLE_RATE)
    return [speech[start : start + size] for start in np.linspace(0, max(len(speech) - size, 0), count, dtype=int)]


def warp_fbank(fbank: FloatArray, formant_factor: float, pitch_factor: float) -> FloatArray:
    """Return `fbank`, shape (frames, bands), with its formant and harmonic frequencies scaled by the two factors.

    Each band's values are only permuted in time (histogram matching), which preserves band limits, noise floors and
    the effects of noise suppression exactly.
    """
    order = (fbank @ _create_warping_matrix(fbank.shape[1], formant_factor, pitch_factor)).argsort(0, kind="stable")
    warped = np.empty_like(fbank)
    np.put_along_axis(warped, order, np.sort(fbank, 0), 0)
    return warped


@functools.cache
def _create_warping_matrix(band_count: int, formant_factor: float, pitch_factor: float) -> FloatArray:
    frequencies = np.geomspace(20 + 700, SAMPLE_RATE / 2 + 700, band_count + 2)[1:-1] - 700  # evenly spaced in mels
    distances = (frequencies[:, None] - frequencies) / _ENVELOPE_BANDWIDTH
    envelope = np.exp(-(distances**2) / 2) * np.gradient(frequencies)[:, None]
    envelope /= envelope.sum(0)

    def scale_frequencies(factor: float) -> FloatArray:
        return np.array([np.interp(frequencies / factor, frequencies, row) for row in np.eye(band_count)])

    return envelope @ scale_frequencies(formant_factor) + (np.eye(band_count) - envelope) @ scale_frequencies(
        pitch_factor
    )
