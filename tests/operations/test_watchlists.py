"""Watchlists and duplicate voices."""

import json
import pickle
import shutil
import sqlite3
from contextlib import closing

import numpy as np
import pytest
import soundfile

from speakerver import Verifier, pipeline
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import InputError, SpeakerExistsError, UnknownSpeakerError
from speakerver.models.calibration import Calibration
from speakerver.operations.profile_cache import ProfileCache
from speakerver.store import maintenance, transfer
from speakerver.store.profiles import Store

ALTO, BASS = "synthetic-alto", "synthetic-bass"


@pytest.fixture(scope="module")
def watchlist_template(template_store, demo_directory, tmp_path_factory):
    """The demo store, with the bass's voice on the watchlist "fraud" under the alto's name."""
    path = shutil.copy(template_store, tmp_path_factory.mktemp("watchlist"))
    with Verifier(path) as verifier:
        enrollment = verifier.enroll(ALTO, demo_directory / "enroll" / BASS, watchlist="fraud")
    assert enrollment.duplicate_of == [BASS]
    return path


@pytest.fixture
def watched(watchlist_template, tmp_path):
    with Verifier(shutil.copy(watchlist_template, tmp_path / "watched.db")) as verifier:
        yield verifier


@pytest.fixture
def bass_audio(demo_directory):
    return demo_directory / "test" / BASS / "00.flac"


@pytest.fixture
def alto_audio(demo_directory):
    return demo_directory / "test" / ALTO / "00.flac"


def test_verdict_is_the_same_whether_or_not_the_voice_matches(watched, bass_audio, alto_audio):
    passing, failing = watched.verify(BASS, bass_audio), watched.verify(ALTO, bass_audio, prompt="0000")
    assert passing.score >= passing.threshold > failing.score
    for verdict in passing, failing:
        assert (verdict.decision, verdict.code) == ("reject", "watchlist-match")
        assert verdict.reason == "the voice is on a watchlist"
        assert (verdict.watchlist_match.watchlist, verdict.watchlist_match.entry) == ("fraud", ALTO)
    assert watched.verify(ALTO, alto_audio).accepted
    trials = [(BASS, bass_audio), (ALTO, bass_audio), (ALTO, alto_audio)]
    assert [verdict.code for verdict in watched.score(trials)] == ["watchlist-match", "watchlist-match", "match"]


def test_identification_and_stream_are_rejected(watched, bass_audio, demo_directory):
    identification = watched.identify(bass_audio)
    assert (identification.speaker, identification.code) == (None, "watchlist-match")
    assert identification.ranking[0].speaker == BASS
    stream = watched.stream(BASS, sample_rate=soundfile.info(bass_audio).samplerate)
    for file in sorted((demo_directory / "test" / BASS).iterdir())[:3]:
        stream.feed(soundfile.read(file)[0])
    assert stream.finish().code == "watchlist-match"


def test_entry_is_not_a_speaker(watched, verifier, demo_directory):
    assert watched.speakers() == verifier.speakers()
    assert watched.store.count_profiles() == len(verifier.speakers())
    with pytest.raises(InputError, match="control character"):
        watched.show(watched.list_watchlist_entries()[0].key)
    with pytest.raises(SpeakerExistsError, match=r"\(watchlist 'fraud'\) is already enrolled"):
        watched.enroll(ALTO, demo_directory / "enroll" / BASS, watchlist="fraud")
    watched.opt_out(ALTO)
    with pytest.raises(UnknownSpeakerError):
        watched.show(ALTO)
    maintenance.prune_store(watched.store, unused_days=-2, audit_days=None, remove=True)
    assert (watched.speakers(), [info.name for info in watched.list_watchlist_entries("fraud")]) == ([], [ALTO])


def test_threshold_is_corrected_for_all_entries_and_follows_changes(watched, bass_audio, demo_directory):
    compute_threshold = watched.model.calibration.compute_threshold
    assert watched.verify(BASS, bass_audio, far=1e-4).watchlist_match.threshold == round(compute_threshold(0.01), 4)
    with Verifier(watched.store.path) as other:
        lists = ("second", "third", "fourth")
        entry_count = 1 + sum(len(other.enroll_folder(demo_directory / "enroll", watchlist=name)) for name in lists)
        for name in lists[1:]:
            other.delete(BASS, watchlist=name)
        other.delete(BASS, watchlist="second")
    match = watched.verify(BASS, bass_audio).watchlist_match
    assert (match.watchlist, match.threshold) == ("fraud", round(np.log(entry_count - 3), 4))
    watched.delete(ALTO, watchlist="fraud")
    assert watched.verify(BASS, bass_audio).accepted


