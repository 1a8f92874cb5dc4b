import subprocess
import sys

import librosa
import numpy as np
import pytest
import soxr
from hypothesis import given
from hypothesis import strategies as st
from measure_prompts import (
    PROMPT_KINDS,
    THRESHOLD,
    measure_margins,
    read_set,
    remove_pauses,
    train_models,
)

from speakerver.arrays import deserialize_arrays, serialize_arrays
from speakerver.errors import InputError
from speakerver.models.digit_config import DigitConfig
from speakerver.prompts import DIGITS, DigitModel, parse_digits, search
from speakerver.prompts.enrollment import train_digit_model
from speakerver.prompts.features import get_mel_filters

MIN_CORRECT_PASS_RATE, MAX_RANDOM_PASS_RATE, MAX_NEAR_MISS_PASS_RATE = 0.95, 0.005, 0.03


def run_training(recordings, previous=None):
    return train_digit_model(recordings, previous, DigitConfig())


def train_model(recordings, previous=None):
    return run_training(recordings, previous).model


@pytest.fixture(scope="module")
def speakers(demo_directory):
    return read_set(demo_directory)


@pytest.fixture(scope="module")
def alto(speakers):
    return speakers["synthetic-alto"]


@pytest.fixture(scope="module")
def model(alto):
    return train_model(alto.enroll)


def is_accurate(model, recordings):
    def substitute_digit(transcript):
        return transcript[:1] + str((int(transcript[1]) + 3) % 10) + transcript[2:]

    return all(
        model.check_prompt(samples, transcript).passed
        and not model.check_prompt(samples, substitute_digit(transcript)).passed
        for samples, transcript in recordings
    )


@pytest.mark.parametrize("text", ["4827", "4 8 2 7", " 48-27\r\n", "4, 8, 2, 7.", "４８２７", "٤٨٢٧", "4\u00a08\t2 7"])
def test_parse_digits_accepts_separators_and_unicode_digits(text):
    assert parse_digits(text) == "4827"


@pytest.mark.parametrize(
    "text", ["one six seven zero", "One, Six, Seven, OH.", "one-6-seven-0", "1670.0", "1670,0", "1.6.7.0"]
)
def test_parse_digits_accepts_english_words_and_spreadsheet_numbers(text):
    assert parse_digits(text) == "1670"


@pytest.mark.parametrize("text", ["", " - ", "forty eight", "4 8 go", "4½", "48x"])
def test_parse_digits_returns_none_for_other_text(text):
    assert parse_digits(text) is None


@given(st.text())
def test_parse_digits_returns_ascii_digits_or_none(text):
    digits = parse_digits(text)
    assert digits is None or (digits and set(digits) <= set(DIGITS) and parse_digits(digits) == digits)


def test_mel_filters_match_librosa():
    pre_emphasis = np.abs(np.fft.rfft([1, -0.97], 512)) ** 2
    expected = (
        100 * (librosa.filters.mel(sr=16000, n_fft=512, n_mels=24, fmin=100, fmax=6500, htk=True) * pre_emphasis).T
    )
    filters = get_mel_filters()
    np.testing.assert_allclose(np.pad(filters, ((0, len(expected) - len(filters)), (0, 0))), expected, atol=1e-3)


def enumerate_durations(states, frame_count):
    """Yield every assignment of `frame_count` frames to `states`. True marks a pause, which may take no frames."""
    if not states:
        yield from [()] if frame_count == 0 else []
        return
    for length in range(0 if states[0] else 1, frame_count + 1):
        yield from ((length, *rest) for rest in enumerate_durations(states[1:], frame_count - length))


@given(st.integers(0, 1000))
def test_occupancy_equals_sum_over_all_paths(seed):
    is_pause = (True, False, False, True, False, True)
    scores = np.random.default_rng(seed).normal(size=(6, 6))
    expected = np.zeros_like(scores)
    for lengths in enumerate_durations(is_pause, 6):
        visited = np.repeat(range(6), lengths), range(6)
        expected[visited] += np.exp(scores[visited].sum())
    np.testing.assert_allclose(
        search.compute_occupancy(scores, np.array(is_pause)), expected / expected.sum(0), atol=1e-6
    )


@given(st.integers(0, 1000), st.lists(st.integers(0, 1), min_size=1, max_size=2))
def test_competitor_score_is_maximum_over_other_strings(seed, prompt):
    rng = np.random.default_rng(seed)
    words, pause = rng.normal(size=(2, 2, 14)), rng.normal(size=14)
    config = DigitConfig()
    other_scores = [
        search.score_hypotheses(words, pause, np.array(string), config)[0]
        + config.length_mismatch_bonus * (size != len(prompt))
        for size in range(1, len(prompt) + 2)
        for string in np.ndindex((2,) * size)
        if list(string) != prompt
    ]
    _, competitor_score, _ = search.score_hypotheses(words, pause, np.array(prompt), config)
    assert competitor_score == pytest.approx(max(*other_scores, pause.sum() + config.length_mismatch_bonus), abs=1e-4)


def test_check_passes_only_the_transcript(model, alto):
    samples, transcript = alto.test[0]
    assert transcript == "3498"
    incorrect_prompts = ["3499", "4398", "349", "498", "34981", "34498", "1725", "3"]
    assert [prompt for prompt in [transcript, *incorrect_prompts] if model.check_prompt(samples, prompt).passed] == [
        transcript
    ]


