import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from speakerver.enrollment.embeddings import extract_excerpts, warp_fbank
from speakerver.features.vad import Segment

factors = st.floats(0.7, 1.4)


@given(st.integers(0, 1000), st.sampled_from([40, 80]), factors, factors)
def test_warping_preserves_values_of_each_band(seed, bands, formant_factor, pitch_factor):
    fbank = np.random.default_rng(seed).standard_normal((60, bands), np.float32)
    assert np.array_equal(np.sort(warp_fbank(fbank, formant_factor, pitch_factor), 0), np.sort(fbank, 0))


def test_warping_scales_formant_frequency():
    frequencies, modulation = np.geomspace(720, 8700, 82)[1:-1] - 700, np.sin(np.arange(400) / 5)
    noise = np.random.default_rng(0).normal(0, 0.3, (400, 80))
    fbank = modulation[:, None] * np.exp(-(((frequencies - 2000) / 250) ** 2)) + noise
    correlations = [np.corrcoef(band, modulation)[0, 1] for band in warp_fbank(fbank, 1.2, 1.2).T]
    assert abs(frequencies[np.argmax(correlations)] - 2400) < 130


@given(st.lists(st.integers(600, 40_000), min_size=1, max_size=4))
def test_excerpts_span_the_whole_speech(lengths):
    speech = np.arange(sum(lengths), dtype=np.float32)
    excerpts = extract_excerpts([Segment(part) for part in np.split(speech, np.cumsum(lengths)[:-1])], 4, 1.0)
    assert [len(excerpt) for excerpt in excerpts] == [min(len(speech), 16_000)] * 4
    assert (excerpts[0][0], excerpts[-1][-1]) == (0, speech[-1])
