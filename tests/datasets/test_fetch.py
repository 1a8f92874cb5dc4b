import io
import json
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from speakerver.datasets import fsdd
from speakerver.datasets.speakers import find_speakers
from speakerver.datasets.transcripts import read_transcripts

ROOT_DIRECTORY = "free-spoken-digit-dataset-1.0.10"


def create_zip(*names):
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w") as archive:
        for name in names:
            archive.writestr(name, name)
    return data.getvalue()


DATASET = create_zip(
    f"{ROOT_DIRECTORY}/README.md",
    "../recordings/../outside.wav",
    *(f"{ROOT_DIRECTORY}/recordings/7_{name}_{take}.wav" for name in ("theo", "lucas") for take in (4, 5, 49)),
)
FILES = {"/good": DATASET, "/truncated": DATASET[:-40], "/other": create_zip("a.txt"), "/page": b"<html>Sign in</html>"}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path == "/moved":  # the real URL redirects too
            self.send_response(302)
            self.send_header("Location", "/good")
        else:
            self.send_response(200 if self.path in FILES else 404)
        self.end_headers()
        self.wfile.write(FILES.get(self.path, b""))

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    with HTTPServer(("127.0.0.1", 0), Handler) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        base_url = f"http://127.0.0.1:{httpd.server_port}"
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(fsdd, "URL", f"{base_url}/moved")
        yield base_url
        httpd.shutdown()


def test_fetch_writes_official_split_and_transcripts(server, run_cli, tmp_path):
    output_directory = tmp_path / "fsdd"
    assert json.loads(run_cli("fetch", "fsdd", "--out", output_directory, "--json").stdout)["recordings"] == {
        "lucas": 3,
        "theo": 3,
    }
    assert [clip.path.name for clip in find_speakers(output_directory / "enroll")["theo"]] == [
        "7_theo_49.wav",
        "7_theo_5.wav",
    ]
    [test_clip] = find_speakers(output_directory / "test")["theo"]
    assert test_clip.path.read_text() == f"{ROOT_DIRECTORY}/recordings/7_theo_4.wav"
    assert read_transcripts(output_directory / "text")[test_clip] == "7"
    assert "CC BY-SA" in (output_directory / "CREDITS.txt").read_text()
    assert list(tmp_path.iterdir()) == [output_directory]
    assert "already exists" in run_cli("fetch", "fsdd", "--out", output_directory).stderr


@pytest.mark.parametrize(
    ("path", "expected_message"),
    [
        ("/absent", "Not Found"),
        ("/truncated", "damaged"),
        ("/page", "damaged"),
        ("/other", "does not contain the dataset"),
    ],
)
def test_failed_download_writes_no_files(server, run_cli, tmp_path, path, expected_message):
    result = run_cli("fetch", "fsdd", "--out", tmp_path / "fsdd", "--url", server + path)
    assert result.exit_code == 2
    assert expected_message in result.stderr
    assert not list(tmp_path.iterdir())


def test_oversized_download_is_aborted(server, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(fsdd, "MAX_BYTES", 100)
    assert "larger than" in run_cli("fetch", "fsdd", "--out", tmp_path / "fsdd").stderr
