import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import signal

from speakerver.audio import SAMPLE_RATE, augment
from speakerver.enrollment.augmentation import augment_segment
from speakerver.features.spectrum import BIN_FREQUENCIES, compute_power_spectrum
from speakerver.features.vad import Segment


def generate_pulse_train(frequency, size=2 * SAMPLE_RATE):
    """Return a pulse train with fundamental `frequency`, filtered to the telephone band."""
    pulses = np.diff(np.floor(np.arange(size + 1) * frequency / SAMPLE_RATE))
    return signal.sosfilt(signal.butter(8, [300, 3400], "band", fs=SAMPLE_RATE, output="sos"), pulses).astype("f")


def estimate_pitch(samples):
    return SAMPLE_RATE / (100 + signal.correlate(samples, samples)[len(samples) + 99 :][:110].argmax())


def measure_high_band_db(samples):
    power = compute_power_spectrum(samples).mean(0)
    return 10 * np.log10(power[BIN_FREQUENCIES > 4200].sum() / power.sum())


@pytest.mark.parametrize("factor", [0.8, 1.25])
def test_shift_voice_changes_pitch_and_preserves_bandwidth(factor):
    shifted = augment.shift_voice(generate_pulse_train(100), factor)
    assert estimate_pitch(shifted) == pytest.approx(100 * factor, rel=0.01)
    before, after = (compute_power_spectrum(samples).mean(0) for samples in (generate_pulse_train(100), shifted))
    edges = [BIN_FREQUENCIES[np.searchsorted(power.cumsum() / power.sum(), 0.95)] for power in (before, after)]
    assert edges[1] == pytest.approx(edges[0], rel=0.05)


@given(st.integers(600, 20_000), st.sampled_from([0.8, 1.25]), st.sampled_from([0, 1e-6, 1, 1e4]))
def test_shift_voice_handles_any_length_and_level(size, factor, level):
    shifted = augment.shift_voice(np.float32(level) * generate_pulse_train(160, size), factor)
    assert len(shifted) == round(size / factor)
    assert np.isfinite(shifted).all()


@given(st.integers(0, 1000))
def test_telephone_channel_removes_high_frequencies(seed):
    rng = np.random.default_rng(seed)
    assert measure_high_band_db(augment.simulate_channel(rng.standard_normal(8000, np.float32), "telephone", rng)) < -40


@given(st.floats(-10, 40))
def test_mix_at_snr_gives_the_requested_ratio(snr_db):
    speech = generate_pulse_train(100, 4096)
    added = augment.mix_at_snr(speech, augment.draw_noise(4096, np.random.default_rng(0)), snr_db) - speech
    assert 10 * np.log10((speech @ speech) / (added @ added)) == pytest.approx(snr_db, abs=0.01)


@pytest.mark.parametrize("augmentation", ["room noise", "telephone", "noise"])
def test_augmented_segment_differs_and_keeps_its_frame_count(augmentation):
    segment = Segment(generate_pulse_train(120))
    changed = augment_segment(segment, augmentation, np.random.default_rng(0))
    assert changed.power.shape == segment.power.shape
    assert np.corrcoef(changed.power.ravel(), segment.power.ravel())[0, 1] < 0.99
