import io
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speakerver.audio import MAX_SECONDS
from speakerver.audio.clip import Clip
from speakerver.audio.decode import decode_audio
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import AudioError, InputError, LimitError
from speakerver.features import vad
from speakerver.models.model import Model
from speakerver.models.speech_detector import remove_non_speech

TIME = np.arange(48_000) / 16_000
GATE = np.sin(4 * np.pi * TIME) > 0
WHITE_NOISE = np.random.default_rng(0).normal(size=len(TIME))


@pytest.fixture
def recording(demo_directory):
    return demo_directory / "test/synthetic-bass/00.flac"


@pytest.fixture
def samples(recording):
    return soundfile.read(recording, dtype="float32")[0]


def encode_with_ffmpeg(samples, container, codec):
    import av

    file = io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(samples[None], format="flt", layout="mono")
        frame.sample_rate = 16_000
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def test_paths_bytes_and_arrays_decode_to_the_same_samples(recording, samples):
    expected = decode_audio(recording)
    np.testing.assert_array_equal(decode_audio(recording.read_bytes()), expected)
    np.testing.assert_array_equal(decode_audio(samples, sample_rate=16_000), expected)
    np.testing.assert_array_equal(decode_audio(samples[None], sample_rate=16_000), expected)
    np.testing.assert_array_equal(decode_audio(Clip(recording, 0.5, 1.0)), expected[8000:16_000])


def test_array_requires_sample_rate_and_is_not_modified(samples):
    with pytest.raises(InputError, match="sample_rate"):
        decode_audio(samples)
    offset_samples = samples + 0.25
    DecodeOptions(16_000).load(offset_samples)
    np.testing.assert_array_equal(offset_samples, samples + 0.25)


@pytest.mark.parametrize(("container", "codec"), [("mp4", "aac"), ("webm", "libopus")])
def test_container_format_is_detected_by_content(samples, tmp_path, container, codec):
    path = tmp_path / "misnamed.wav"
    path.write_bytes(encode_with_ffmpeg(samples, container, codec))
    assert len(decode_audio(path)) == pytest.approx(len(samples), abs=1000)
    assert len(decode_audio(Clip(path, 0.5, 1.0))) == pytest.approx(8000, abs=2)


@pytest.mark.parametrize(
    "playlist",
    [
        "ffconcat version 1.0\nfile real.flac\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:9\n#EXTINF:9,\nreal.flac\n#EXT-X-ENDLIST\n",
    ],
)
def test_playlist_is_not_followed(recording, tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "real.flac").write_bytes(recording.read_bytes())
    (tmp_path / "list.m3u8").write_text(playlist)
    with pytest.raises(AudioError, match="not audio"):
        decode_audio("list.m3u8")


def test_stereo_with_two_speakers_requires_channel(demo_directory, samples):
    other = np.resize(soundfile.read(demo_directory / "test/synthetic-soprano/01.flac")[0], len(samples))
    call = np.stack([samples, other], 1)
    with pytest.raises(AudioError, match="`channel`"):
        DecodeOptions(16_000).load(call)
    np.testing.assert_allclose(DecodeOptions(16_000, channel=2).load(call), other - other.mean(), atol=1e-6)


@pytest.mark.parametrize("gain", [0, -1, 0.5])
def test_stereo_with_one_speaker_selects_a_channel(samples, gain):
    loaded = DecodeOptions(16_000).load(np.stack([gain * np.roll(samples, 9), samples], 1))
    assert loaded.std() == pytest.approx(samples.std(), rel=1e-3)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with rlimit")
def test_overlong_recording_is_rejected_under_a_memory_limit(tmp_path):
    path = tmp_path / "long.wav"
    size = 2 * 48_000 * (MAX_SECONDS + 60)
    soundfile.write(path, np.zeros(1), 48_000, "PCM_16")
    with path.open("r+b") as file:  # a sparse file
        file.seek(40)
        file.write(size.to_bytes(4, "little"))
        file.truncate(44 + size)
    script = (
        "import resource, sys; resource.setrlimit(resource.RLIMIT_DATA, (400 << 20,) * 2);"
        "from speakerver.audio.decode import decode_audio; decode_audio(sys.argv[1])"
    )
    process = subprocess.run(
        [sys.executable, "-c", script, path], capture_output=True, text=True, env={"OPENBLAS_NUM_THREADS": "1"}
    )
    assert "LimitError" in process.stderr.splitlines()[-1]


def test_stream_of_unknown_length_stops_at_max_seconds(samples):
    with pytest.raises(LimitError):
        decode_audio(encode_with_ffmpeg(samples, "adts", "aac"), max_seconds=1)


@pytest.mark.parametrize(
    "sound",
    [
        pytest.param(0 * TIME, id="silence"),
        pytest.param(WHITE_NOISE, id="hiss"),
        pytest.param(WHITE_NOISE * GATE, id="bursts"),
        pytest.param(np.convolve(WHITE_NOISE, 0.99 ** np.arange(500), "same"), id="rumble"),
        pytest.param(np.sin(2764 * TIME) + WHITE_NOISE / 10, id="tone"),
        pytest.param(GATE * (np.sin(4379 * TIME) + np.sin(7596 * TIME)), id="keypad"),
        pytest.param(np.sin(2000 * TIME**2 + 1000 * TIME), id="sweep"),
        pytest.param(GATE * (120 * TIME % 1), id="buzzer"),
    ],
)
def test_non_speech_signals_yield_no_segments(sound):
    speech = remove_non_speech(Model.load("small"), vad.detect_speech(DecodeOptions(16_000).load(sound)))
    assert speech.problem
    assert not speech.segments


@given(before=st.integers(0, 500), after=st.integers(0, 500), gain=st.floats(1e-2, 1e4))
def test_speech_duration_is_invariant_to_padding_and_gain(demo_directory, before, after, gain):
    samples = DecodeOptions().load(demo_directory / "test/synthetic-alto/00.flac")
    changed = np.pad(samples, (160 * before, 160 * after)) * np.float32(gain)
    assert vad.detect_speech(changed).seconds == pytest.approx(vad.detect_speech(samples).seconds, abs=0.05)
