"""Consent records, opt-outs, and the spellings of a name."""

import sqlite3
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver import Verifier
from speakerver.errors import (
    InputError,
    OptedOutError,
    PartialTransferError,
    SpeakerExistsError,
    StoreError,
    UnknownSpeakerError,
)
from speakerver.models.names import build_profile_key, fold_apostrophes, list_spellings, parse_profile_key
from speakerver.models.profile import Consent
from speakerver.operations.consent import create_consent
from speakerver.store import maintenance, transfer
from speakerver.store.table import ARRAY_PARTS

ALTO, BASS = "synthetic-alto", "synthetic-bass"
STRAIGHT, CURLY = "O'Hara", "O\u2019Hara"


@pytest.fixture
def recording(demo_directory):
    return demo_directory / "test" / ALTO / "00.flac"


def copy_profile(store, source_name, name):
    """Store a copy as an earlier release would, which treats each spelling as another name."""
    entry, parts = store.read_parts(source_name, *ARRAY_PARTS)
    with store.open_write_transaction() as header:
        store.write_profile(header, replace(entry.info, name=name), parts, None, exact_spelling=True)


def test_consent_survives_add_export_and_backup_but_not_replace(verifier, recording, tmp_path):
    expected = Consent("2026-03-01T08:30:00+00:00", "form 7")
    verifier.enroll("ana", recording, consent="form 7", consent_time="2026-03-01T09:30+01:00")
    verifier.enroll("ana", recording.with_name("01.flac"), add=True)
    verifier.export_profiles(tmp_path / "export.db", ["ana"])
    transfer.create_backup(verifier.store, tmp_path / "backup.db")
    for file in verifier.store.path, tmp_path / "export.db", tmp_path / "backup.db":
        with Verifier(file) as copy:
            assert copy.show("ana").consent == expected
    verifier.enroll("ana", recording, replace=True)
    assert verifier.show("ana").consent is None


@pytest.mark.parametrize(
    ("reference", "time", "message"),
    [
        ("", None, "`consent` must have 1 to 200"),
        (True, None, "`consent` must be a string"),
        ("a\nb", None, "`consent` contains a control character"),
        (None, "2026-01-01", "`consent_time` requires `consent`"),
        ("a", "yesterday", "ISO 8601"),
        ("a", 5, "ISO 8601"),
        ("a", "2999-01-01", "in the future"),
    ],
)
def test_invalid_consent_is_refused(reference, time, message):
    with pytest.raises(InputError, match=message):
        create_consent(reference, time)


def test_opt_out_blocks_enroll_import_and_restore_until_lifted(address, recording, demo_directory, tmp_path):
    with Verifier(address) as verifier:
        verifier.export_profiles(tmp_path / "export.db", [ALTO, BASS])
        verifier.enroll(STRAIGHT, recording)
        transfer.create_backup(verifier.store, tmp_path / "backup.db")
        assert [verifier.opt_out(name) for name in (ALTO, ALTO, CURLY)] == [True, False, True]
        with pytest.raises(UnknownSpeakerError):
            verifier.show(ALTO)
        with pytest.raises(OptedOutError):
            verifier.enroll(STRAIGHT, recording, replace=True, force=True)
        results = verifier.enroll_folder(demo_directory / "enroll", resume=True)
        assert [result.speaker for result in results if "opted out" in (result.error or "")] == [ALTO]
        with pytest.raises(PartialTransferError, match=f"1 skipped, 1 copied: '{ALTO}' has opted out"):
            verifier.import_profiles(tmp_path / "export.db", replace=True)
        verifier.store.database.execute_write("DELETE FROM deletions")  # so that only the opt-outs can block
        report = transfer.restore_backup(verifier.store, tmp_path / "backup.db", replace=True)
        assert report.still_deleted == [ALTO, STRAIGHT]
        assert [verifier.lift_opt_out(ALTO), verifier.lift_opt_out(ALTO)] == [True, False]
        assert verifier.enroll(ALTO, recording).status == "enrolled"
        assert verifier.find_opt_out(STRAIGHT)


