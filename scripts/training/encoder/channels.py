"""Random rooms, microphones, band limits, codecs and noise suppressors, applied to a whole batch on its device.

Tensors are shaped (channels, examples, ...): the examples of one row go through the same channel.
"""

from collections.abc import Callable

import torch
from encoder.corpus import EXCERPT_LENGTH, Corpus
from torch import Tensor
from torch.nn import functional

from speakerver.audio import SAMPLE_RATE
from speakerver.features.spectrum import FFT_SIZE


def draw_uniform(low: float, high: float, *shape: int) -> Tensor:
    return torch.empty(shape).uniform_(low, high)


def apply_to_fraction(fraction: float, transform: Callable[[Tensor], Tensor], rows: Tensor) -> None:
    """Apply `transform` in place to a random `fraction` of the rows."""
    if count := round(fraction * len(rows)):
        indices = torch.rand(len(rows)).argsort()[:count]
        rows[indices] = transform(rows[indices])


def _draw_entries(bank: Tensor, count: int) -> Tensor:
    return bank[torch.randint(len(bank), (count, 1))]


def _compute_norms(bins: Tensor) -> Tensor:
    return torch.view_as_real(bins).flatten(-2).norm(dim=-1, keepdim=True)


class ChannelSimulator:
    def __init__(self, corpus: Corpus) -> None:
        self.rooms, self.microphones = torch.tensor(corpus.rooms), torch.tensor(corpus.microphones)
        self.noises = torch.fft.rfft(torch.tensor(corpus.noises).float())
        self.frequencies = torch.fft.rfftfreq(EXCERPT_LENGTH, 1 / SAMPLE_RATE)
        self.window = torch.hann_window(FFT_SIZE, periodic=False)

    def compute_power(self, bins: Tensor, hop: int, frames: int, strength: float) -> Tensor:
        """Return the power spectra, (channels, examples, frames, 257), of excerpts given by their Fourier bins."""
        apply_to_fraction(0.35 * strength, lambda rows: rows * _draw_entries(self.rooms, len(rows)), bins)
        apply_to_fraction(0.6 * strength, self._add_noise, bins)
        apply_to_fraction(0.85, lambda rows: rows * _draw_entries(self.microphones, len(rows)), bins)
        apply_to_fraction(0.42 * strength**0.5, self._limit_band, bins)
        samples = torch.fft.irfft(bins)
        samples /= samples.norm(dim=-1, keepdim=True) / EXCERPT_LENGTH**0.5 + 1e-9
        apply_to_fraction(
            0.06 * strength, lambda rows: torch.tanh(rows * draw_uniform(0.1, 0.6, len(rows), 1, 1)), samples
        )
        spectra = torch.fft.rfft(samples.unfold(-1, FFT_SIZE, hop)[:, :, :frames] * self.window)
        power = torch.addcmul(spectra.real.square(), spectra.imag, spectra.imag)
        apply_to_fraction(0.2 * strength, _suppress_noise, power)
        apply_to_fraction(0.25 * strength, _add_codec_noise, power)
        return power

    def _add_noise(self, bins: Tensor) -> Tensor:
        noise = _draw_entries(self.noises, len(bins))
        ratio = _compute_norms(bins) / (_compute_norms(noise) + 1e-3)
        return bins + noise * (ratio * 10 ** (-draw_uniform(5, 35, len(bins), 1, 1) / 20))

    def _limit_band(self, bins: Tensor) -> Tensor:
        shape = (len(bins), 1, 1)
        telephone = torch.rand(shape) < 0.68
        low = torch.where(telephone, draw_uniform(-150, 400, *shape), draw_uniform(-200, 200, *shape)).clamp(min=1)
        high = torch.where(telephone, draw_uniform(3200, 4400, *shape), 20_000)
        cutoff = torch.where(telephone, draw_uniform(3800, 4100, *shape), draw_uniform(5000, 8000, *shape))
        order = draw_uniform(2, 8, *shape)
        attenuation = (1 + (low / (self.frequencies + 1)) ** (2 * order)) * (
            1 + (self.frequencies / high) ** (8 * order)
        )
        return bins * (attenuation.rsqrt() * ((cutoff - self.frequencies) / 250).clamp(0, 1) ** 2)


def _smooth_spectra(power: Tensor, frames: int, bins: int) -> Tensor:
    padded = functional.pad(power, (bins // 2, bins // 2, frames // 2, frames // 2))
    sums = sum(padded[..., offset : offset + power.shape[-1]] for offset in range(bins))
    return sum(sums[..., offset : offset + power.shape[-2], :] for offset in range(frames)) / (frames * bins)


def _suppress_noise(power: Tensor) -> Tensor:
    """Return the spectra after spectral subtraction or gating."""
    shape = (len(power), 1, 1, 1)
    smooth = _smooth_spectra(power, 3, 3) + 1e-12
    noise_floor = smooth[:, :, ::8].sort(2)[0][:, :, 2:3] * draw_uniform(1, 6, *shape)
    gate = smooth.amax((2, 3), keepdim=True) * 10 ** draw_uniform(-7, -4, *shape)
    gains = torch.maximum(1 - torch.maximum(noise_floor, gate) / smooth, 10 ** draw_uniform(-2.5, -0.7, *shape))
    return power * gains ** draw_uniform(1, 2.5, *shape)


def _add_codec_noise(power: Tensor) -> Tensor:
    """Return the spectra with a codec's noise, which follows the signal: its envelope, or only its level."""
    shape = (len(power), 1, 1, 1)
    passband = power.mean(2, keepdim=True)
    passband = passband / (passband + 1e-4 * passband.mean(3, keepdim=True))
    shaped = _smooth_spectra(power, 1, 11) * 10 ** draw_uniform(-2.2, -0.7, *shape)
    white = power.mean(3, keepdim=True) * passband * 10 ** draw_uniform(-4, -1.7, *shape)
    deviation = ((shaped + white) / 2).sqrt()
    return (power.sqrt() + deviation * torch.randn_like(power)) ** 2 + (deviation * torch.randn_like(power)) ** 2
