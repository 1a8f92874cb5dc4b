import unicodedata
from pathlib import Path

import pytest

from speakerver.audio.clip import Clip
from speakerver.datasets.directories import find_recordings
from speakerver.datasets.speakers import find_sexes, find_speakers
from speakerver.datasets.transcripts import read_transcripts
from speakerver.errors import InputError, SpeakerverError


def create_files(directory, *names, **texts):
    for name, text in {**dict.fromkeys(names, ""), **texts}.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text, encoding="utf-8", newline="")
    return directory


def list_speaker_paths(directory, **options):
    speakers = find_speakers(directory, **options)
    return {name: [clip.path.relative_to(directory).as_posix() for clip in clips] for name, clips in speakers.items()}


def test_find_speakers_skips_hidden_files_and_keeps_equal_file_names(tmp_path):
    create_files(tmp_path, "ann/1.wav", "ann/day 2/1.WAV", "bob/1.wav", "NA/1.m4a", "empty/notes.txt", "README.md")
    create_files(
        tmp_path, ".DS_Store", "ann/.DS_Store", "ann/._1.wav", "ann/notes.txt", "__MACOSX/ann/1.wav", ".git/a.wav"
    )
    assert list_speaker_paths(tmp_path) == {
        "NA": ["NA/1.m4a"],
        "ann": ["ann/1.wav", "ann/day 2/1.WAV"],
        "bob": ["bob/1.wav"],
        "empty": [],
    }


def test_symlinks_to_ancestors_are_not_followed(tmp_path):
    root = create_files(tmp_path / "set", "ann/1.wav", "bob/1.wav")
    create_files(tmp_path, "elsewhere/2.wav", "unrelated.wav")
    links = {"ann/self": ".", "ann/up": "..", "ann/top": "../..", "ann/cycle": "cycle", "ann/again.wav": "1.wav"}
    for link, target in {**links, "all": ".", "bob/more": "../../elsewhere"}.items():
        (root / link).symlink_to(target)
    assert list_speaker_paths(root) == {"ann": ["ann/1.wav"], "bob": ["bob/1.wav", "bob/more/2.wav"]}


def test_find_recordings_includes_broken_symlink(tmp_path):
    (tmp_path / "gone.wav").symlink_to("nowhere.wav")
    assert find_recordings([tmp_path]) == [Clip(tmp_path / "gone.wav")]


def test_explicit_file_is_included_once_regardless_of_suffix(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "a.wav", "voice"))
    assert find_recordings(["voice", ".", "a.wav"]) == [Clip(tmp_path / "voice"), Clip(tmp_path / "a.wav")]


def test_speaker_name_is_normalized_to_nfc(tmp_path):
    create_files(tmp_path, unicodedata.normalize("NFD", "José/1.wav"))
    assert list(find_speakers(tmp_path)) == [unicodedata.normalize("NFC", "José")]


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda root: find_recordings([root / "absent"]), "no such file or directory: .*absent"),
        (lambda root: find_recordings([root / "notes"]), "no audio files in the directory .*notes"),
        (lambda root: find_speakers(root / "notes"), "no audio files in .*notes"),
        (lambda root: find_speakers(root / "flat"), "no subdirectory per speaker.*`name_pattern`"),
        (lambda root: find_speakers(root / "flat/a.wav"), "`speaker`"),
        (lambda root: find_speakers(root / "notes/a.txt"), "columns 'speaker' and 'path'"),
        (lambda root: find_speakers(root / "flat", name_pattern="{digit}"), "needs {speaker}"),
        (lambda root: find_speakers(root / "flat", name_pattern="{n}_{speaker}"), "a.wav does not match"),
    ],
)
def test_invalid_source_raises_descriptive_error(tmp_path, call, expected_message):
    with pytest.raises(SpeakerverError, match=expected_message):
        call(create_files(tmp_path, "notes/a.txt", "flat/a.wav"))


@pytest.mark.parametrize("pattern", ["{digit}_{speaker}_{take}", "*_{speaker}_*.wav"])
def test_name_pattern_extracts_speaker(tmp_path, pattern):
    create_files(tmp_path, "7_jackson_32.wav", "0_mary_ann_1.wav", "1_007_2.wav")
    assert list_speaker_paths(tmp_path, name_pattern=pattern) == {
        "007": ["1_007_2.wav"],
        "jackson": ["7_jackson_32.wav"],
        "mary_ann": ["0_mary_ann_1.wav"],
    }


