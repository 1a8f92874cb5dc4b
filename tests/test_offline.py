"""With the built-in model, commands open no outbound socket and write only to the store and the package's caches.

strace also observes native libraries and worker processes, which Python's audit hooks do not.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

import speakerver

BUILT_IN_MODEL = "small"
SPEAKER = "synthetic-bass"
PACKAGE_DIRECTORY = Path(speakerver.__file__).parent

WRITE_CALL = re.compile(
    r"\d+ +(?:open\w*\(.*O_(?:WRONLY|RDWR|CREAT)|(?:creat|mkdir|mknod|rename|link|symlink|truncate)\w*\()"
)
PATH_ARGUMENT = re.compile(r'(?:<([^<>]*)>, )?"([^"]*)"')  # the directory descriptor's path, if any, and the path
OUTBOUND_CALL = re.compile(r"\d+ +(?:connect|sendto|sendm?msg)\(.*sa_family=AF_INET")

needs_strace = pytest.mark.skipif(not shutil.which("strace"), reason="needs strace")


class Tracer:
    """Runs Python under strace, with an empty home directory and none of the test process's telemetry settings."""

    def __init__(self, directory):
        self.home, self.store = directory / "home", directory / "store" / "speakers.db"
        self.home.mkdir()
        self.store.parent.mkdir()
        self._log_file = directory / "strace.log"

    def start_process(self, *arguments):
        # connect() fails without being executed, so that a regression cannot reach a host.
        strace = ["strace", "-f", "--seccomp-bpf", "-y", "-e", "trace=%file,%network"]
        strace += ["-e", "inject=connect:error=ENETUNREACH", "-A", "-o", self._log_file]
        environment = {"PATH": os.environ["PATH"], "HOME": self.home, "PYTHONPATH": PACKAGE_DIRECTORY.parent}
        command = [*strace, sys.executable, "-B", *arguments]
        return subprocess.Popen(command, env=environment, cwd=self.home, stdout=subprocess.PIPE, process_group=0)

    def run_process(self, *arguments):
        with self.start_process(*arguments) as process:
            process.communicate()
        assert process.returncode == 0

    def find_outbound_calls(self):
        return list(filter(OUTBOUND_CALL.match, self._log_file.read_text().splitlines()))

    def find_unexpected_writes(self):
        allowed_paths = [
            self.store.parent,
            PACKAGE_DIRECTORY / "mlp/kernels/__pycache__",
            self.home / ".cache/numba",  # replaces the previous one in a read-only installation
            "/dev/null",
            "/dev/shm",  # POSIX semaphores
        ]
        written_paths = {
            Path(directory or self.home, path)
            for call in filter(WRITE_CALL.match, self._log_file.read_text().splitlines())
            for directory, path in PATH_ARGUMENT.findall(call)
        }
        return {path for path in written_paths if not any(map(path.is_relative_to, allowed_paths))}


@pytest.fixture
def tracer(tmp_path):
    return Tracer(tmp_path)


@needs_strace
def test_tracer_reports_a_write_and_a_connection(tracer):
    program = "import socket; open('written', 'w'); socket.socket().connect_ex(server.getsockname())"
    tracer.run_process("-c", f"import socket; server = socket.create_server(('127.0.0.1', 0)); {program}")
    assert tracer.find_unexpected_writes() == {tracer.home / "written"}
    assert len(tracer.find_outbound_calls()) == 1


@needs_strace
def test_enroll_and_verify_are_offline(tracer, demo_directory):
    tracer.run_process(
        "-m", "speakerver", "enroll", demo_directory / "enroll", "--model", BUILT_IN_MODEL, "--store", tracer.store
    )
    tracer.run_process(
        "-m", "speakerver", "verify", SPEAKER, demo_directory / "test" / SPEAKER / "00.flac", "--store", tracer.store
    )
    assert tracer.find_unexpected_writes() == set()
    assert tracer.find_outbound_calls() == []


@needs_strace
def test_serve_and_its_workers_are_offline(tracer, demo_directory):
    options = ["--create", "--json", "--port", "0", "--workers", "1", "--model", BUILT_IN_MODEL]
    enrollment_files = [
        ("audio", path.read_bytes()) for path in sorted((demo_directory / "enroll" / SPEAKER).iterdir())
    ]
    test_files = [("audio", (demo_directory / "test" / SPEAKER / "00.flac").read_bytes())]
    with tracer.start_process("-m", "speakerver", "serve", *options, "--store", tracer.store) as process:
        try:
            announcement = json.loads(process.stdout.readline())
            keys = json.loads(Path(announcement["keys_file"]).read_text())
            headers = {"Authorization": f"Bearer {keys['admin_key']}"}
            with httpx.Client(base_url=announcement["url"], headers=headers, timeout=300, trust_env=False) as client:
                client.post("/speakers", data={"speaker": SPEAKER}, files=enrollment_files).raise_for_status()
                verdict = client.post("/verify", data={"speaker": SPEAKER}, files=test_files).json()
        finally:
            os.killpg(process.pid, signal.SIGTERM)
    assert verdict["decision"] == "accept"
    assert tracer.find_unexpected_writes() == set()
    assert tracer.find_outbound_calls() == []


@needs_strace
def test_demo_is_offline(tracer):
    tracer.run_process("-m", "speakerver", "demo", "--json")
    assert tracer.find_outbound_calls() == []


def test_importing_the_package_disables_hub_telemetry():
    program = "import speakerver; from huggingface_hub import constants; print(constants.HF_HUB_DISABLE_TELEMETRY)"
    environment = {"PYTHONPATH": PACKAGE_DIRECTORY.parent}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "True\n"
