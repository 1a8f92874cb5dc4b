import io
import shutil

import numpy as np
import pytest
import soundfile
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from speakerver import Verifier
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import AudioError, InputError, ModelError, SpeakerExistsError, UnknownSpeakerError

BASS, ALTO = "synthetic-bass", "synthetic-alto"
allow_function_fixtures = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@pytest.fixture
def bass_recording(demo_directory):
    return demo_directory / "test" / BASS / "00.flac"


@pytest.mark.parametrize("model", ["small", "paper"])
def test_single_speaker_store_accepts_target_and_rejects_nontarget(demo_directory, bass_recording, tmp_path, model):
    with Verifier(tmp_path / "store.db", model) as verifier:
        assert verifier.enroll("me", demo_directory / "enroll" / BASS).enough
        target, other = (
            verifier.verify("me", bass_recording),
            verifier.verify("me", demo_directory / "test" / ALTO / "00.flac"),
        )
    assert (target.decision, other.decision) == ("accept", "reject")
    assert target
    assert not other


def test_store_keeps_its_model(demo_directory, bass_recording, tmp_path):
    with Verifier(tmp_path / "store.db", "paper") as verifier:
        verifier.enroll("me", demo_directory / "enroll" / BASS)
    with Verifier(tmp_path / "store.db") as verifier:
        assert verifier.model.name == "paper"
        assert len(verifier.show("me").networks) == 9
    assert Verifier(tmp_path / "store.db", "default").model.name == "paper"
    with pytest.raises(ModelError, match="another model"):
        Verifier(tmp_path / "store.db", "small").verify("me", bass_recording)


def test_path_bytes_array_and_trial_list_give_equal_verdicts(verifier, bass_recording):
    samples, rate = soundfile.read(bass_recording)
    expected = verifier.verify(BASS, bass_recording)
    assert verifier.verify(BASS, bass_recording.read_bytes()) == expected
    assert verifier.verify(BASS, samples, sample_rate=rate) == expected
    assert verifier.score([(ALTO, bass_recording), (BASS, bass_recording)]) == [
        verifier.verify(ALTO, bass_recording),
        expected,
    ]


def test_scoring_decodes_each_recording_once(verifier, bass_recording, monkeypatch):
    loads, load = [], DecodeOptions.load
    monkeypatch.setattr(DecodeOptions, "load", lambda self, audio: loads.append(audio) or load(self, audio))
    assert len(verifier.score([(info.name, bass_recording) for info in verifier.speakers()])) == 6
    assert len(loads) == 1


def test_batch_and_single_enrollment_give_equal_scores(verifier, demo_directory, bass_recording, tmp_path):
    with Verifier(tmp_path / "single.db") as single:
        for directory in sorted((demo_directory / "enroll").iterdir()):
            single.enroll(directory.name, directory)
        assert single.verify(BASS, bass_recording).score == pytest.approx(
            verifier.verify(BASS, bass_recording).score, abs=1e-3
        )


def test_identify_ranks_speakers_and_rejects_unenrolled(verifier, bass_recording):
    identification = verifier.identify(bass_recording, top=3)
    assert (identification.speaker, len(identification.ranking)) == (BASS, 3)
    assert identification.ranking[0].score == pytest.approx(verifier.verify(BASS, bass_recording).score, abs=1e-3)
    verifier.delete(BASS)
    assert (verifier.identify(bass_recording).speaker, verifier.identify(bass_recording).decision) == (None, "reject")


def test_verdict_is_independent_of_other_speakers(verifier, bass_recording):
    among_six = verifier.verify(BASS, bass_recording)
    for info in verifier.speakers():
        if info.name != BASS:
            verifier.delete(info.name)
    assert verifier.verify(BASS, bass_recording) == among_six


def test_deletion_by_another_verifier_is_visible_immediately(verifier, store, bass_recording):
    assert verifier.verify(BASS, bass_recording)
    with Verifier(store) as other:
        other.delete(BASS)
    with pytest.raises(UnknownSpeakerError, match=BASS):
        verifier.verify(BASS, bass_recording)


def test_existing_name_requires_add_or_replace(verifier, demo_directory, bass_recording):
    before = verifier.show(BASS)
    with pytest.raises(SpeakerExistsError, match="`add`"):
        verifier.enroll(BASS, bass_recording)
    assert verifier.enroll(BASS, bass_recording, add=True).recordings == before.recordings + 1
    assert (verifier.show(BASS).id, verifier.show(BASS).missing_digits) == (before.id, "")
    with pytest.raises(AudioError, match="repeats"):
        verifier.enroll(BASS, demo_directory / "enroll" / BASS, add=True)
    assert not verifier.enroll(BASS, bass_recording, replace=True, allow_voice_only=True).enough
    assert verifier.show(BASS).id != before.id


