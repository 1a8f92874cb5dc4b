import json
import shutil
import sqlite3

import numpy as np
import pytest
import soundfile

from speakerver import Verifier
from speakerver.errors import InputError, StoreError
from speakerver.evaluation.lists.records import Column, Key
from speakerver.evaluation.site_trials import _identify_speakers, score_site_trials
from speakerver.models.site_calibration import SiteCalibration
from speakerver.store import maintenance, transfer
from speakerver.store.profiles import Store

BASS, ALTO = "synthetic-bass", "synthetic-alto"
RATES = [0.3, 0.1, 0.01, 0.001]
SITE = SiteCalibration(2.0, 1.0, RATES, [0.0, 1.0, 2.0, 3.0])
REJECT_ALL = SiteCalibration(2.0, 1.0, RATES, [1000.0, 1001.0, 1002.0, 1003.0])


def save_calibration(address, site):
    with Verifier(address) as verifier:
        hashes = {verifier.model.hash, *verifier.store.list_model_hashes()}
        verifier.store.save_site_calibrations(dict.fromkeys(hashes, site), verifier.model)


@pytest.fixture
def recording(demo_directory):
    return demo_directory / "test" / BASS / "00.flac"


@pytest.fixture
def trial_list(demo_directory, tmp_path):
    """A list with no enroll/ beside it, so that its speakers are the store's."""
    shutil.copytree(demo_directory / "test", tmp_path / "site/test")
    return shutil.copy(demo_directory / "trials", tmp_path / "site")


def test_calibration_applies_to_a_running_verifier_and_can_be_undone(address, recording):
    def collect_decisions(verifier):
        stream = verifier.stream(BASS, sample_rate=16_000)
        stream.feed(soundfile.read(recording, dtype="float32")[0])
        verdict, streamed, identified = verifier.verify(BASS, recording), stream.finish(), verifier.identify(recording)
        return (bool(verdict), bool(streamed), bool(identified)), [verdict.score, identified.ranking[0].score]

    with Verifier(address) as running, Verifier(address) as other:
        (decisions, scores), revisions = collect_decisions(running), running.store.list_revisions()
        assert decisions == (True, True, True)
        save_calibration(address, REJECT_ALL)
        assert collect_decisions(running) == (
            (False, False, False),
            pytest.approx([2 * score + 1 for score in scores], abs=1e-3),
        )
        assert running.store.list_revisions() == revisions
        assert (other.undo_calibration(), other.undo_calibration()) == (True, False)
        assert collect_decisions(running) == (decisions, scores)


def test_stream_keeps_the_calibration_with_which_it_started(verifier, store, demo_directory):
    stream = verifier.stream(BASS, sample_rate=16_000)
    save_calibration(store, SiteCalibration(1.0, 1000.0, RATES, REJECT_ALL.thresholds))
    stream.feed(soundfile.read(demo_directory / "test" / ALTO / "00.flac", dtype="float32")[0])
    assert stream.finish().decision == "reject"


@pytest.mark.parametrize("model", [None, "paper"])
def test_calibration_applies_to_later_enrollments(demo_directory, recording, model):
    with Verifier(model=model) as verifier:
        verifier.store.save_site_calibrations({verifier.model.hash: SITE}, verifier.model)
        assert verifier.model.calibration.compute_threshold(0.01) == pytest.approx(2)
    with Verifier() as verifier:
        verifier.enroll(BASS, demo_directory / "enroll" / BASS / "00.flac")
        assert verifier.verify(BASS, recording).threshold == 2


def test_calibration_survives_encrypt_backup_and_restore(address, address_factory, recording, tmp_path, monkeypatch):
    save_calibration(address, SITE)
    (key_file := tmp_path / "key").write_text("0123456789abcdef" * 4)
    with Store(address) as store:
        maintenance.encrypt_store(store, key_file)
        transfer.create_backup(store, tmp_path / "backup.db")
    monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
    with Verifier(address_factory()) as verifier:
        transfer.restore_backup(verifier.store, tmp_path / "backup.db", replace=False)
        assert verifier.verify(BASS, recording).threshold == 2