def test_entries_survive_encryption_backup_restore_and_export(
    watched, address_factory, bass_audio, tmp_path, monkeypatch
):
    (key_file := tmp_path / "key").write_text("ab" * 32)
    maintenance.encrypt_store(watched.store, key_file)
    monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
    assert b"fraud" not in watched.store.path.read_bytes()
    transfer.create_backup(watched.store, tmp_path / "backup.db")
    assert f"{ALTO} (watchlist fraud)" in watched.export_profiles(tmp_path / "export.db")
    with Verifier(address_factory(tmp_path / "backup.db")) as restored, Verifier(address_factory()) as imported:
        imported.import_profiles(tmp_path / "export.db")
        for target in restored, imported:
            assert target.verify(BASS, bass_audio).code == "watchlist-match"
            assert target.store.count_profiles() == watched.store.count_profiles()


def test_check_names_a_damaged_entry(watched):
    with closing(sqlite3.connect(watched.store.path)) as connection, connection:
        connection.execute("UPDATE profiles SET voice = x'00' WHERE number < 0")
    (fault,) = maintenance.check_store(watched.store)[1]
    assert f"'{ALTO}' (watchlist 'fraud') is damaged" in fault


def test_entry_on_another_model_is_checked_and_upgraded(watched, bass_audio, demo_directory, fake_campplus, tmp_path):
    shutil.copytree(demo_directory / "enroll" / BASS, tmp_path / "speakers" / BASS)
    shutil.copytree(demo_directory / "enroll" / BASS, tmp_path / "entries" / ALTO)
    watched.enroll(BASS, demo_directory / "test" / BASS / "01.flac", add=True, consent="form 7")
    watched.upgrade(tmp_path / "speakers", "large", encoder=fake_campplus, force=True)
    assert (watched.show(BASS).model, watched.show(BASS).consent.reference) == ("large", "form 7")
    assert watched.verify(BASS, bass_audio).code == "watchlist-match"
    (old,) = watched.list_watchlist_entries()
    watched.upgrade(tmp_path / "entries", "large", encoder=fake_campplus, watchlist="fraud")
    (new,) = watched.list_watchlist_entries()
    assert (old.model, new.model, new.id, watched.show(ALTO).model) == ("small", "large", old.id, "small")


def test_loaded_watchlist_can_be_pickled_for_a_cluster(watchlist_template, bass_audio):
    with Store(watchlist_template) as store:
        model, watchlist = store.get_enrollment_model(), ProfileCache(store).get_watchlist().load_all_entries()
    match_watchlist = pickle.loads(pickle.dumps(watchlist.match_utterance))
    assert match_watchlist(model.hash, pipeline.analyze_waveform(model, DecodeOptions().load(bass_audio))).entry == ALTO


def test_duplicates_are_reported_within_one_run(demo_directory, tmp_path):
    for name, voice in {"a": ALTO, "b": BASS, "c": ALTO}.items():
        shutil.copytree(demo_directory / "enroll" / voice, tmp_path / "speakers" / name)
    with Verifier(tmp_path / "new.db") as verifier:
        assert [result.duplicate_of for result in verifier.enroll_folder(tmp_path / "speakers")] == [[], [], ["a"]]
        assert verifier.enroll("b", tmp_path / "speakers/b", replace=True).duplicate_of == []
        assert {result.status for result in verifier.enroll_folder(tmp_path / "speakers", resume=True)} == {"skipped"}


@pytest.mark.parametrize(("speaker_count", "expected"), [(0, 2.0), (5, 2.0), (1000, 6.908)])
def test_detection_threshold_grows_with_the_profile_count(speaker_count, expected):
    calibration = Calibration(thresholds=[0.0, 1.0, 2.0, 3.0])
    assert calibration.compute_detection_threshold(speaker_count) == pytest.approx(expected, abs=1e-3)


def test_commands_report_the_entry(watched, run_cli, bass_audio, demo_directory, monkeypatch):
    monkeypatch.setenv("SPEAKERVER_STORE", str(watched.store.path))
    expected_match = f"matches '{ALTO}' on the watchlist 'fraud'"
    enrollment = run_cli("enroll", "--speaker", "new", demo_directory / "enroll" / BASS)
    assert enrollment.exit_code == 0
    assert f"also enrolled as '{BASS}'" in enrollment.stderr and expected_match in enrollment.stderr
    for result in run_cli("verify", BASS, bass_audio), run_cli("identify", bass_audio):
        assert result.exit_code == 1
        assert result.stdout.startswith("reject: the voice is on a watchlist") and expected_match in result.stdout
    assert [entry["name"] for entry in json.loads(run_cli("watchlist", "list", "--json").stdout)] == [ALTO]
    assert run_cli("watchlist", "delete", "fraud", ALTO).exit_code == 0
    assert "is on the watchlist 'fraud'" in run_cli("watchlist", "delete", "fraud", ALTO).stderr
