"""Recordings with a wrong or missing length, no header, several channels, tones, or a very long duration."""

import io
import os
import subprocess
import sys
import tempfile

import av
import numpy as np
import pytest
import soundfile
import soxr
from hypothesis import given
from hypothesis import strategies as st

from speakerver import Verifier
from speakerver.audio import augment, excerpts
from speakerver.audio.clip import Clip
from speakerver.audio.decode import decode_audio
from speakerver.audio.tones import remove_tones
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets.directories import find_recordings
from speakerver.errors import AudioError, InputError

RATE = 16_000
BASS = "synthetic-bass"
load_waveform = DecodeOptions(RATE).load


@pytest.fixture(scope="module")
def speech(demo_directory):
    return load_waveform(demo_directory / "test" / BASS / "00.flac")


def encode_with_ffmpeg(samples, container, codec, rate=48_000, **options):
    file = io.BytesIO()
    with av.open(file, "w", format=container, options=options) as output:
        stream = output.add_stream(codec, rate=rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = RATE
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def encode_with_soundfile(samples, **options):
    soundfile.write(file := io.BytesIO(), samples, RATE, **options)
    return file.getvalue()


def measure_duration(audio):
    return len(decode_audio(audio)) / RATE


@pytest.mark.parametrize("tagged", ["0", "4"])
def test_mp3_without_length_header_is_decoded_completely(speech, tagged):
    options = {"write_xing": "0", "id3v2_version": tagged}
    # The second part has smaller frames, so a length guessed from the first frames is too short.
    joined = encode_with_ffmpeg(speech, "mp3", "libmp3lame", **options) + encode_with_ffmpeg(
        speech, "mp3", "libmp3lame", 8000, **options
    )
    assert measure_duration(joined) == pytest.approx(2 * len(speech) / RATE, abs=0.35)


@pytest.mark.parametrize("subtype", ["OPUS", "VORBIS"])
def test_chained_ogg_streams_are_all_decoded(speech, subtype, tmp_path):
    (file := tmp_path / "joined.ogg").write_bytes(
        b"".join(encode_with_soundfile(speech, format="OGG", subtype=subtype) for _ in "abc")
    )
    duration = len(speech) / RATE
    assert measure_duration(file) == pytest.approx(3 * duration, abs=0.1)
    assert measure_duration(Clip(file, duration - 0.5, 2 * duration)) == pytest.approx(duration + 0.5, abs=0.01)


@pytest.mark.parametrize("container", ["WAV", "AIFF", "FLAC", "AU", "CAF"])
def test_concatenated_lossless_files_are_rejected(speech, container):
    with pytest.raises(AudioError, match="several concatenated files"):
        decode_audio(2 * encode_with_soundfile(speech, format=container))


def test_wav_with_zero_size_fields_is_decoded_completely(speech):
    data = encode_with_soundfile(speech, format="WAV")
    np.testing.assert_array_equal(
        decode_audio(data[:4] + bytes(4) + data[8:40] + bytes(4) + data[44:]), decode_audio(data)
    )


def test_truncated_file_is_decoded_up_to_its_end(speech):
    fragments = encode_with_ffmpeg(
        speech, "mp4", "aac", movflags="empty_moov+default_base_moof", frag_duration="500000"
    )
    for data in (fragments, encode_with_soundfile(speech, format="FLAC")):
        assert 0.6 < measure_duration(data[: len(data) * 4 // 5]) / (len(speech) / RATE) < 0.95


def test_corrupt_file_is_rejected(speech):
    damaged = bytearray(encode_with_ffmpeg(speech, "mp4", "aac"))
    damaged[2000:12_000] = np.random.default_rng(0).bytes(10_000)
    with pytest.raises(AudioError, match="damaged"):
        decode_audio(damaged)


@pytest.mark.parametrize(
    ("suffix", "subtype"), [(".ulaw", "ULAW"), (".ALAW", "ALAW"), (".sln", "PCM_16"), (".gsm", "GSM610")]
)
def test_headerless_telephony_file_is_decoded_by_extension(speech, tmp_path, suffix, subtype):
    narrow = soxr.resample(speech, RATE, 8000)
    soundfile.write(file := tmp_path / f"call{suffix}", narrow, 8000, subtype, format="RAW")
    assert find_recordings(tmp_path) == [Clip(file)]
    decoded = decode_audio(file)[:, 0]
    assert np.corrcoef(decoded[: len(speech) - 2], soxr.resample(narrow, 8000, RATE)[: len(speech) - 2])[0, 1] > 0.9
    np.testing.assert_allclose(decode_audio(Clip(file, 0.5, 1.5))[500:-500, 0], decoded[8500:23_500], atol=1e-3)
    file.write_bytes(encode_with_soundfile(speech, format="WAV"))
    assert len(decode_audio(file)) == len(speech)  # a header overrides the extension


def encode_shorten_sphere(samples, coding="pcm"):
    """Return 16-bit `samples` as a SPHERE file with Shorten compression: Rice-coded first differences."""

    def encode_rice(value, bits):
        return "0" * (value >> bits) + "1" + format(value & ((1 << bits) - 1) | 1 << bits, "b")[1:]

    # Little-endian samples, one channel, blocks of 256, and no prediction, means or skipped bytes.
    bits = [
        encode_rice(value.bit_length(), 2) + encode_rice(value, value.bit_length()) for value in (5, 1, 256, 0, 0, 0)
    ]
    for block in np.diff(samples.astype(int), prepend=0).reshape(-1, 256).tolist():
        bits += [
            encode_rice(1, 2),
            encode_rice(9, 3),
            *(encode_rice(2 * step if step >= 0 else 2 * ~step + 1, 10) for step in block),
        ]
    stream = "".join([*bits, encode_rice(4, 2)])
    stream += "0" * (-len(stream) % 32)
    coding += ",embedded-shorten-v2.00"
    header = (
        f"NIST_1A\n   1024\nchannel_count -i 1\nsample_count -i {len(samples)}\nsample_rate -i {RATE}\n"
        f"sample_n_bytes -i 2\nsample_byte_format -s2 01\nsample_coding -s{len(coding)} {coding}\nend_head\n"
    )
    return header.ljust(1024).encode() + b"ajkg\2" + int(stream, 2).to_bytes(len(stream) // 8)


def test_shorten_sphere_is_decoded_unless_mulaw(speech):
    samples = (speech[: 64 * 256] * 32768).astype(np.int16)
    np.testing.assert_array_equal(decode_audio(encode_shorten_sphere(samples))[:, 0] * 32768, samples)
    with pytest.raises(AudioError, match="sph2pipe"):
        decode_audio(encode_shorten_sphere(samples, "ulaw"))


def test_binary_file_objects_are_decoded(demo_directory, tmp_path):
    path = demo_directory / "test" / BASS / "00.flac"
    expected, (pipe, into_pipe) = decode_audio(path), os.pipe()
    os.write(into_pipe, short := encode_with_soundfile(expected[:9000], format="WAV"))
    os.close(into_pipe)
    with path.open("rb") as opened, tempfile.NamedTemporaryFile() as just_written, os.fdopen(pipe, "rb") as piped:
        just_written.write(path.read_bytes())
        for file in (opened, opened, just_written, io.BytesIO(path.read_bytes())):
            np.testing.assert_array_equal(decode_audio(file), expected)
        np.testing.assert_array_equal(decode_audio(piped), decode_audio(short))
        with Verifier(tmp_path / "store.db") as verifier:
            assert verifier.enroll("bass", opened).recordings == 1
    with path.open() as text:
        for invalid_audio, message in (
            (text, "binary mode"),
            (opened, "binary mode"),
            (7, "not int"),
            (None, "not None"),
        ):
            with pytest.raises(InputError, match=message):
                decode_audio(invalid_audio)


def add_reverberation(samples, seed):
    response = augment.draw_room_response(np.random.default_rng(seed))
    response[0] = 0.1
    far = np.convolve(np.pad(samples, (200, 0)), response)[: len(samples)]
    return far * (samples.std() / far.std())


@pytest.mark.parametrize("seed", [0, 4, 5])
def test_near_microphone_is_selected_over_reverberant_one(speech, seed):
    np.testing.assert_allclose(
        load_waveform(np.stack([1.5 * add_reverberation(speech, seed), speech])), speech, atol=1e-6
    )


@pytest.mark.parametrize("crosstalk", [0, 0.3])
def test_alternating_speakers_require_channel_despite_crosstalk(demo_directory, speech, crosstalk):
    other = load_waveform(demo_directory / "test/synthetic-alto/01.flac")
    turns = np.pad(speech, (0, len(other))), np.pad(other, (len(speech), 0))
    with pytest.raises(AudioError, match="`channel`"):
        load_waveform(np.stack([turns[n] + crosstalk * add_reverberation(turns[1 - n], n) for n in (0, 1)]))


@given(
    frequencies=st.sampled_from([(440,), (1000,), (2600,), (697, 1209), (941, 1477), (800, 2400, 4000)]),
    length=st.integers(1280, 16_000),
    gap=st.integers(0, 4000),
    first=st.booleans(),
)
def test_loud_tone_is_removed_and_speech_is_kept(speech, frequencies, length, gap, first):
    tone = sum(np.sin(2 * np.pi * partial * np.arange(length) / RATE) / n for n, partial in enumerate(frequencies, 1))
    parts = [np.zeros(300), tone, np.zeros(gap), 0.05 * speech]
    remaining = load_waveform(np.concatenate(parts if first else parts[::-1]))
    assert float(remaining @ remaining) == pytest.approx(0.05**2 * float(speech @ speech), rel=0.05)


def test_beep_does_not_change_a_prompted_decision(verifier, demo_directory, speech):
    digits = next(
        line for line in (demo_directory / "text").read_text().splitlines() if f"test/{BASS}/00" in line
    ).split()[1:]
    beep = np.pad(np.sin(2 * np.pi * 1000 * np.arange(4000) / RATE), 4000)
    for name in (BASS, "synthetic-soprano"):
        plain, beeped = (
            verifier.verify(name, audio, sample_rate=RATE, prompt="".join(digits))
            for audio in (0.02 * speech, np.concatenate([beep, 0.02 * speech, beep]))
        )
        assert plain.accepted == beeped.accepted == (name == BASS)


def test_remove_tones_returns_speech_unchanged(demo_directory):
    for file in demo_directory.glob("*/*/*.flac"):
        samples = decode_audio(file)[:, 0]
        assert remove_tones(samples).samples is samples


def test_excerpts_of_a_long_recording_keep_the_speech(speech, monkeypatch):
    monkeypatch.setattr(excerpts, "MAX_BUFFERED_SAMPLES", 20 * RATE)
    long = np.random.default_rng(0).normal(0, 0.002, 200 * RATE).astype(np.float32)
    for start in (9 * RATE, 163 * RATE):
        long[start : start + len(speech)] += speech
    kept = load_waveform(long)
    assert len(kept) <= 20 * RATE
    assert float(kept @ kept) > 1.95 * float(speech @ speech)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with rlimit")
def test_highly_compressed_file_is_decoded_under_a_memory_limit(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "silence.flac", "w", RATE, 8, compression_level=0) as sound:
        for _ in range(33):
            sound.write(np.zeros((60 * RATE, 8), np.int16))
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_AS, (500 << 20,) * 2);"
        "from speakerver.audio.waveform import DecodeOptions; DecodeOptions().load(sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, path], check=True, env={**os.environ, "OPENBLAS_NUM_THREADS": "1"})
