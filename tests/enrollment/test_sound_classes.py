import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.arrays import QuantizedMatrix, deserialize_arrays, normalize_l2, serialize_arrays
from speakerver.backends.mlp import compute_logits
from speakerver.encoders.onnx_encoder import VECTOR_NORM
from speakerver.enrollment.sound_classes import create_sound_classes, measure_recurrence
from speakerver.mlp import Network
from speakerver.models.config import SoundClassConfig
from speakerver.models.ensemble import MLPEnsemble

CONFIG = SoundClassConfig()
seeds = st.integers(0, 1000)


def draw_vectors(rng, count, mean=0):
    return (VECTOR_NORM * normalize_l2(rng.normal(size=(count, 40)) + mean)).astype(np.float32)


def draw_networks(rng, class_count, hidden_size):
    return [
        Network(*(rng.normal(size=shape) for shape in [(40, hidden_size), hidden_size, (hidden_size, 1), 1]))
        for _ in range(class_count)
    ]


@given(seeds, st.lists(st.tuples(st.integers(1, 5), st.integers(1, 4)), min_size=1, max_size=4))
def test_batched_ensemble_returns_each_speakers_maximum_logit(seed, shapes):
    rng = np.random.default_rng(seed)
    speakers, rows = [draw_networks(rng, *shape) for shape in shapes], draw_vectors(rng, 7) / 8
    stored = [
        MLPEnsemble.from_arrays(deserialize_arrays(serialize_arrays(MLPEnsemble.from_networks(networks).to_arrays())))
        for networks in speakers
    ]
    expected = np.hstack(
        [np.max([network.compute_activations(rows) for network in networks], 0) for networks in speakers]
    )
    np.testing.assert_allclose(compute_logits(stored, rows).T, expected, atol=0.05)
    assert compute_logits(stored, rows[:0]).T.shape == (0, len(shapes))


@given(seeds, st.floats(1e-6, 1e6))
def test_quantization_error_is_at_most_half_a_step(seed, size):
    rows = np.vstack([size * draw_vectors(np.random.default_rng(seed), 3), np.zeros(40)])
    assert np.all(
        np.abs(QuantizedMatrix.quantize(rows).dequantize() - rows) <= np.abs(rows).max(1, keepdims=True) / 253
    )


@given(seeds, st.integers(1, 300))
def test_each_vector_belongs_to_exactly_one_class(seed, count):
    rng = np.random.default_rng(seed)
    targets = draw_vectors(rng, count)
    jobs = create_sound_classes(targets, draw_vectors(rng, 200), 16, CONFIG, VECTOR_NORM, seed).jobs
    positives = np.concatenate([job.patterns[job.labels == 1] for job in jobs])
    assert 1 <= len(jobs) <= 16
    assert sorted(map(tuple, positives)) == sorted(map(tuple, targets))


def test_class_negatives_are_nearest_background_vectors():
    rng = np.random.default_rng(0)
    first, second = 20 * np.eye(40)[:2]
    targets, background = (
        np.vstack([draw_vectors(rng, count, first), draw_vectors(rng, count, second)]) for count in (20, 100)
    )
    jobs = create_sound_classes(targets, background, 2, CONFIG, VECTOR_NORM, 0).jobs
    assert [set(job.patterns.argmax(1)) for job in jobs] == [{0}, {1}]


def test_recurrence_counts_only_distant_or_retained_frames():
    frames = draw_vectors(np.random.default_rng(0), 30)
    stretched, repeated = np.repeat(frames, 10, 0), np.tile(frames, (2, 1))
    assert measure_recurrence(stretched, frames[:0], CONFIG) < 0.5
    assert (
        measure_recurrence(repeated, frames[:0], CONFIG)
        == measure_recurrence(stretched, frames, CONFIG)
        == pytest.approx(1)
    )
