import os
import random
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from speakerver import Verifier
from speakerver.errors import InputError, ModelError, SpeakerExistsError, StoreError

BASS, ALTO = "synthetic-bass", "synthetic-alto"
posix_only = pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")


def run_script(name, *arguments):
    process = subprocess.run(
        [sys.executable, Path(__file__).with_name(name), *arguments], capture_output=True, text=True
    )
    assert process.returncode == 0, process.stderr
    return process.stdout


@posix_only
def test_store_and_export_have_mode_0600(verifier, template_store, tmp_path):
    verifier.export_profiles(tmp_path / "export")
    assert template_store.stat().st_mode & 0o777 == (tmp_path / "export").stat().st_mode & 0o777 == 0o600


def test_reading_missing_store_creates_no_file(tmp_path):
    assert Verifier(tmp_path / "new" / "store.db").speakers() == []
    assert not (tmp_path / "new").exists()


def test_delete_erases_names_and_weights_from_file(verifier, store):
    template, target_profile = verifier.store.read_profile(BASS), verifier.store.read_profile(ALTO)
    verifier.delete(ALTO)
    names = [f"Person Number {index:03}" for index in range(80)]
    profiles = [replace(template, info=replace(template.info, name=name)) for name in names]
    profiles[40] = replace(target_profile, info=replace(target_profile.info, name=names[40]))
    verifier.store.save_profiles(verifier.model, [(profile, None) for profile in profiles])
    fragments = [
        target_profile.speaker_model.ensembles[0].hidden_weights.codes.tobytes()[:32],
        *map(str.encode, names),
    ]
    assert all(fragment in store.read_bytes() for fragment in fragments)
    random.Random(0).shuffle(names)
    for name in names:
        verifier.delete(name)
    remaining_bytes = b"".join(file.read_bytes() for file in store.parent.iterdir())
    assert not [fragment for fragment in [*fragments, ALTO.encode()] if fragment in remaining_bytes]


def test_profile_size_is_at_most_200_kb(verifier, store, demo_directory):
    verifier.enroll(BASS, demo_directory / "test" / BASS, add=True)
    with closing(sqlite3.connect(store)) as connection:
        lengths = "length(padding) + length(info) + length(voice) + length(digits) + length(retained)"
        assert connection.execute(f"SELECT max({lengths}) FROM profiles").fetchone()[0] <= 200_000


@posix_only
def test_profiles_stay_intact_after_sigkill_during_write(store):
    assert int(run_script("kill_during_write.py", store, "40")) > 0, "no kill interrupted a transaction"


@posix_only
def test_migration_and_encryption_are_atomic_under_sigkill(create_key_file, monkeypatch, tmp_path):
    monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(create_key_file()))
    assert int(run_script("kill_during_migration.py", Path(__file__).parent / "released/format-1.db", tmp_path)) > 40


@posix_only
def test_enrollment_on_full_disk_leaves_store_unchanged(verifier, store, demo_directory, limit_file_size):
    original_bytes = store.read_bytes()
    with limit_file_size(len(original_bytes) + 20_000), pytest.raises(StoreError, match="disk"):
        verifier.enroll("new", demo_directory / "enroll" / BASS)
    assert len(verifier.speakers()) == 6
    assert store.read_bytes() == original_bytes


def test_concurrent_threads_lose_no_updates(demo_directory, address_factory):
    address = address_factory()

    def enroll_file(file):
        with Verifier(address) as verifier:
            # In some orders, two of these recordings would fail to verify the third without `force`.
            verifier.enroll("shared", file, add=True, force=True)
            verifier.enroll(file.stem, file)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(enroll_file, sorted((demo_directory / "enroll" / BASS).iterdir())[:4]))
    with Verifier(address) as verifier:
        assert [info.recordings for info in verifier.speakers()] == [1, 1, 1, 1, 4]


