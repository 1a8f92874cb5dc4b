import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.models.cohort import TOP_COUNT, build_cohort, compute_cohort_statistics


@given(st.integers(4, 40))
def test_entries_average_disjoint_groups_of_four_speakers(speaker_count):
    cohort = build_cohort(np.eye(speaker_count))
    np.testing.assert_allclose(np.sort(cohort)[:, -4:], 0.5)
    assert (len(cohort), np.count_nonzero(cohort, axis=0).max()) == (speaker_count // 4, 1)


def test_entry_groups_nearest_neighbors():
    np.testing.assert_allclose(build_cohort(np.tile(np.eye(2), (4, 1))), np.eye(2))


def test_statistics_use_only_the_highest_cosines():
    cosines = np.random.default_rng(0).permutation(np.repeat([-0.9, 0.2, 0.4], TOP_COUNT // 2))
    assert compute_cohort_statistics(cosines[:, None], np.ones(1)) == pytest.approx((0.3, 0.1))
