"""Tests of `verify NAME -`, which reads standard input."""

import io
import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
import soxr
from click.testing import CliRunner

from speakerver.cli import cli

BASS = "synthetic-bass"


@pytest.fixture(scope="module")
def speech(demo_directory):
    return soundfile.read(demo_directory / "test" / BASS / "00.flac")[0]


def encode_audio(samples, rate, **options):
    soundfile.write(file := io.BytesIO(), soxr.resample(samples, 16_000, rate), rate, **options)
    return file.getvalue()


@pytest.fixture
def verify_runner(store):
    return lambda data, *arguments: CliRunner().invoke(cli, ["verify", *arguments, "--store", str(store)], input=data)


def test_verify_exits_before_pipe_is_closed(store, speech):
    command = [sys.executable, "-m", "speakerver", "verify", BASS, "-", "--json", "--store", store]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(encode_audio(np.pad(speech, (0, 32_000)), 8000, format="WAV")[:60_000])
        assert process.wait(60) == 0
        assert json.loads(process.stdout.read())["code"] == "match"


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"format": "FLAC"}, ()),
        ({"format": "OGG"}, ()),
        ({"format": "RAW", "subtype": "ALAW"}, ("--raw", "alaw", "--rate", "22050")),
    ],
)
def test_container_and_raw_input_accept_target_and_reject_nontarget(verify_runner, speech, options, arguments):
    data = encode_audio(speech, 22_050, **options)
    assert [verify_runner(data, name, "-", *arguments).exit_code for name in (BASS, "synthetic-alto")] == [0, 1]


@pytest.mark.parametrize(
    ("data", "arguments", "expected_message"),
    [
        (bytes(999), ["-"], "needs --raw and --rate"),
        (b"", ["-", "--raw", "mulaw", "--rate", "8000"], "no audio arrived"),
        (b"", ["-", "--raw", "mulaw"], "go together"),
        (b"", ["-", "--raw", "mulaw", "--rate", "8000", "--channel", "2"], "mono"),
        (b"", ["call.raw", "--raw", "mulaw", "--rate", "8000"], "standard input"),
        (b"", ["./-"], "no such file"),
    ],
)
def test_invalid_input_exits_2_with_explanation(verify_runner, data, arguments, expected_message):
    result = verify_runner(data, BASS, *arguments)
    assert result.exit_code == 2 and expected_message in result.stderr