KALDI_FILES = {
    "wav.scp": "call my calls/a.wav\n",
    "segments": "u1 call 0.5 2\nu2 call 2 -1\n",
    "utt2spk": "u1 007\nu2 NA\n",
    "text": "u1 one, two\nu2 three, four\n",
    "spk2gender": "007 m\nNA F\n",
}


def test_kaldi_directory_gives_segments_transcripts_and_sexes(tmp_path):
    audio_file = create_files(tmp_path, "my calls/a.wav", **KALDI_FILES) / "my calls/a.wav"
    assert find_speakers(tmp_path) == {"007": [Clip(audio_file, 0.5, 2)], "NA": [Clip(audio_file, 2)]}
    assert read_transcripts(tmp_path / "text")[Clip(audio_file, 2)] == "three, four"
    assert find_sexes(tmp_path) == {"007": "male", "NA": "female"}


def test_kaldi_paths_resolve_against_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(create_files(tmp_path, "my calls/a.wav"))
    assert find_speakers(create_files(tmp_path / "data", **KALDI_FILES))["NA"][0].path == tmp_path / "my calls/a.wav"


@pytest.mark.parametrize(
    ("file", "text", "expected_message"),
    [
        ("wav.scp", "\ncall touch ran |\n", "wav.scp, line 2: a piped command is never run"),
        ("wav.scp", "call a.wav\ncall b.wav\n", "line 2: 'call' is already on line 1"),
        ("segments", "u1 call 2 1\n", "segments, line 1: a segment cannot run"),
        ("segments", "u1 other 0 1\n", "'other' is not in wav.scp"),
        ("utt2spk", "u1 a\nu3 b\n", "utt2spk, line 2: the utterance 'u3'"),
    ],
)
def test_kaldi_errors_include_line_number(tmp_path, monkeypatch, file, text, expected_message):
    monkeypatch.chdir(create_files(tmp_path, **{**KALDI_FILES, file: text}))
    with pytest.raises(InputError, match=expected_message):
        find_speakers(tmp_path)
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    "text",
    [
        "speaker,path,end,text,sex\n007,a/my take.wav,1.5,4 2,f\n",
        "\ufeffVoices;;;;\r\n\r\nGender;File;Speaker ID;End;Words\r\nFemale;a\\my take.wav;007;1,5;4 2\r\n;;;;\r\n",
        '"path"\t"notes"\t"speaker"\tend\tsex\ttext\n"a/my take.wav"\t"two\nlines"\t"007"\t1.5\tF\t4 2',
    ],
)
def test_manifest_dialects_parse_identically(tmp_path, text):
    file = create_files(tmp_path, list=text) / "list"
    clip = Clip(tmp_path / "a/my take.wav", 0, 1.5)
    assert find_speakers(file) == {"007": [clip]}
    assert read_transcripts(file)[clip] == "4 2"
    assert find_sexes(file) == {"007": "female"}


@pytest.mark.parametrize(
    ("rows", "expected_message"),
    [
        ("ann,a.wav\nbob,./a.wav\n", "line 3: ./a.wav is already on line 2"),
        ("ann,a.wav\n,b.wav\n", "line 3: the speaker or the path is missing"),
        ("Smith, Ann,a.wav\n", "line 2: 3 fields"),
        ('ann,"a.wav\nbob,b.wav\n', "line 2: a quoted field is malformed"),
    ],
)
def test_manifest_errors_include_line_number(tmp_path, rows, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_speakers(create_files(tmp_path, list=f"speaker,path\n{rows}") / "list")


@pytest.mark.parametrize(
    ("line", "expected_text"),
    [
        ("ann/my  take.wav 4 2", "4 2"),
        ("./ann/../ann/my  take.wav\t4 2", "4 2"),
        ("ann\\my  take.wav four, two", "four, two"),
        ("file,text\r\nann/my  take.wav,042", "042"),
    ],
)
def test_transcript_lookup_uses_real_path(tmp_path, line, expected_text):
    create_files(tmp_path / "set", "ann/my  take.wav", text=line)
    (tmp_path / "alias").symlink_to("set")
    [clip] = find_speakers(tmp_path / "alias")["ann"]
    assert read_transcripts(tmp_path / "set/text")[clip] == expected_text


def test_conflicting_transcripts_raise_error(tmp_path):
    with pytest.raises(InputError, match=r"line 2: a\.wav has a different transcript"):
        read_transcripts(create_files(tmp_path, text="a.wav 1\na.wav 2\n") / "text")
