import numpy as np
import pytest
import soundfile

from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets.kaldi import read_utterances
from speakerver.datasets.locating import locate_recordings
from speakerver.datasets.manifest import read_manifest
from speakerver.datasets.transcripts import read_transcripts
from speakerver.errors import InputError


@pytest.fixture
def resolve_names(tmp_path):
    for name in ("wav/ann/01.wav", "wav/bob/01.wav", "wav/bob/take.2.flac", "wav/bob/only.wav"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()

    def resolve_names(*names):
        clips = locate_recordings(names, lambda name, message: InputError(message), tmp_path).values()
        return [clip.path.relative_to(tmp_path).as_posix() if clip.path.exists() else None for clip in clips]

    return resolve_names


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("take.2", "wav/bob/take.2.flac"),
        ("ann/01", "wav/ann/01.wav"),
        ("ann\\01.wav", "wav/ann/01.wav"),
        ("/home/someone/corpus/ann/01.wav", "wav/ann/01.wav"),
        ("D:\\Corpus\\wav\\bob\\01.wav", "wav/bob/01.wav"),
        ("/home/someone/only.wav", "wav/bob/only.wav"),
        ("/home/someone/ann/only.wav", None),  # must not resolve to bob's file
        ("test/bob/only.wav", None),
        ("nly", None),
    ],
)
def test_name_resolves_by_unique_path_suffix(resolve_names, name, expected):
    assert resolve_names(name) == [expected]


@pytest.mark.parametrize("names", [["01"], ["/elsewhere/01.wav"], ["/day1/only.wav", "/day2/only.wav"]])
def test_ambiguous_name_raises_error(resolve_names, names):
    with pytest.raises(InputError, match="could"):
        resolve_names(*names)


def test_absolute_path_with_longest_matching_suffix_is_resolved(resolve_names):
    assert resolve_names("/old/test/ann/01.wav", "/old/wav/ann/01.wav") == [None, "wav/ann/01.wav"]


def test_manifest_transcripts_and_wav_scp_resolve_path_suffixes(resolve_names, tmp_path):
    clip = Clip(tmp_path / "wav/ann/01.wav")
    (tmp_path / "manifest.csv").write_text("speaker,path\nann,/old/ann/01.wav\n")
    assert read_manifest(tmp_path / "manifest.csv")[0].clip == clip
    (tmp_path / "lists").mkdir()
    (transcript_file := tmp_path / "lists/words").write_text("ann/01 4 8\n")
    assert read_transcripts(transcript_file, [clip])[clip] == "4 8"
    transcript_file.write_text("ann/01 4 8\n01 2\n")
    with pytest.raises(InputError, match="line 2: '01' could be"):
        read_transcripts(transcript_file, [clip, Clip(tmp_path / "wav/bob/01.wav")])
    (tmp_path / "wav.scp").write_text("u1 /old/ann/01.wav\n")
    assert read_utterances(tmp_path) == {"u1": clip}


def test_kaldi_segment_selects_channel(tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.1, (16_000, 2))
    soundfile.write(tmp_path / "call.wav", samples, 16_000, "FLOAT")
    (tmp_path / "wav.scp").write_text("call call.wav\n")
    (tmp_path / "segments").write_text("left call 0 1 0\nright call 0 1 1\n")
    for clip, expected in zip(read_utterances(tmp_path).values(), samples.T, strict=True):
        np.testing.assert_allclose(DecodeOptions().load(clip), expected - expected.mean(), atol=1e-6)
