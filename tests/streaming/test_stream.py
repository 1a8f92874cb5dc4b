import functools
import itertools
import pickle

import numpy as np
import pytest
import soundfile
import soxr
from hold_sounds import SOUND_KINDS, synthesize_hold_sound
from hypothesis import given, settings
from hypothesis import strategies as st

from speakerver import Verifier
from speakerver.audio.live import LiveAudio
from speakerver.errors import SpeakerChangedError, UnknownSpeakerError
from speakerver.streaming.analysis import ScoringTask

RATE = 16_000
BASS, ALTO = "synthetic-bass", "synthetic-alto"


@pytest.fixture(scope="module")
def load_speech(demo_directory):
    """A function that returns the concatenated test recordings of a speaker, by index."""

    @functools.cache
    def read_recording(name, index):
        return soundfile.read(demo_directory / "test" / name / f"{index:02}.flac", dtype="float32")[0]

    return lambda name, *indices: np.concatenate([read_recording(name, index) for index in indices])


@pytest.fixture(scope="module")
def digits(demo_directory):
    """The transcripts of the first two test recordings of `BASS`."""
    text = dict(line.split(maxsplit=1) for line in (demo_directory / "text").read_text().splitlines())
    return ["".join(text[f"test/{BASS}/{index:02}.flac"].split()) for index in (0, 1)]


@pytest.fixture(scope="module")
def shared_verifier(template_store):
    """A verifier for the tests that do not modify the store."""
    with Verifier(template_store) as verifier:
        yield verifier


def create_silence(seconds):
    return synthesize_hold_sound("silence", seconds)


def feed_stream(verifier, *sounds, **options):
    """Feed `sounds` to a new stream that claims `BASS`. Return the stream and its verdict, which may be None."""
    stream = verifier.stream(BASS, sample_rate=RATE, **options)
    return stream, stream.feed(np.concatenate(sounds))


def test_target_is_accepted_early_and_verdict_is_final(shared_verifier, load_speech):
    stream, verdict = feed_stream(shared_verifier, load_speech(BASS, 0, 1))
    assert verdict.accepted and verdict.score >= verdict.threshold
    assert stream.speech_seconds == verdict.speech_seconds < 1.5
    assert stream.feed(load_speech(ALTO, 0)) is stream.finish() is verdict


def test_short_impostor_stream_is_rejected_only_at_end_of_input(shared_verifier, load_speech):
    stream, verdict = feed_stream(shared_verifier, load_speech(ALTO, 0))
    assert verdict is None and stream.speech_seconds > 1
    assert stream.finish().code == "voice-mismatch"


def test_long_streams_accept_only_target_demo_speakers(shared_verifier, load_speech):
    names = [info.name for info in shared_verifier.speakers()]
    for claimed_name, speaker_name in itertools.product(names, names):
        stream = shared_verifier.stream(claimed_name, sample_rate=RATE)
        stream.feed(load_speech(speaker_name, *range(6)))
        assert stream.finish().accepted == (claimed_name == speaker_name), (claimed_name, speaker_name)


@pytest.mark.parametrize("model", ["paper", "large"])
def test_paper_and_large_models_score_speech_and_ignore_music(
    model, load_speech, demo_directory, tmp_path, fake_campplus
):
    with Verifier(tmp_path / "store.db", model, encoder=fake_campplus if model == "large" else None) as verifier:
        verifier.enroll(BASS, sorted((demo_directory / "enroll" / BASS).iterdir())[:4], force=True)
        target, impostor = (
            feed_stream(verifier, synthesize_hold_sound("band", 3), load_speech(name, 0, 1))[0].finish()
            for name in (BASS, ALTO)
        )
        assert target.score > impostor.score and target.speech_seconds < 3.2
        assert feed_stream(verifier, synthesize_hold_sound("cello", 5))[0].finish().code == "not-enough-speech"


@settings(max_examples=12)
@given(
    st.sampled_from([8000, RATE, 44_100]),
    st.sampled_from([(BASS, None), (ALTO, None), (BASS, "1234")]),
    st.lists(st.floats(0, 1), max_size=40).map(sorted),
)
def test_verdict_is_independent_of_chunk_boundaries(shared_verifier, load_speech, rate, case, split_fractions):
    samples = soxr.resample(np.append(synthesize_hold_sound("piano", 1.2), load_speech(case[0], 0, 1)), RATE, rate)
    single_chunk_stream, chunked_stream = (
        shared_verifier.stream(BASS, sample_rate=rate, prompt=case[1]) for _ in range(2)
    )
    single_chunk_stream.feed(samples)
    for chunk in np.split(samples, [int(fraction * len(samples)) for fraction in split_fractions]):
        chunked_stream.feed(chunk)
    assert chunked_stream.speech_seconds == single_chunk_stream.speech_seconds
    assert chunked_stream.finish() == single_chunk_stream.finish()


def test_tasks_are_picklable_and_window_length_is_bounded(shared_verifier, load_speech):
    entry, samples = shared_verifier.store.read_entry(BASS), load_speech(ALTO, *range(6), *range(6), *range(6))
    decoder, lengths = shared_verifier.create_decoder(entry, LiveAudio(RATE, 60), far=0.01, prompt=None), []
    decoder.feed_chunk(samples)
    while task := decoder.get_next_task():
        lengths += [len(task.samples) / RATE] * isinstance(task, ScoringTask)
        decoder.apply_result(
            pickle.loads(pickle.dumps(shared_verifier.run_task(entry, pickle.loads(pickle.dumps(task)))))
        )
    assert decoder.verdict == feed_stream(shared_verifier, samples)[1] and decoder.verdict.code == "voice-mismatch"
    assert len(lengths) >= 4 and max(lengths) < 5 < decoder.verdict.speech_seconds + 0.2


