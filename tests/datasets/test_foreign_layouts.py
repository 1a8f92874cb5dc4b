import json

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speakerver.audio.clip import Clip
from speakerver.datasets.directories import find_recordings
from speakerver.datasets.locating import locate_recordings
from speakerver.datasets.manifest import read_manifest
from speakerver.datasets.speakers import find_speakers
from speakerver.datasets.transcripts import read_transcripts
from speakerver.errors import InputError

SPEECHBRAIN_HEADER = "ID,duration,wav,start,stop,spk_id\n"


def write_file(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="")
    return path


def write_audio(path, seconds=10, sample_rate=8000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.zeros(seconds * sample_rate), sample_rate, format="WAV")
    return path


@pytest.mark.parametrize(
    "text",
    [
        SPEECHBRAIN_HEADER + "u,3.0,call.wav,16000,40000,ann\n",
        SPEECHBRAIN_HEADER + "u,10.0,call.wav,16000,40000,ann\n",  # the duration of the whole recording
        SPEECHBRAIN_HEADER + "u,3.0,call.wav,2,5,ann\n",
        "speaker,path,start,stop\nann,call.wav,2,5\n",
        "speaker,path,start_sample,end_sample\nann,call.wav,16000,40000\n",
        "speaker,path,start_ms,end_ms\nann,call.wav,2000,5000\n",
        "speaker,path,Start Time,End Time\nann,call.wav,2.0,5.0\n",
        "speaker,path,start,duration\nann,call.wav,2,3\n",
        "speaker,path,offset,duration\nann,call.wav,2,3\n",
        '{"audio_filepath": "call.wav", "offset": 2, "duration": 3.0, "label": "ann"}\n',
    ],
)
def test_segment_units_are_converted_to_seconds(tmp_path, text):
    call = write_audio(tmp_path / "call.wav")
    assert find_speakers(write_file(tmp_path / "list", text)) == {"ann": [Clip(call, 2, 5)]}


def test_milliseconds_are_not_read_as_sample_indices(tmp_path):
    call = write_audio(tmp_path / "call.wav")
    file = write_file(tmp_path / "list", SPEECHBRAIN_HEADER + "u,3.0,call.wav,2000,5000,ann\n")
    assert find_speakers(file) == {"ann": [Clip(call, 2000, 5000)]}  # which the decoder refuses


def test_descriptive_time_columns_select_no_segment(tmp_path):
    file = write_file(tmp_path / "list", "speaker,path,start_time,duration\nann,a.wav,2024-05-01 10:00,3\n")
    assert find_speakers(file) == {"ann": [Clip(tmp_path / "a.wav")]}


def test_nemo_manifest_gives_speakers_segments_and_transcripts(tmp_path):
    records = [
        {"audio_filepath": "a.wav", "duration": 1.5, "label": 7, "text": 'say "4, 2"'},
        {"audio_filepath": "a.wav", "offset": 1.5, "duration": None, "label": "bob"},
    ]
    file = write_file(tmp_path / "manifest.json", "\n".join(map(json.dumps, records)))
    first_clip = Clip(tmp_path / "a.wav", 0, 1.5)
    assert find_speakers(file) == {"7": [first_clip], "bob": [Clip(tmp_path / "a.wav", 1.5)]}
    assert dict(read_transcripts(file)) == {first_clip: 'say "4, 2"'}


@pytest.mark.parametrize("separator", " \t,")
def test_two_column_list_gives_speakers(tmp_path, separator):
    file = write_file(tmp_path / "list", "ann_a.wav\nbob_my take.wav\nann_b.wav\n".replace("_", separator))
    assert find_speakers(file) == {
        "ann": [Clip(tmp_path / "a.wav"), Clip(tmp_path / "b.wav")],
        "bob": [Clip(tmp_path / "my take.wav")],
    }


