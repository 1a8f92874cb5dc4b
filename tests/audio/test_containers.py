"""Tracks, concatenated files, timestamps, segment bounds, SPHERE headers, headerless formats and non-audio files."""

import io
import sqlite3
import zipfile
from contextlib import closing
from fractions import Fraction

import av
import numpy as np
import pytest
import scipy.io
import soundfile
import soxr
from scipy import signal

from speakerver.audio.clip import Clip
from speakerver.audio.decode import decode_audio, decode_pipe
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import AudioError, LimitError

RATE = 16_000


class Pipe(io.BytesIO):
    def seekable(self):
        return False


def encode_tracks(tracks, container, codec, rates=(48_000, 48_000), start_seconds=(0, 0), **codec_options):
    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        streams = [output.add_stream(codec, rate, codec_options, layout="mono") for rate in rates[: len(tracks)]]
        packets = []
        for stream, samples, start in zip(streams, tracks, start_seconds, strict=False):
            frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
            frame.sample_rate, frame.time_base, frame.pts = RATE, Fraction(1, RATE), start * RATE
            packets += stream.encode(frame) + stream.encode(None)
        output.mux(sorted(packets, key=lambda packet: packet.pts * packet.time_base))
    return file.getvalue()


def find_match(decoded, expected):
    """Return the peak normalized cross-correlation, and its lag in seconds."""
    correlation = signal.correlate(decoded, expected) / np.linalg.norm(decoded) / np.linalg.norm(expected)
    return correlation.max(), (correlation.argmax() - len(expected) + 1) / RATE


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("matroska", "flac")])
def test_tracks_are_treated_as_channels(caller, agent, container, codec):
    data = encode_tracks([agent, caller], container, codec, rates=(48_000, 22_050))
    with pytest.raises(AudioError, match=r"`channel` \(1 to 2\)"):
        DecodeOptions().load(data)
    for channel, expected in enumerate([agent, caller], 1):
        assert find_match(DecodeOptions(channel=channel).load(data), expected)[0] > 0.95
    silent_first = encode_tracks([0 * agent[:RATE], caller], container, codec)
    assert find_match(DecodeOptions().load(silent_first), caller)[0] > 0.95


def test_track_without_a_decoder_is_ignored(caller, agent):
    data = encode_tracks([caller, agent], "mov", "aac")
    index = data.rindex(b"stsd")
    data = data[:index] + data[index:].replace(b"mp4a", b"apac").replace(b"esds", b"free")  # Apple's spatial audio
    assert find_match(DecodeOptions().load(data), caller)[0] > 0.95


def test_tracks_are_aligned_by_timestamp_in_files_and_pipes(caller, agent):
    data = encode_tracks([np.tile(agent, 8), caller], "matroska", "flac", (RATE, RATE), start_seconds=(0, 2))
    decoded = decode_audio(data)
    assert len(decoded) == 8 * len(agent)
    assert find_match(decoded[:, 1], caller) == pytest.approx((1, 2), abs=0.01)
    np.testing.assert_array_equal(np.concatenate(list(decode_pipe(Pipe(data), None))), decoded)


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_concatenated_files_are_all_decoded(caller, agent, container, codec, tmp_path):
    (file := tmp_path / "joined").write_bytes(
        b"".join(encode_tracks([samples], container, codec) for samples in (agent, 0 * agent, caller))
    )
    assert len(decode_audio(file)) == pytest.approx(2 * len(agent) + len(caller), abs=0.15 * RATE)
    assert find_match(decode_audio(Clip(file, 2 * len(agent) / RATE))[:, 0], caller)[0] > 0.95


def test_start_timestamp_does_not_count_toward_the_duration_limit(caller):
    data = encode_tracks([caller], "webm", "libopus", start_seconds=(20_000,))
    assert len(decode_audio(data, max_seconds=60)) == pytest.approx(len(caller), abs=1000)
    with pytest.raises(LimitError):
        decode_audio(data, max_seconds=1)


@pytest.mark.parametrize(("container", "codec"), [("wav", "pcm_s16le"), ("mp4", "aac"), ("mp3", "libmp3lame")])
def test_segment_beyond_the_end_raises_audio_error(caller, container, codec, tmp_path):
    (file := tmp_path / "call").write_bytes(encode_tracks([np.resize(caller, 2 * RATE)], container, codec))
    assert len(decode_audio(Clip(file, 1, 2.4))) == pytest.approx(RATE, abs=1000)
    for start, end in ((0, 2 * RATE), (1, 2.7), (2.2, 2.3), (3, None)):
        with pytest.raises(AudioError, match=r"beyond the end of the recording at 2\.0"):
            decode_audio(Clip(file, start, end))


