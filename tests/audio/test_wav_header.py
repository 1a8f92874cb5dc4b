"""WAV headers on a pipe, where the header alone selects the decoder."""

import io
import os
import struct

import numpy as np
import pytest
import soundfile

from speakerver.audio.containers import decode_piped_blocks
from speakerver.audio.wav_header import WavHeader, read_wav_header

NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, (200, 2))
RAW_FORMATS = {
    "PCM_U8": "u8",
    "PCM_16": "s16le",
    "PCM_24": "s24le",
    "PCM_32": "s32le",
    "FLOAT": "f32le",
    "DOUBLE": "f64le",
    "ALAW": "alaw",
    "ULAW": "mulaw",
}


def encode_noise(subtype="PCM_16", container="WAV"):
    soundfile.write(file := io.BytesIO(), NOISE, 8000, subtype, format=container)
    return file.getvalue()


@pytest.mark.parametrize("container", ["WAV", "WAVEX"])
@pytest.mark.parametrize("subtype", RAW_FORMATS)
def test_piped_wav_matches_libsndfile(subtype, container):
    data = encode_noise(subtype, container)
    assert read_wav_header(io.BytesIO(data)) == WavHeader(RAW_FORMATS[subtype], 8000, 2)
    read_descriptor, write_descriptor = os.pipe()
    os.write(write_descriptor, data)
    os.close(write_descriptor)
    with os.fdopen(read_descriptor, "rb", buffering=0) as pipe:
        samples = np.concatenate([block.samples for block in decode_piped_blocks(pipe)])
    np.testing.assert_allclose(samples, soundfile.read(io.BytesIO(data))[0], atol=1e-7)


def test_odd_sized_chunk_is_skipped_with_its_padding():
    data = encode_noise()
    stream = io.BytesIO(data[:36] + struct.pack("<4sI4s", b"JUNK", 3, b"abc") + data[36:])
    assert read_wav_header(stream) == WavHeader("s16le", 8000, 2)
    assert stream.read() == data[44:]


@pytest.mark.parametrize(("subtype", "container"), [("IMA_ADPCM", "WAV"), ("PCM_16", "FLAC")])
def test_other_encodings_have_no_header(subtype, container):
    assert read_wav_header(io.BytesIO(encode_noise(subtype, container))) is None


def test_truncated_header_is_rejected():
    data = encode_noise()
    assert {read_wav_header(io.BytesIO(data[:length])) for length in range(44)} == {None}
