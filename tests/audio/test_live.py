"""Chunks, raw encodings and pipes."""

import io

import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from speakerver.audio import RAW_ENCODINGS
from speakerver.audio.live import BLOCK_SAMPLES, LiveAudio
from speakerver.audio.waveform import read_piped_waveform
from speakerver.errors import AudioError, InputError

RATE = 16_000
NOISE = np.random.default_rng(0).uniform(-0.5, 0.5, 20_000).astype(np.float32)


def read_blocks(chunks, rate, encoding=None, max_seconds=60):
    audio, blocks = LiveAudio(rate, max_seconds, encoding), []
    for chunk in chunks:
        audio.write(chunk)
        while (block := audio.read()) is not None:
            blocks.append(block)
    audio.close()
    while (block := audio.read()) is not None:
        blocks.append(block)
    return blocks


def encode_with_soundfile(samples, rate=RATE, **options):
    soundfile.write(file := io.BytesIO(), samples, rate, **options)
    return file.getvalue()


@given(
    st.sampled_from([8000, 11_025, RATE, 44_100]),
    st.sampled_from(list(RAW_ENCODINGS)),
    st.lists(st.integers(0, 20_000), max_size=30).map(sorted),
)
def test_blocks_are_independent_of_chunk_boundaries(rate, encoding, cuts):
    raw = {"format": "RAW", "subtype": RAW_ENCODINGS[encoding], "endian": "LITTLE"}
    data = encode_with_soundfile(NOISE, rate, **raw)
    blocks = read_blocks(
        [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)], rate, encoding
    )
    assert {len(block) for block in blocks[:-1]} == {BLOCK_SAMPLES}
    np.testing.assert_array_equal(np.concatenate(blocks), np.concatenate(read_blocks([data], rate, encoding)))
    decoded = soundfile.read(io.BytesIO(data), samplerate=rate, channels=1, **raw)[0]
    np.testing.assert_allclose(np.concatenate(blocks), soxr.resample(decoded, rate, RATE), atol=1e-4)


def test_write_copies_the_chunk():
    audio, buffer = LiveAudio(RATE, 60), NOISE[:BLOCK_SAMPLES, None].copy()
    audio.write(buffer)
    buffer[:] = 0
    np.testing.assert_array_equal(audio.read(), NOISE[:BLOCK_SAMPLES])


def test_audio_past_max_seconds_is_ignored_and_nan_becomes_zero():
    (block,) = read_blocks([np.full(RATE, np.nan), NOISE], RATE, max_seconds=0.05)
    np.testing.assert_array_equal(block, np.zeros(800))


@pytest.mark.parametrize("chunk", [b"\0\0", [0.1], np.zeros((9, 2)), np.zeros(9, np.uint8), np.zeros(9, complex), None])
def test_invalid_chunk_raises_input_error(chunk):
    with pytest.raises(InputError):
        LiveAudio(RATE, 60).write(chunk)


@pytest.mark.parametrize("settings", [(8, 60), (np.nan, 60), ("8000", 60), (RATE, 0), (RATE, np.inf), (RATE, 9, "mp3")])
def test_invalid_settings_raise_in_the_constructor(settings):
    with pytest.raises((InputError, AudioError)):
        LiveAudio(*settings)


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.source = io.BytesIO(data)

    def readable(self):
        return True

    def read(self, size=-1):
        return self.source.read(min(size, 999))


@pytest.mark.parametrize("sizes", [(36, 0), (2**31 + 36, 2**31), (2**32 - 1,) * 2], ids=["none", "arecord", "ffmpeg"])
def test_piped_wav_of_unknown_length_is_decoded_incrementally(sizes):
    riff, data = (size.to_bytes(4, "little") for size in sizes)
    wav_bytes = encode_with_soundfile(NOISE, format="WAV")
    samples = read_piped_waveform(pipe := Pipe(wav_bytes[:4] + riff + wav_bytes[8:40] + data + wav_bytes[44:]), None)
    first = next(samples)
    assert pipe.source.tell() < 0.25 * 2 * RATE
    np.testing.assert_allclose(np.concatenate([first, *samples]), NOISE, atol=1e-4)


@pytest.mark.parametrize(("container", "subtype"), [("WAV", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", "PCM_16")])
def test_other_piped_formats_are_decoded_completely(container, subtype):
    samples = read_piped_waveform(Pipe(encode_with_soundfile(NOISE, format=container, subtype=subtype)), None)
    np.testing.assert_allclose(np.concatenate(list(samples)), NOISE, atol=1e-4)


def test_pipe_selects_the_speech_channel_and_rejects_two_speakers(demo_directory):
    bass, alto = (soundfile.read(demo_directory / f"test/synthetic-{name}/00.flac")[0] for name in ("bass", "alto"))
    late = np.pad(bass, (4 * RATE, 0))
    one_microphone = encode_with_soundfile(np.column_stack([0 * late, late]), format="WAV")
    np.testing.assert_allclose(np.concatenate(list(read_piped_waveform(Pipe(one_microphone), None))), late, atol=1e-4)
    call = encode_with_soundfile(
        np.column_stack([np.pad(alto, (0, len(bass))), np.pad(bass, (len(alto), 0))]), format="WAV"
    )
    with pytest.raises(AudioError, match="`channel`"):
        list(read_piped_waveform(Pipe(call), None))
    np.testing.assert_allclose(np.concatenate(list(read_piped_waveform(Pipe(call), 2)))[len(alto) :], bass, atol=1e-4)
