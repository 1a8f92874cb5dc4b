from types import SimpleNamespace

import numpy as np
import pytest

from speakerver.arrays import normalize_l2
from speakerver.backends.gallery import MAX_EXHAUSTIVE_COUNT, SHORTLIST_SIZE, Gallery
from speakerver.backends.voice_index import VoiceIndex
from speakerver.models.config import BUILT_IN_ENCODER_CONFIG

EMBEDDINGS = normalize_l2(np.random.default_rng(0).normal(size=(3 * MAX_EXHAUSTIVE_COUNT, 16)))
PROBE = SimpleNamespace(embedding=EMBEDDINGS[7])


def select_ids(speaker_count, top=5, is_outdated=False, damaged=()):
    index = VoiceIndex(SimpleNamespace(is_outdated=is_outdated, config=BUILT_IN_ENCODER_CONFIG))
    for number, embedding in enumerate(EMBEDDINGS[:speaker_count]):
        index.add_profile(number, embedding)
    gallery = Gallery(index, lambda number: None if number in damaged else SimpleNamespace(names=[number]))
    speakers = gallery.select_shortlist(PROBE, top)
    return speakers and speakers.names


@pytest.mark.parametrize(
    ("top", "is_outdated", "expected_count"),
    [(1, False, SHORTLIST_SIZE), (30, False, 60), (1, True, MAX_EXHAUSTIVE_COUNT)],
)
def test_shortlist_has_the_nearest_speakers_in_order(top, is_outdated, expected_count):
    expected = np.argsort(-EMBEDDINGS @ PROBE.embedding)[:expected_count].tolist()
    assert select_ids(len(EMBEDDINGS), top, is_outdated) == expected


def test_small_gallery_and_long_ranking_score_every_speaker():
    assert len(select_ids(MAX_EXHAUSTIVE_COUNT)) == MAX_EXHAUSTIVE_COUNT
    assert len(select_ids(len(EMBEDDINGS), top=len(EMBEDDINGS))) == len(EMBEDDINGS)


def test_speakers_that_cannot_be_loaded_are_skipped():
    assert select_ids(3, damaged={1}) == [0, 2]
    assert select_ids(2, damaged={0, 1}) is None
