"""A service that starts without keys never writes the new ones to a log."""

import contextlib
import json
import os
import pty
import stat
import subprocess
import sys
from pathlib import Path

from speakerver.store.profiles import Store


@contextlib.contextmanager
def start_service(address, directory, stdout):
    command = [sys.executable, "-m", "speakerver", "serve", "--create", "--json", "--port", "0", "--workers", "1"]
    environment = os.environ | {
        "SPEAKERVER_STORE": str(address),
        "XDG_DATA_HOME": str(directory),
        "HOME": str(directory),
    }
    with subprocess.Popen(command, stdout=stdout, stderr=subprocess.PIPE, env=environment, text=True) as process:
        try:
            yield process
        finally:
            process.terminate()


def test_keys_go_to_owner_only_file_when_stdout_is_not_terminal(address_factory, tmp_path):
    address = address_factory()
    with start_service(address, tmp_path, subprocess.PIPE) as process:
        first_line = process.stdout.readline()
        process.terminate()
        stdout, stderr = process.communicate()
    keys_file = Path(json.loads(first_line)["keys_file"])
    assert stat.S_IMODE(keys_file.stat().st_mode) == 0o600
    assert str(keys_file) in stderr
    keys = json.loads(keys_file.read_text())
    with Store(address) as store:
        for role in ("admin", "verify"):
            assert store.keys.authenticate_key(keys[f"{role}_key"]) == (role, role)
            assert keys[f"{role}_key"] not in first_line + stdout + stderr


def test_keys_are_printed_to_terminal(tmp_path):
    controller, terminal = pty.openpty()
    with start_service(tmp_path / "store.db", tmp_path, terminal), os.fdopen(controller) as output:
        os.close(terminal)
        startup_info = json.loads(output.readline())
    with Store(tmp_path / "store.db") as store:
        assert store.keys.authenticate_key(startup_info["admin_key"]) == ("admin", "admin")
    assert not list(tmp_path.rglob("speakerver-keys-*"))


def test_no_keys_are_kept_if_file_cannot_be_written(run_cli, postgres, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    for variable in ("XDG_DATA_HOME", "HOME"):
        monkeypatch.setenv(variable, str(tmp_path / "file"))
    address = postgres.create_database()
    result = run_cli("serve", "--create", "--port", 0, "--store", address)
    assert (result.exit_code, "keys add" in result.stderr) == (2, True)
    with Store(address) as store:
        assert store.keys.list_keys() == []