def test_segment_beyond_the_end_of_a_truncated_file_raises_audio_error(caller, tmp_path):
    data = encode_tracks([caller], "flac", "flac", (RATE,))
    (file := tmp_path / "call.flac").write_bytes(data[: len(data) // 2])
    with pytest.raises(AudioError, match="beyond the end"):
        decode_audio(Clip(file, 0, len(caller) / RATE - 0.1))


def encode_sphere(samples, fields, header_size=1024):
    header = (
        f"NIST_1A\n{header_size:7}\nchannel_count -i 1\nsample_count -i {len(samples)}\nsample_rate -i {RATE}\n"
        f"sample_n_bytes -i {samples.itemsize}\n{fields}end_head\n"
    )
    return header.ljust(header_size).encode() + samples.tobytes()


@pytest.mark.parametrize(("byte_format", "dtype"), [("10", ">i2"), ("01", "<i2")])
def test_sphere_byte_order_is_read_from_the_whole_header(caller, byte_format, dtype):
    samples = (caller * 32768).astype(dtype)
    comments = "".join(f"comment_{index} -s8 whatever\n" for index in range(50))
    data = encode_sphere(samples, f"{comments}sample_byte_format -s2 {byte_format}\n", 2048)
    np.testing.assert_array_equal(decode_audio(data)[:, 0] * 32768, samples)
    np.testing.assert_array_equal(np.concatenate(list(decode_pipe(Pipe(data), None)))[:, 0] * 32768, samples)


def test_one_byte_sphere_requires_sample_coding(caller):
    codes = np.frombuffer(encode_tracks([caller], "mulaw", "pcm_mulaw", (RATE,)), np.uint8)
    assert find_match(decode_audio(encode_sphere(codes, "sample_coding -s4 ulaw\n"))[:, 0], caller)[0] > 0.99
    data = encode_sphere(codes, "")
    with pytest.raises(AudioError, match="no sample_coding"):
        decode_audio(data)
    for pipe in (Pipe(data), io.BytesIO(data)):
        with pytest.raises(AudioError, match="no sample_coding"):
            list(decode_pipe(pipe, None))


@pytest.mark.parametrize(
    ("suffix", "container", "codec", "rate", "options"),
    [
        *((f".sln{rate // 1000}", "s16le", "pcm_s16le", rate, {}) for rate in (12_000, 44_100, 48_000, 192_000)),
        *((f".g726-{kilobits}", "g726le", "g726le", 8000, {"b": f"{kilobits}000"}) for kilobits in (16, 24, 32, 40)),
        (".ulw", "mulaw", "pcm_mulaw", 8000, {}),
        (".alw", "alaw", "pcm_alaw", 8000, {}),
        (".G722", "g722", "g722", RATE, {}),
    ],
)
def test_asterisk_format_is_decoded_by_extension(caller, tmp_path, suffix, container, codec, rate, options):
    (file := tmp_path / f"call{suffix}").write_bytes(encode_tracks([caller], container, codec, (rate,), **options))
    decoded = decode_audio(file)[:, 0]
    assert len(decoded) == pytest.approx(len(caller), abs=400)
    assert find_match(decoded, caller)[0] > 0.9


def test_vox_and_g729_are_decoded_by_extension(caller, tmp_path):
    soundfile.write(file := tmp_path / "call.vox", soxr.resample(caller, RATE, 8000), 8000, "VOX_ADPCM", format="RAW")
    assert find_match(decode_audio(file)[:, 0], caller)[0] > 0.9
    (file := tmp_path / "call.g729").write_bytes(np.random.default_rng(0).bytes(1000))  # 100 frames of 10 ms
    assert len(decode_audio(file)) == RATE


def test_ambiguous_headerless_extension_is_explained(caller, tmp_path):
    (file := tmp_path / "call.pcm").write_bytes((caller * 32768).astype("<i2").tobytes())
    with pytest.raises(AudioError, match=r"headerless \.pcm is ambiguous.* \.sln16"):
        decode_audio(file)


@pytest.mark.parametrize(("suffix", "byte"), [(".alaw", b"U"), (".ulaw", b"\xff"), (".ulaw", b"~"), (".sln", b"\0")])
def test_headerless_silence_is_not_mistaken_for_text(tmp_path, suffix, byte):
    (file := tmp_path / f"call{suffix}").write_bytes(16_000 * byte)
    assert len(decode_audio(file)) >= RATE


def test_files_of_other_formats_raise_audio_error(caller, tmp_path):
    mp3 = encode_tracks([caller], "mp3", "libmp3lame")
    solution = "\ufeff\r\nMicrosoft Visual Studio Solution File, Format Version 12.00\r\n" * 200
    for name, encoding in (("project.sln", "utf-8"), ("notes.txt", "utf-16"), ("table.al", "utf-16")):
        (tmp_path / name).write_text(solution, encoding)
    (tmp_path / "slides.pdf").write_bytes(b"%PDF-1.7\nstream\n" + mp3)
    (tmp_path / "model.vox").write_bytes(b"VOX \x96\0\0\0MAIN" + bytes(9000))
    (tmp_path / "random.bin").write_bytes(np.random.default_rng(0).bytes(100_000))
    with zipfile.ZipFile(tmp_path / "calls.zip", "w") as archive:
        archive.writestr("call.mp3", mp3)
    with closing(sqlite3.connect(tmp_path / "calls.db", autocommit=True)) as database:
        database.execute("CREATE TABLE calls AS SELECT ? AS audio", [mp3])
    scipy.io.savemat(tmp_path / "features.mat", {"rate": np.uint16(RATE), "features": caller})
    for file in tmp_path.iterdir():
        with pytest.raises(AudioError, match="not audio"):
            decode_audio(file)