def test_failed_replacement_keeps_old_profile(verifier):
    before = verifier.show(BASS)
    with pytest.raises(AudioError, match="silent"):
        verifier.enroll(BASS, np.zeros(16_000), sample_rate=16_000, replace=True, allow_voice_only=True)
    assert verifier.show(BASS) == before


def test_prompt_requires_voice_and_digits_to_match(verifier, demo_directory, bass_recording):
    texts = dict(line.split(" ", 1) for line in (demo_directory / "text").read_text().splitlines())
    spoken_digits = texts[f"test/{BASS}/00.flac"]
    assert verifier.verify(BASS, bass_recording, prompt=spoken_digits)
    assert verifier.verify(BASS, bass_recording, prompt=texts[f"test/{BASS}/01.flac"]).reason == (
        "the voice matches, but the digits are not those prompted"
    )
    assert verifier.verify(ALTO, bass_recording, prompt=spoken_digits).reason.startswith("the voice does not match")
    with pytest.raises(InputError, match="prompt"):
        verifier.verify(BASS, bass_recording, prompt="")
    verifier.enroll(BASS, demo_directory / "enroll" / BASS, replace=True, allow_voice_only=True)
    assert verifier.verify(BASS, bass_recording, prompt=spoken_digits).decision == "no-decision"


@allow_function_fixtures
@given(rates=st.lists(st.floats(1e-9, 0.5), min_size=2, max_size=2))
def test_threshold_is_monotonic_in_far(verifier, bass_recording, rates):
    strict, lenient = (verifier.verify(BASS, bass_recording, far=rate) for rate in sorted(rates))
    assert strict.threshold >= lenient.threshold
    assert strict.score == lenient.score


@pytest.mark.parametrize("far", [0, 1, -0.1, float("nan"), "0.01", None])
def test_invalid_far_is_rejected(verifier, bass_recording, far):
    with pytest.raises(InputError, match="false-accept"):
        verifier.verify(BASS, bass_recording, far=far)


@allow_function_fixtures
@given(container=st.sampled_from(["WAV", "FLAC", "OGG"]), fraction=st.floats(0, 1))
def test_truncated_file_gives_finite_score_or_one_line_error(verifier, bass_recording, container, fraction):
    file = io.BytesIO()
    soundfile.write(file, *soundfile.read(bass_recording), format=container)
    try:
        verdict = verifier.verify(BASS, file.getvalue()[: int(fraction * len(file.getvalue()))])
    except AudioError as error:
        assert "\n" not in str(error)
    else:
        assert verdict.decision == "no-decision" or np.isfinite(verdict.score)


@pytest.mark.parametrize("name", ["007", "NA", "../../etc/x", "<b>O'Brien</b>; DROP", "이태승", "Zoe\u0308"])
def test_name_accepts_special_characters_and_is_normalized(bass_recording, tmp_path, name):
    with Verifier(tmp_path / "only" / "store.db") as verifier:
        verifier.enroll(name, bass_recording)
        assert [info.name for info in verifier.speakers()] == [name.replace("e\u0308", "ë")]
        assert verifier.show(name.replace("e\u0308", "ë")).recordings == 1
    assert [path.name for path in tmp_path.rglob("*")] == ["only", "store.db"]


def test_unreadable_file_or_failed_speaker_does_not_stop_batch(demo_directory, tmp_path):
    directory = tmp_path / "speakers"
    shutil.copytree(demo_directory / "enroll" / BASS, directory / "good")
    (directory / "good" / "broken.wav").write_text("not audio")
    (directory / "empty").mkdir()
    with Verifier(tmp_path / "store.db") as verifier:
        empty, good = verifier.enroll_folder(directory)
    assert (empty.status, good.status, good.recordings) == ("failed", "enrolled", 10)
    assert ["broken.wav" in message for message in good.unreadable] == [True]


def test_incremental_enrollment_matches_batch_scores(demo_directory, tmp_path):
    def compute_mean_score(batches, store):
        with Verifier(tmp_path / store) as verifier:
            for batch in batches:
                verifier.enroll(BASS, batch, add=True)
            return np.mean([verifier.verify(BASS, file).score for file in (demo_directory / "test" / BASS).iterdir()])

    files = sorted((demo_directory / "enroll" / BASS).iterdir())
    assert compute_mean_score(files, "singly.db") == pytest.approx(compute_mean_score([files], "together.db"), rel=0.15)