def test_opt_outs_hold_no_name_and_survive_encryption_and_merging(verifier, tmp_path, monkeypatch):
    with Verifier(tmp_path / "other.db") as other:
        with pytest.raises(StoreError, match="no such store"):
            other.opt_out("bo")
        other.store.ensure_tables()
        other.opt_out("bo")
        transfer.create_backup(other.store, tmp_path / "backup.db")
    verifier.opt_out(ALTO)
    assert ALTO.encode() not in verifier.store.path.read_bytes()
    (key_file := tmp_path / "key").write_text("ab" * 32)
    (hash_key,) = verifier.store.opt_outs.read_keys(verifier.store.read_header().codec)
    maintenance.encrypt_store(verifier.store, key_file)
    assert hash_key not in verifier.store.path.read_bytes()
    monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
    transfer.restore_backup(verifier.store, tmp_path / "backup.db", replace=True)
    assert [bool(verifier.find_opt_out(name)) for name in (ALTO, "bo", BASS)] == [True, True, False]


def test_damaged_opt_out_key_blocks_enrollment_until_restore(verifier, recording, tmp_path):
    verifier.opt_out(ALTO)
    transfer.create_backup(verifier.store, tmp_path / "backup.db")
    with closing(sqlite3.connect(verifier.store.path)) as connection, connection:
        connection.execute("UPDATE opt_out_keys SET data = x'0000000001'")
    for operation in lambda: verifier.enroll(ALTO, recording), lambda: maintenance.check_store(verifier.store):
        with pytest.raises(StoreError, match="a key of its opt-outs fails its checksum"):
            operation()
    assert len(transfer.restore_backup(verifier.store, tmp_path / "backup.db", replace=True).faults) == 1
    assert verifier.find_opt_out(ALTO)


def test_commands_record_consent_and_opt_out(run_cli, recording):
    run_cli("enroll", "--speaker", "ana", recording, "--consent", "form 7", "--consent-time", "2026-03-01")
    assert "consent:     2026-03-01T00:00:00+00:00, form 7\n" in run_cli("show", "ana").stdout
    assert "the profile is erased" in run_cli("opt-out", "ana").stdout
    for result in run_cli("show", "ana"), run_cli("enroll", "--speaker", "ana", recording):
        assert (result.exit_code, "opted out" in result.stderr) == (2, True)
    assert [run_cli("opt-out", "--lift", "ana").exit_code for _ in range(2)] == [0, 2]


@pytest.mark.parametrize(("stored", "typed"), [(STRAIGHT, CURLY), (CURLY, STRAIGHT)])
def test_either_apostrophe_finds_the_profile(verifier, recording, stored, typed):
    copy_profile(verifier.store, ALTO, stored)
    verdict = verifier.verify(typed, recording)
    assert (verdict.speaker, verdict.accepted) == (stored, True)
    with pytest.raises(SpeakerExistsError):
        verifier.enroll(typed, recording)
    with pytest.raises(InputError, match="duplicate speaker name"):
        verifier.enroll_many({stored: [], typed: []}, add=True)
    verifier.delete(typed)
    assert verifier.store.find_metadata(stored) is None


def test_two_profiles_that_differ_in_apostrophe_both_survive(verifier, tmp_path):
    copy_profile(verifier.store, ALTO, STRAIGHT)
    copy_profile(verifier.store, BASS, CURLY)
    verifier.export_profiles(tmp_path / "export.db", [STRAIGHT, CURLY])
    with Verifier(tmp_path / "other.db") as other:
        other.import_profiles(tmp_path / "export.db", replace=True)
        assert all(other.show(name) == verifier.show(name) for name in (STRAIGHT, CURLY))
        other.opt_out(CURLY)
        assert other.speakers() == []


@given(st.text("ab '\u2019\u2018\u02bc", min_size=1, max_size=12))
def test_spellings_are_equivalent_and_bounded(name):
    spellings = list_spellings(name)
    assert spellings[0] == name and fold_apostrophes(name) in spellings and len(spellings) <= 64
    assert set(map(fold_apostrophes, spellings)) == {fold_apostrophes(name)}
    assert parse_profile_key(build_profile_key(name, name[::-1])) == (name, name[::-1])
