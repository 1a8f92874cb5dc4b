"""Commands that copy profiles still process the intact ones when a profile is damaged."""

import json

import pytest

from speakerver import Verifier
from speakerver.errors import PartialTransferError
from speakerver.store import maintenance, transfer
from speakerver.store.profiles import Store


def damage_profile(address, columns=("voice",)):
    with Store(address) as store:
        number = store.find_metadata("bo").number
        for column in columns:
            store.database.execute_write(
                f"UPDATE profiles SET {column} = ? WHERE number = ?", b"plaintext of bo", number
            )


def get_outcome(result):
    return result.exit_code, result.stderr.count("\n"), "'bo' is damaged" in result.stderr


def test_encrypt_leaves_no_plaintext_of_damaged_profile(
    small_address, create_key_file, run_cli, monkeypatch, read_tables
):
    damage_profile(small_address)
    key_file = create_key_file()
    assert get_outcome(run_cli("encrypt", "--new-key", key_file, "--store", small_address)) == (1, 1, True)
    assert "plaintext" not in repr(read_tables(small_address))
    monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
    with Store(small_address) as store:
        assert len(maintenance.check_store(store)[1]) == 1
        store.delete_profile("bo")
        assert maintenance.check_store(store) == (2, [])


def test_encrypt_drops_profile_with_unreadable_name(small_address, create_key_file):
    damage_profile(small_address, ("name", "info"))
    with Store(small_address) as store:
        [fault] = maintenance.encrypt_store(store, create_key_file()).faults
        assert ("number 2" in fault, maintenance.check_store(store)) == (True, (2, []))


def test_encrypt_succeeds_with_damaged_name_hash_in_row_or_index(create_small_store, create_key_file, tmp_path):
    with Store(file := create_small_store(tmp_path / "store.db")) as store:
        name_hash, content = store.find_metadata("bo").name_hash, file.read_bytes()
    for offset in (content.index(name_hash), content.rindex(name_hash)):
        file.write_bytes(content[:offset] + bytes(16) + content[offset + 16 :])
        with Store(file) as store:
            assert maintenance.encrypt_store(store, create_key_file()).changed
            assert [store.read_info(name).name for name in ("ana", "cy")] == ["ana", "cy"]


def test_export_and_import_skip_damaged_profile(small_address, get_empty_address, run_cli, tmp_path):
    damage_profile(small_address)
    result = run_cli("export", "--out", tmp_path / "export.db", "--store", small_address, "--json")
    assert (get_outcome(result), json.loads(result.stdout)["exported"]) == ((1, 1, True), ["ana", "cy"])
    with Store(tmp_path / "export.db") as exported:
        assert maintenance.check_store(exported) == (2, [])
    assert get_outcome(run_cli("export", "bo", "--out", tmp_path / "bo.db", "--store", small_address)) == (2, 1, True)
    assert not (tmp_path / "bo.db").exists()
    assert run_cli("backup", "--out", tmp_path / "backup.db", "--store", small_address).exit_code == 0
    with Verifier(get_empty_address()) as verifier:
        with pytest.raises(PartialTransferError, match="'bo'") as raised:
            verifier.import_profiles(tmp_path / "backup.db")
        assert raised.value.names == [info.name for info in verifier.speakers()] == ["ana", "cy"]


@pytest.mark.parametrize("is_encrypted", [False, True])
def test_restore_keeps_intact_profile_if_backup_copy_is_damaged(
    small_address, get_empty_address, is_encrypted, create_key_file, run_cli, monkeypatch, tmp_path
):
    with Store(small_address) as store:
        transfer.create_backup(store, tmp_path / "backup.db")
        damage_profile(tmp_path / "backup.db")
        if is_encrypted:
            maintenance.encrypt_store(store, key_file := create_key_file())
            monkeypatch.setenv("SPEAKERVER_KEY_FILE", str(key_file))
    for address, damaged_count in ((get_empty_address(), 1), (small_address, 0)):
        assert get_outcome(run_cli("restore", tmp_path / "backup.db", "--replace", "--store", address)) == (1, 1, True)
        with Store(address) as store:
            profile_count, faults = maintenance.check_store(store)
            assert (profile_count, len(faults)) == (3, damaged_count)
