import numpy as np
import pytest

from speakerver.errors import InputError
from speakerver.models.background import fit_mixture


def compute_speaker_weights(offsets, counts):
    """Return each speaker's weight in each component mean, read from a small one-hot marker in their vectors."""
    rng, marker_scale = np.random.default_rng(0), 1e-3
    markers = marker_scale * np.eye(len(offsets))
    speakers = zip(offsets, counts, markers, strict=True)
    mixture = fit_mixture(
        [
            np.hstack([offset + rng.normal(size=(count, 5)), np.tile(marker, (count, 1))])
            for offset, count, marker in speakers
        ]
    )
    assert mixture.weights.sum() == pytest.approx(1)
    return mixture.means[:, 5:] / marker_scale


@pytest.mark.parametrize(
    ("offsets", "counts"),
    [([0] * 11 + [100], [200] * 12), (100 * np.arange(8), [200] * 8), ([0] * 6, [3000] + [60] * 5)],
    ids=["one outlier", "all far apart", "one dominant speaker"],
)
def test_speaker_weight_in_a_mean_is_at_most_one_quarter(offsets, counts):
    assert compute_speaker_weights(offsets, counts).max() < 0.2501


def test_mixture_requires_four_speakers():
    with pytest.raises(InputError, match="at least 4"):
        compute_speaker_weights([0] * 3, [200] * 3)
