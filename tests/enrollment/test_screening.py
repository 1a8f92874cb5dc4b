import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.arrays import normalize_l2
from speakerver.audio.waveform import DecodeOptions
from speakerver.enrollment.screening import exceeds_outlier_limit, find_outlier_candidates, find_outlier_recordings
from speakerver.features import vad
from speakerver.features.vad import Speech
from speakerver.models.model import Model


def draw_embeddings(rng, speakers):
    return normalize_l2(rng.normal(size=(3, 64))[speakers] + 0.5 * rng.normal(size=(len(speakers), 64)))


@given(st.integers(0, 1000), st.integers(4, 12), st.integers(0, 3), st.integers(0, 1))
def test_all_minority_recordings_are_candidates_in_any_order(seed, majority_count, second_count, third_count):
    rng = np.random.default_rng(seed)
    speakers = rng.permutation(np.repeat([0, 1, 2], [majority_count + third_count, second_count, third_count]))
    assert (
        find_outlier_candidates(draw_embeddings(rng, speakers), np.full(len(speakers), 2.0)).tolist()
        == (speakers > 0).tolist()
    )


def test_shorter_of_two_recordings_is_a_candidate():
    assert find_outlier_candidates(np.ones((2, 4)) / 2, np.array([1.0, 3.0])).tolist() == [True, False]


@pytest.mark.parametrize(("is_outlier", "expected"), [([0, 0, 0], False), ([1, 1, 0], False), ([0, 0, 1], True)])
def test_outlier_limit_is_weighted_by_duration(is_outlier, expected):
    assert (
        exceeds_outlier_limit(np.array(is_outlier, bool), [Speech(seconds=seconds) for seconds in (1, 1, 8)])
        == expected
    )


@pytest.fixture(scope="module")
def speech_loader(demo_directory):
    def detect_demo_speech(name, index, seconds=None):
        samples = (
            vad.detect_speech(DecodeOptions().load(demo_directory / f"enroll/synthetic-{name}/{index:02}.flac"))
            .segments[0]
            .samples
        )
        return vad.detect_speech(samples[: seconds and int(seconds * 16_000)])

    return detect_demo_speech


def test_outliers_do_not_depend_on_the_order_of_recordings(speech_loader):
    recordings = [*(speech_loader("bass", index) for index in range(5)), speech_loader("alto", 0)]
    for order in (np.arange(6), np.array([5, 3, 0, 4, 2, 1])):
        outliers = find_outlier_recordings(Model.load("small"), [recordings[index] for index in order])
        assert order[outliers].tolist() == [5]


@pytest.mark.parametrize(("short_count", "outlier_count"), [(1, 0), (4, 4)])
def test_short_outliers_are_dropped_only_above_duration_limit(speech_loader, short_count, outlier_count):
    recordings = [speech_loader("bass", index) for index in range(6)]
    recordings += [speech_loader("alto", index, 0.9) for index in range(short_count)]
    assert find_outlier_recordings(Model.load("small"), recordings).sum() == outlier_count


def test_short_outlier_is_dropped_if_a_long_one_is(speech_loader):
    recordings = [*(speech_loader("bass", index) for index in range(6)), speech_loader("alto", 0)]
    recordings.append(speech_loader("alto", 1, 0.9))
    assert np.flatnonzero(find_outlier_recordings(Model.load("small"), recordings)).tolist() == [6, 7]


def test_majority_is_never_reduced_to_a_few_short_recordings():
    embeddings = np.array([[1.0, 0.0]] * 3 + [[0.0, 1.0]])
    assert find_outlier_candidates(embeddings, np.array([3, 3, 3, 3])).tolist() == [False] * 3 + [True]
    assert not find_outlier_candidates(embeddings, np.array([0.4, 0.4, 0.4, 9])).any()