@pytest.mark.parametrize("store_name", ["format-1", "format-2"])
def test_released_store_can_be_calibrated(demo_directory, tmp_path, store_name):
    store = shutil.copy(demo_directory.parent / f"tests/store/released/{store_name}.db", tmp_path)
    with Verifier(store) as verifier:
        name = verifier.speakers()[0].name
        before = verifier.verify(name, demo_directory / "test" / name / "00.flac")
        save_calibration(store, SITE)
        after = verifier.verify(name, demo_directory / "test" / name / "00.flac")
    assert (after.score, after.threshold) == pytest.approx((2 * before.score + 1, 2), abs=1e-3)


def test_damaged_calibration_is_an_error(store, recording):
    save_calibration(store, SITE)
    connection = sqlite3.connect(store, autocommit=True)
    ((blob,),) = connection.execute("SELECT site_calibrations FROM header")
    connection.execute("UPDATE header SET site_calibrations = ?", [blob.replace(b"2.0", b"9.0")])
    connection.close()
    with Verifier(store) as verifier, pytest.raises(StoreError, match="checksum"):
        verifier.verify(BASS, recording)


def test_command_calibrates_on_the_stores_speakers(run_cli, verifier, store, trial_list, recording):
    command, before = ["calibrate", trial_list, "--store", store, "--far", 0.1], verifier.verify(BASS, recording)
    assert "after:  false accepts" in run_cli(*command, "--dry-run").stdout
    assert verifier.verify(BASS, recording) == before
    (first,), (second,) = (json.loads(run_cli(*command, "--json").stdout) for _ in range(2))
    site, after = first["calibration"], verifier.verify(BASS, recording, far=0.1)
    assert (first["speakers"], first["target_trials"], first["nontarget_trials"]) == (6, 36, 180)
    assert after.score == pytest.approx(site["scale"] * before.score + site["offset"], abs=0.01)
    assert after.threshold == pytest.approx(first["threshold"], abs=0.01)
    # The second run starts from the first one's thresholds, and replaces its fit rather than adding to it.
    assert second["before"]["false_accepts"] == pytest.approx(0.1, abs=0.01)
    assert second["calibration"]["scale"] == pytest.approx(site["scale"], rel=0.01)
    with pytest.raises(InputError, match="1,000 non-target trials"):
        verifier.calibrate(trial_list)
    assert verifier.verify(BASS, recording, far=0.1).score == pytest.approx(after.score, abs=0.01)
    assert run_cli("calibrate", "--undo", "--store", store).exit_code == 0
    assert verifier.verify(BASS, recording) == before


@pytest.mark.parametrize("has_sessions", [False, True])
def test_directory_is_cross_session_only_with_session_subdirectories(
    demo_directory, tmp_path, monkeypatch, has_sessions
):
    monkeypatch.setattr("speakerver.evaluation.site_trials.MIN_TARGET_SPEAKERS", 2)
    for name in (BASS, ALTO):
        for session in ("enroll", "test"):
            directory = tmp_path / "site" / name / (session if has_sessions else "")
            directory.mkdir(parents=True, exist_ok=True)
            shutil.copy(demo_directory / session / name / "00.flac", directory / f"{session}.flac")
    with Verifier() as verifier:
        (scored,) = score_site_trials(verifier.store, lambda: verifier.model, tmp_path / "site")
        assert verifier.store.read_header() is None
    assert (scored.trials.is_cross_session, scored.trials.is_target.tolist().count(True)) == (has_sessions, 2)


@pytest.mark.parametrize(("separator", "expected_speaker_count"), [("/", 4), ("-", 7)])
def test_impostors_without_target_trials_are_identified_by_directory(separator, expected_speaker_count):
    recordings = [f"test/{name}{separator}{index}.wav" for name in "abcd" for index in range(2)]
    trials = [(name, path) for name in "abc" for path in recordings if (name, path[5]) != ("c", "c")]
    is_target = np.array([name == path[5] for name, path in trials])
    key = Key((~is_target).astype(int), *map(Column.from_values, zip(*trials, strict=True)))
    claimed_speakers, test_speakers = _identify_speakers(key, is_target)
    assert np.array_equal(claimed_speakers == test_speakers, is_target)
    assert len({*claimed_speakers, *test_speakers}) == expected_speaker_count


@pytest.mark.parametrize(
    ("arguments", "expected_message"), [([], "give either"), (["x", "--undo"], "give either"), (["--undo"], "no such")]
)
def test_bad_arguments_are_refused(run_cli, arguments, expected_message):
    result = run_cli("calibrate", *arguments)
    assert (result.exit_code, expected_message in result.stderr) == (2, True)
