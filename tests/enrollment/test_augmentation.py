from collections import Counter

from hypothesis import given
from hypothesis import strategies as st

from speakerver.enrollment.augmentation import assign_augmentations

NAMES = ("a", "b", "c", "d", "e")


@given(st.integers(1, 40), st.integers(1, 60))
def test_augmentations_are_limited_and_evenly_used(segment_count, max_total):
    assigned = assign_augmentations(NAMES, segment_count, max_total)
    counts = Counter(name for names in assigned for name in names)
    assert len(assigned) == segment_count
    assert all(0 < len(names) == len(set(names)) for names in assigned)
    assert counts.total() <= max(max_total, segment_count)
    assert max(counts.values()) - min(counts[name] for name in NAMES) <= 1


def test_every_segment_gets_all_augmentations_without_a_limit():
    assert assign_augmentations(NAMES, 3, None) == [list(NAMES)] * 3
    assert assign_augmentations((), 2, 16) == [[], []]
