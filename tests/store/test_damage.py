"""Corruption is detected and isolated to one profile, and a replaced or deleted file is not used again."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver import Verifier, pipeline
from speakerver.errors import DamagedProfileError, SpeakerChangedError, StoreError, UnknownSpeakerError
from speakerver.operations import enrollment
from speakerver.store import maintenance
from speakerver.store.codec import Cipher, Codec
from speakerver.store.profiles import Store

BASS, ALTO = "synthetic-bass", "synthetic-alto"


def flip_bit(data, bit=3):
    return bytes(byte ^ (bit // 8 == index) << bit % 8 for index, byte in enumerate(data))


@given(st.sampled_from([Codec(bytes(16)), Cipher(bytes(16), bytes(32))]), st.binary(max_size=99), st.integers(0))
def test_decode_blob_rejects_corruption_and_wrong_context(codec, data, bit):
    blob = codec.encode_blob(data, b"context")
    assert codec.decode_blob(blob, b"context") == data
    assert codec.decode_blob(blob, b"other context") is None
    assert codec.decode_blob(flip_bit(blob, bit % (8 * len(blob))), b"context") is None
    assert codec.decode_blob(blob[: bit % len(blob)], b"context") is None


def test_damaged_column_is_reported_deletable_and_isolated(address, demo_directory, bass_recording, caplog):
    caplog.set_level("WARNING", "speakerver.store")  # an in-process service raises the level
    with Verifier(address) as verifier:
        database, profile = verifier.store.database, verifier.store.read_profile(ALTO)
        for column in ("name", "secret", "info", "voice", "digits", "retained", "revision", "id", "subject", "model"):
            number = verifier.store.find_metadata(ALTO).number
            [(value,)] = database.fetch_rows(f"SELECT {column} FROM profiles WHERE number = ?", number)
            value = flip_bit(value) if isinstance(value, bytes) else flip_bit(value.encode()).decode()
            database.execute_write(f"UPDATE profiles SET {column} = ? WHERE number = ?", value, number)
            count, [fault] = maintenance.check_store(verifier.store)
            assert (count, ALTO in fault) == (6, True), column
            if column not in ("secret", "retained"):
                with pytest.raises(DamagedProfileError, match=ALTO), Verifier(address) as new_verifier:
                    new_verifier.verify(ALTO, demo_directory / "test" / ALTO / "00.flac", prompt="3498")
            if column == "info":
                assert verifier.verify(BASS, bass_recording)
                assert len(verifier.identify(bass_recording, top=9).ranking) == len(verifier.speakers()) == 5
                assert ALTO in caplog.text
            verifier.delete(ALTO)
            verifier.store.save_profiles(verifier.model, [(profile, None)])


def test_blob_copied_to_another_row_fails_its_checksum(address, bass_recording):
    with Verifier(address) as verifier:
        numbers = [verifier.store.find_metadata(name).number for name in (BASS, ALTO)]
        query = "UPDATE profiles SET voice = (SELECT voice FROM profiles WHERE number = ?) WHERE number = ?"
        verifier.store.database.execute_write(query, *numbers)
        with pytest.raises(DamagedProfileError):
            verifier.verify(ALTO, bass_recording)


def test_delete_succeeds_with_damaged_name_hash_in_row_or_index(store, bass_recording):
    with Store(store) as open_store:
        name_hash, original_bytes = open_store.find_metadata(BASS).name_hash, store.read_bytes()
    offsets = [original_bytes.index(name_hash), original_bytes.rindex(name_hash)]  # the row and the index
    assert len(set(offsets)) == 2
    for offset in offsets:
        store.write_bytes(original_bytes[:offset] + flip_bit(name_hash) + original_bytes[offset + 16 :])
        with Verifier(store) as verifier:
            assert BASS in maintenance.check_store(verifier.store)[1][0]
            verifier.delete(BASS)
            assert maintenance.check_store(verifier.store) == (5, [])
            assert verifier.identify(bass_recording).speaker != BASS


def test_damaged_model_raises_store_error(store, bass_recording):
    with Store(store) as open_store:
        model_bytes = open_store.get_enrollment_model().data[500_000:500_032]
    store.write_bytes(store.read_bytes().replace(model_bytes, flip_bit(model_bytes)))
    with pytest.raises(StoreError, match="model fails its checksum"), Verifier(store) as verifier:
        verifier.verify(BASS, bass_recording)


@pytest.mark.parametrize("replace_file", [shutil.move, shutil.copyfile])
def test_verifier_reopens_replaced_store_file(verifier, store, demo_directory, bass_recording, tmp_path, replace_file):
    assert verifier.verify(BASS, bass_recording) and verifier.identify(bass_recording)
    verifier.export_profiles(tmp_path / "export", [ALTO])
    replace_file(tmp_path / "export", store)
    with pytest.raises(UnknownSpeakerError):
        verifier.verify(BASS, bass_recording)
    assert [candidate.speaker for candidate in verifier.identify(bass_recording).ranking] == [ALTO]
    assert verifier.verify(ALTO, demo_directory / "test" / ALTO / "00.flac")
    store.unlink()
    with pytest.raises(UnknownSpeakerError):
        verifier.verify(ALTO, demo_directory / "test" / ALTO / "00.flac")
    assert verifier.speakers() == []


def inject_concurrent_change(monkeypatch, module, function, address, replace):
    """Make a second `Verifier` delete or replace BASS when `module.function` is called."""
    original = getattr(module, function)

    def change_and_call(*args):
        monkeypatch.setattr(module, function, original)
        with Verifier(address) as other:
            profile = other.store.read_profile(ALTO)
            other.delete(BASS)
            if replace:
                object.__setattr__(profile.info, "name", BASS)
                other.store.save_profiles(other.model, [(profile, None)])
        return original(*args)

    monkeypatch.setattr(module, function, change_and_call)


@pytest.mark.parametrize(("operation", "replace"), [("verify", False), ("verify", True), ("identify", False)])
def test_concurrent_delete_or_replace_raises_speaker_changed_error(
    verifier, bass_recording, monkeypatch, operation, replace
):
    inject_concurrent_change(monkeypatch, pipeline, f"{operation}_waveform", verifier.store.path, replace)
    with pytest.raises(SpeakerChangedError):
        verifier.verify(BASS, bass_recording) if operation == "verify" else verifier.identify(bass_recording)


@pytest.mark.parametrize("replace", [False, True])
def test_enroll_add_fails_after_concurrent_delete_or_replace(
    verifier, store, bass_recording, monkeypatch, run_cli, replace
):
    inject_concurrent_change(monkeypatch, enrollment, "build_profile", store, replace)
    result = run_cli("enroll", "--speaker", BASS, bass_recording, "--add", "--store", store)
    assert (result.exit_code, "deleted or replaced" in result.stderr) == (2, True)
    assert [info.recordings for info in verifier.speakers() if info.name == BASS] == [10] * replace


def test_enrollment_reloads_only_the_changed_profile(verifier, bass_recording, monkeypatch):
    verifier.verify(BASS, bass_recording), verifier.identify(bass_recording)
    verifier.store.save_profiles(
        verifier.model, [(verifier.store.read_profile(ALTO), verifier.store.find_revision(ALTO))]
    )
    verifier.store.open_history(BASS).add_item(b"recording", keep=5)
    decoded_rows, original = [], verifier.store.table.decode_row
    monkeypatch.setattr(
        verifier.store.table, "decode_row", lambda *args: decoded_rows.append(args[1]) or original(*args)
    )
    assert verifier.verify(BASS, bass_recording) and verifier.identify(bass_recording)
    assert [row.metadata.id for row in decoded_rows if "voice" in row.blobs] == [verifier.show(ALTO).id]