@pytest.mark.parametrize("kind", SOUND_KINDS)
def test_non_speech_gives_no_verdict_and_does_not_affect_later_speech(shared_verifier, load_speech, digits, kind):
    sound = synthesize_hold_sound(kind, 7)
    stream, verdict = feed_stream(shared_verifier, sound)
    assert verdict is None and stream.speech_seconds == 0
    assert stream.finish().code == "not-enough-speech"
    after_sound, after_silence = (
        feed_stream(shared_verifier, prefix, load_speech(BASS, 0), create_silence(3), prompt=digits[0])[1]
        for prefix in (sound, create_silence(1))
    )
    assert after_sound.accepted and after_sound.score == pytest.approx(after_silence.score, abs=1)
    assert feed_stream(shared_verifier, sound[: 2 * RATE], load_speech(BASS, 0, 1))[1].accepted


def test_quiet_speech_is_detected_after_loud_beep(shared_verifier, load_speech):
    assert feed_stream(shared_verifier, synthesize_hold_sound("beeps", 0.5), load_speech(BASS, 0, 1) / 300)[1].accepted


def test_prompt_check_ignores_trailing_music(shared_verifier, load_speech, digits):
    assert feed_stream(shared_verifier, load_speech(BASS, 0), synthesize_hold_sound("cello", 4), prompt=digits[0])[
        1
    ].accepted


def test_stream_ends_at_maximum_duration(shared_verifier):
    stream, verdict = feed_stream(shared_verifier, create_silence(59.9))
    assert verdict is None
    assert stream.feed(create_silence(0.1)).code == "not-enough-speech"
    assert shared_verifier.stream(BASS, sample_rate=RATE).finish().code == "not-enough-speech"


def test_prompted_stream_continues_through_pause_after_prefix(shared_verifier, load_speech, digits):
    stream, verdict = feed_stream(shared_verifier, load_speech(BASS, 0), create_silence(5), prompt="".join(digits))
    assert verdict is None
    assert stream.feed(np.append(load_speech(BASS, 1), create_silence(3))).accepted


def test_prompt_followed_by_extra_digits_is_rejected(shared_verifier, load_speech, digits):
    assert (
        feed_stream(shared_verifier, load_speech(BASS, 0, 1), create_silence(3), prompt=digits[0])[1].code
        == "wrong-digits"
    )


def test_correct_digits_end_stream_early_only_if_voice_matches(shared_verifier, load_speech, digits):
    assert feed_stream(shared_verifier, load_speech(BASS, 0), create_silence(1.5), prompt=digits[0])[1].accepted
    stream, verdict = feed_stream(
        shared_verifier, load_speech(BASS, 0), create_silence(1.5), prompt=digits[0], far=1e-30
    )
    assert verdict is None
    assert stream.feed(create_silence(2)).reason.endswith("but the digits are those prompted")


def test_wrong_digits_are_rejected_at_timeout_or_maximum_speech_duration(shared_verifier, load_speech, digits):
    assert (
        feed_stream(shared_verifier, load_speech(BASS, 1), create_silence(3), prompt=digits[0])[1].code
        == "wrong-digits"
    )
    assert (
        feed_stream(shared_verifier, load_speech(BASS, *range(6), *range(6)), prompt=digits[0])[1].code
        == "wrong-digits"
    )


def test_only_accepted_streams_enter_history_shared_with_files(verifier, load_speech, digits, demo_directory):
    assert (
        feed_stream(verifier, load_speech(BASS, 0), create_silence(3), prompt=digits[1], fresh=True)[1].code
        == "wrong-digits"
    )
    assert feed_stream(verifier, load_speech(BASS, 0), create_silence(1.2), fresh=True)[1].accepted
    assert (
        feed_stream(verifier, create_silence(0.33), 2 * load_speech(BASS, 0), create_silence(1.2), fresh=True)[1].code
        == "heard-before"
    )
    assert verifier.verify(BASS, load_speech(BASS, 0), sample_rate=RATE, fresh=True).code == "heard-before"
    enrolled = soundfile.read(demo_directory / "enroll" / BASS / "00.flac")[0]
    assert feed_stream(verifier, enrolled, create_silence(1.2), fresh=True)[1].code == "heard-before"


def test_repeated_hold_music_is_not_a_replay(verifier, load_speech):
    for index in (1, 2):
        assert (
            feed_stream(verifier, synthesize_hold_sound("band", 4), load_speech(BASS, index), fresh=True)[0]
            .finish()
            .accepted
        )


def test_stream_raises_if_speaker_is_deleted(verifier, load_speech):
    stream = feed_stream(verifier, load_speech(BASS, 0)[: RATE // 2])[0]
    verifier.verify(BASS, load_speech(BASS, 0), sample_rate=RATE)  # so that the profile is cached
    verifier.delete(BASS)
    with pytest.raises((SpeakerChangedError, UnknownSpeakerError)):
        stream.feed(load_speech(BASS, 0, 1))
