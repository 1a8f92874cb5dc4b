import pytest

from speakerver.audio.waveform import DecodeOptions


@pytest.fixture(scope="module")
def caller(demo_directory):
    return DecodeOptions().load(demo_directory / "test/synthetic-bass/00.flac")


@pytest.fixture(scope="module")
def agent(demo_directory):
    return DecodeOptions().load(demo_directory / "test/synthetic-alto/01.flac")