def test_concurrent_processes_lose_no_updates(demo_directory, tmp_path):
    command = [sys.executable, "-m", "speakerver", "enroll", "--store", tmp_path / "store.db", "--speaker"]
    files = sorted((demo_directory / "enroll" / BASS).iterdir())[:4]
    writers = [subprocess.Popen([*command, name, file, "--add"]) for name, file in zip("aaab", files, strict=True)]
    assert [writer.wait() for writer in writers] == [0] * 4
    with Verifier(tmp_path / "store.db") as verifier:
        assert [(info.name, info.recordings) for info in verifier.speakers()] == [("a", 3), ("b", 1)]


def set_newer_format(store):
    with closing(sqlite3.connect(store)) as connection:
        connection.execute("PRAGMA user_version = 99")


def write_foreign_database(store):
    store.unlink()
    with closing(sqlite3.connect(store)) as connection:
        connection.execute("CREATE TABLE recipes (name)")


def flip_salt_bit(store):
    with closing(sqlite3.connect(store)) as connection:
        [(salt,)] = connection.execute("SELECT salt FROM header")
    store.write_bytes(store.read_bytes().replace(salt, bytes([salt[0] ^ 1]) + salt[1:]))


@pytest.mark.parametrize(
    ("corrupt_store", "message"),
    [
        (set_newer_format, "newer format"),
        (write_foreign_database, "not a speakerver store"),
        (flip_salt_bit, "damaged"),
        (lambda store: os.truncate(store, store.stat().st_size // 2), "damaged"),
        (lambda store: store.write_text("my notes"), "not a speakerver store"),
    ],
)
def test_damaged_or_foreign_file_is_rejected_unmodified(store, demo_directory, corrupt_store, message):
    corrupt_store(store)
    original_bytes = store.read_bytes()
    with Verifier(store) as verifier:
        with pytest.raises(StoreError, match=message):
            verifier.enroll("new", demo_directory / "enroll" / BASS)
        with pytest.raises(StoreError, match=message):
            verifier.delete(BASS)
    assert store.read_bytes() == original_bytes


def test_export_and_import_preserve_profiles(verifier, demo_directory, tmp_path):
    recording = demo_directory / "test" / BASS / "00.flac"
    verifier.export_profiles(tmp_path / "all")
    with Verifier(tmp_path / "other.db") as other:
        assert len(other.import_profiles(tmp_path / "all")) == 6
        assert other.verify(BASS, recording) == verifier.verify(BASS, recording)
        other.delete(ALTO)
        with pytest.raises(SpeakerExistsError):
            other.import_profiles(tmp_path / "all")
        assert len(other.speakers()) == 5
        other.import_profiles(tmp_path / "all", replace=True)
        assert other.speakers() == verifier.speakers()
    with pytest.raises(InputError, match="already exists"):
        verifier.export_profiles(tmp_path / "all")


def test_each_profile_is_scored_with_its_own_model(address, demo_directory, tmp_path):
    recordings = [demo_directory / "test" / name / "00.flac" for name in (BASS, ALTO)]
    with Verifier(tmp_path / "paper.db", "paper") as paper, Verifier(address) as verifier:
        paper.enroll(BASS, sorted((demo_directory / "enroll" / BASS).iterdir())[:5])
        expected = [paper.verify(BASS, recordings[0]), verifier.verify(ALTO, recordings[0])]
        verifier.import_profiles(tmp_path / "paper.db", replace=True, allow_voice_only=True)
        assert [verifier.show(name).model for name in (BASS, ALTO)] == ["paper", "small"]
        assert verifier.score([(BASS, recordings[0]), (ALTO, recordings[0])]) == expected
        assert verifier.verify(BASS, recordings[0]) == expected[0]
        assert [verifier.identify(recording).ranking[0].speaker for recording in recordings] == [BASS, ALTO]
        assert len(verifier.identify(recordings[0], top=9).ranking) == 6

        verifier.export_profiles(tmp_path / "both.db", [BASS, ALTO])
        with Verifier(tmp_path / "both.db") as exported:
            assert exported.score([(BASS, recordings[0]), (ALTO, recordings[0])]) == expected
        verifier.delete(BASS)
        assert verifier.store.list_model_hashes() == [verifier.model.hash]
        with pytest.raises(ModelError, match="another model"), Verifier(address, "paper") as mismatched:
            mismatched.verify(ALTO, recordings[1])