def test_pass_rates_meet_limits_without_pauses(speakers):
    margins = measure_margins(train_models(speakers, remove_pauses), speakers, remove_pauses)
    assert np.mean(margins.pop("Right prompt") > THRESHOLD) >= MIN_CORRECT_PASS_RATE
    assert np.mean(np.concatenate(list(margins.values())) > THRESHOLD) <= MAX_NEAR_MISS_PASS_RATE


@pytest.mark.parametrize(
    "transform",
    [
        lambda samples: samples / 100,
        lambda samples: np.pad(samples, 70 * 16000),
        lambda samples: soxr.resample(soxr.resample(samples, 16000, 8000), 8000, 16000),
    ],
    ids=["quiet", "long pauses", "telephone"],
)
def test_check_is_robust_to_gain_padding_and_bandwidth(model, alto, transform):
    assert is_accurate(model, [(transform(samples), transcript) for samples, transcript in alto.test[:3]])


@given(st.sampled_from([0, 1, 600, 5000, 40000]), st.sampled_from([0, 1e-9, 1]), st.text(DIGITS, min_size=1))
def test_check_rejects_noise_and_silence(model, length, level, prompt):
    check = model.check_prompt((level * np.random.default_rng(length).normal(size=length)).astype(np.float32), prompt)
    assert not check.passed
    assert not np.isnan(check.margin)


def test_check_raises_for_non_digit_prompt(model, alto):
    with pytest.raises(InputError, match="4x2"):
        model.check_prompt(alto.test[0][0], "4x2")


def test_incremental_training_enrolls_all_digits(alto):
    model = train_model(alto.enroll[:1])
    assert model.missing_digits == "013589"
    assert not model.check_prompt(*alto.test[0]).passed
    for recording in alto.enroll[1:8]:
        model = train_model(
            [recording], DigitModel.from_arrays(deserialize_arrays(serialize_arrays(model.to_arrays())))
        )
    assert model.missing_digits == ""
    assert is_accurate(model, alto.test)


def test_training_rejects_implausible_durations(alto):
    assert run_training([(alto.enroll[0][0], DIGITS * 9), (np.zeros(16000, np.float32), "12")]) == (None, [0, 1])


def test_training_keeps_all_correct_transcripts(speakers):
    assert [run_training(speaker.enroll).mismatched_indices for speaker in speakers.values()] == [[]] * len(speakers)


def test_training_drops_swapped_transcripts(alto):
    (first, first_text), (second, second_text), *rest = alto.enroll
    model, mismatched_indices = run_training([(first, second_text), (second, first_text), *rest])
    assert mismatched_indices == [0, 1]
    assert is_accurate(model, alto.test)


def test_training_rejects_transcripts_shifted_by_one_row(alto):
    audio, texts = zip(*alto.enroll, strict=True)
    assert train_model(list(zip(audio, texts[1:] + texts[:1], strict=True))) is None


def test_added_recording_is_checked_against_retained_examples(model, alto):
    assert run_training([(alto.test[0][0], alto.test[1][1])], model) == (None, [0])


def test_model_from_one_long_recording_is_accurate_and_extensible(alto):
    joined = (
        np.concatenate([samples for samples, _ in alto.enroll]),
        "".join(transcript for _, transcript in alto.enroll),
    )
    model = train_model([joined])
    assert is_accurate(model, alto.test)
    assert is_accurate(train_model(alto.test[:1], model), alto.test[1:])


def test_serialized_model_is_bounded_and_check_needs_no_examples(alto):
    slow = [(soxr.resample(samples, 16000, 24000), transcript) for samples, transcript in alto.enroll + alto.test]
    model = train_model(slow * 3)
    assert len(serialize_arrays(model.to_arrays())) <= 90_000
    model_without_examples = DigitModel.from_arrays(
        {key: array for key, array in model.to_arrays().items() if not key.startswith("train_")}
    )
    assert model_without_examples.check_prompt(*slow[0]) == model.check_prompt(*slow[0])


def test_training_does_not_import_numba_scipy_or_librosa():
    program = """
import sys, numpy as np
from speakerver.prompts.enrollment import DigitConfig, train_digit_model
samples = np.random.default_rng(0).normal(size=16000).astype(np.float32)
train_digit_model([(samples, "12")], None, DigitConfig())
print(*{"numba", "scipy", "librosa"} & set(sys.modules))"""
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, check=True).stdout.strip() == b""


def test_pass_rates_meet_limits_on_real_speech(shared_directory):
    speakers = read_set(shared_directory / "speech/fsdd")
    passed = {
        kind: np.mean(margins > THRESHOLD)
        for kind, margins in measure_margins(train_models(speakers), speakers).items()
    }
    assert passed["Right prompt"] >= MIN_CORRECT_PASS_RATE
    assert passed["Random string"] <= MAX_RANDOM_PASS_RATE
    assert max(passed[kind] for kind in PROMPT_KINDS[2:]) <= MAX_NEAR_MISS_PASS_RATE


def test_training_rejects_one_repeated_word_transcribed_as_ten_digits(alto):
    samples, _ = alto.enroll[0]
    word, rng = samples[: len(samples) // 4], np.random.default_rng(0)
    recordings = [
        np.concatenate([soxr.resample(word, speed, 1) for speed in rng.uniform(0.95, 1.05, 5)]) for _ in range(6)
    ]
    assert (
        train_model(list(zip(recordings, ["01234", "56789", "70492", "83615", "29507", "14836"], strict=True))) is None
    )