@pytest.mark.parametrize(
    ("name", "text", "expected_message"),
    [
        ("trials", "ann a.wav target\n", "is not a manifest"),
        ("pairs", "a.wav b.wav\n", "is not a manifest"),
        ("wav.scp", "utt1 a.wav\n", "is not a manifest"),
        ("list", "ann a.wav\nb.wav\n", "line 2: expected <speaker> <path>"),
        ("list", '{\n"a": {}}', "line 1: expected one JSON object per line"),
        ("list", '{"audio_filepath": "a.wav", "label": "ann"}\n[]', "line 2: expected one JSON object per line"),
        ("list", '{"audio_filepath": "a.wav", "text": "4"}', "line 1: the speaker or the path is missing"),
        ("list", '{"audio_filepath": "a.wav", "label": "infer"}', "NeMo's placeholder"),
        ("list", '{"audio_filepath": "a.wav", "label": "ann", "duration": -2}', "the duration must be"),
        ("list", '{"audio_filepath": "a.wav", "label": "ann", "offset": [1]}', "'offset' must be a number"),
        (
            "list",
            'speaker,path,text\nann,a.wav,"One\nbob,b.wav,two"\n',
            "line 2: .*not closed before the row on line 3",
        ),
    ],
)
def test_invalid_manifest_raises_descriptive_error(tmp_path, name, text, expected_message):
    with pytest.raises(InputError, match=expected_message):
        find_speakers(write_file(tmp_path / name, text))


@given(st.lists(st.text('a ,"', max_size=6), min_size=1, max_size=6), st.sampled_from([".mp3", ""]))
def test_literal_quotes_in_tsv_lose_no_row(tmp_path_factory, sentences, suffix):
    rows = "".join(f"s{index}\t{index}{suffix}\t{text}\t{index}\n" for index, text in enumerate(sentences))
    file = write_file(
        tmp_path_factory.getbasetemp() / "quotes/validated.tsv", f"client_id\tpath\tsentence\tvotes\n{rows}"
    )
    actual_rows = [(entry.speaker, entry.cells["votes"]) for entry in read_manifest(file)]
    assert actual_rows == [(f"s{index}", str(index)) for index in range(len(sentences))]


def test_quoted_csv_field_may_span_lines(tmp_path):
    file = write_file(tmp_path / "list", 'speaker,path,text\nann,a.wav,"one\ntwo, three, four"\nbob,b.wav,five\n')
    assert [entry.text for entry in read_manifest(file)] == ["one\ntwo, three, four", "five"]


def test_audio_is_found_by_content_and_skipped_files_are_counted(tmp_path, caplog):
    recordings = [write_audio(tmp_path / "ann/long.memo"), write_audio(tmp_path / "ann/short", seconds=1)]
    write_audio(tmp_path / "loose.wav")
    write_audio(tmp_path / "ann/.hidden.wav")
    for name in ("README", "ann/notes.txt", "ann/.DS_Store", "ann/._short"):
        write_file(tmp_path / name, "some text")
    (tmp_path / "ann/random.bin").write_bytes(np.random.default_rng(0).bytes(100_000))
    assert find_speakers(tmp_path) == {"ann": list(map(Clip, recordings))}
    assert [message.partition(":")[0] for message in caplog.messages] == [
        "skipped 1 file (hidden)",
        "skipped 2 files (not decodable as audio)",
        "skipped 1 file (not in a speaker's subdirectory)",
    ]
    assert find_recordings(tmp_path / "ann") == list(map(Clip, recordings))
    assert locate_recordings(["long"], pytest.fail, tmp_path) == {"long": Clip(recordings[0])}


def test_kaldi_utterances_without_speaker_are_counted(tmp_path, caplog):
    write_file(tmp_path / "wav.scp", "u1 a.wav\nu2 b.wav\n")
    write_file(tmp_path / "utt2spk", "u1 ann\n")
    assert find_speakers(tmp_path) == {"ann": [Clip(tmp_path / "a.wav")]}
    assert caplog.messages == [f"skipped 1 utterance (no speaker in {tmp_path / 'utt2spk'}): u2"]


@pytest.mark.parametrize("groups", [["DR1", "DR2"], ["train", "test"], ["dev-clean"], ["wav"], ["female", "male"]])
def test_directory_level_above_speakers_is_refused(tmp_path, groups):
    for group in groups:
        for speaker in ("ann", "bob"):
            write_file(tmp_path / group / speaker / "1.wav")
    with pytest.raises(InputError, match="directory level above the speakers"):
        find_speakers(tmp_path)


@pytest.mark.parametrize("speakers", [["84", "174"], ["id10270", "id10271"], ["test"], ["Dev", "ann"]])
def test_session_directories_belong_to_their_speaker(tmp_path, speakers):
    for speaker in speakers:
        for session in ("s01", "s02"):
            write_file(tmp_path / speaker / session / "1.wav")
    assert {name: len(clips) for name, clips in find_speakers(tmp_path).items()} == dict.fromkeys(speakers, 2)
