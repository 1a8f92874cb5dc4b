import math
import os
import re
import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from speakerver.errors import InputError
from speakerver.evaluation.lists import tables
from speakerver.evaluation.lists.matching import load_class_scores, load_systems
from speakerver.evaluation.lists.records import KINDS
from speakerver.evaluation.lists.tables import read_key, read_scores
from speakerver.evaluation.lists.writing import write_list

EXPECTED_TRIALS = [("007", "a/1.wav", 1.5, True), ("NA", "a/1.wav", -0.25, False), ("NA", "b/1.wav", -math.inf, True)]
LABELED_SCORES = "007 a/1.wav 1.5 target\nNA a/1.wav -0.25 nontarget\nNA b/1.wav -inf target\n"
KEY = "007 a/1.wav target\nNA a/1.wav nontarget\nNA b/1.wav target\n"
SCORES = "007 a/1.wav 1.5\nNA a/1.wav -0.25\nNA b/1.wav -inf\n"


def list_trials(table):
    """Return a tuple per trial: the speaker, the recording, and the score and label if `table` has them."""
    labels = [] if table.kinds is None else [[KINDS[kind] == "target" for kind in table.kinds]]
    return list(zip(table.speaker, table.recording, *(system.scores for system in table.systems), *labels, strict=True))


def match_scores(scores, key, **options):
    key, [system], notes = load_systems({"system": scores}, key, **options)
    return list(zip(key.speaker, key.recording, system.scores, key.is_target, strict=True)), notes


@pytest.fixture
def write_file(tmp_path):
    def write_file(text, name="scores"):
        (tmp_path / name).write_text(text, encoding="utf-8", newline="")
        return tmp_path / name

    return write_file


@pytest.fixture(params=["default", "row by row"])
def parser(request, monkeypatch):
    if request.param == "row by row":
        monkeypatch.setattr(tables, "_read_with_arrow", lambda *_: None)


@pytest.mark.parametrize(
    "text",
    [
        LABELED_SCORES,
        "\ufeff" + LABELED_SCORES.replace("\n", "\r\n"),
        "speaker file score label\r" + LABELED_SCORES.replace("\n", "\r"),
        "\n" + LABELED_SCORES.replace("\n", " \n\n").replace(" ", "  "),
        LABELED_SCORES.replace(" ", "\t").replace("target", "TARGET"),
        LABELED_SCORES.replace(" ", ", "),
        LABELED_SCORES.replace("1.5", "1,5").replace("0.25", "0,25").replace("-", "−"),
        "Run 3;;;\n\nSpeaker ID;Path;LLR;Key\n"
        + LABELED_SCORES.replace(" ", ";").replace(".5", ",5").replace(".2", ",2")
        + ";;;",
        '"","label","score","file","speaker"\n'
        '"1",TRUE,1.5,"a/1.wav","007"\n"2",FALSE,-2.5e-1,"a/1.wav","NA"\n"3",TRUE,-Inf,"b/1.wav","NA"\n',
        "007 a/1.wav 1 1.5\nNA a/1.wav 0 -0.25\nNA b/1.wav 1 -inf\n",
        "1 007 a/1.wav 1.5\n0 NA a/1.wav -0.25\n1 NA b/1.wav -inf\n",
        LABELED_SCORES.replace("\n", " 11.2 10.7 0 1\n"),  # WeSpeaker, after score normalization
        LABELED_SCORES.replace("nontarget", "Different").replace("target", "same"),
        LABELED_SCORES.replace(".wav", ".wav bonafide")
        .replace("1.5 target", "target 1.5")
        .replace("-0.25 nontarget", "nontarget -0.25")
        .replace("-inf target", "target -inf"),
        "speaker file index ours truth\n" + LABELED_SCORES.replace(".wav", ".wav 3"),
    ],
)
def test_score_file_dialects_parse_identically(parser, write_file, text):
    assert list_trials(read_scores(write_file(text))) == EXPECTED_TRIALS


@pytest.mark.parametrize(
    ("key", "scores"),
    [
        (KEY, SCORES),
        (KEY, "".join(reversed(SCORES.splitlines(True)))),
        (KEY, SCORES.replace("a/", ".\\a\\")),
        (KEY, "1.5 007 a/1.wav\n-0.25 NA a/1.wav\n-inf NA b/1.wav\n"),
        ("1 007 a/1.wav\n0 NA a/1.wav\n1 NA b/1.wav\n".replace(" ", "\t"), SCORES),
        ("1 007 a/1.wav\n0 NA a/1.wav\n1 NA b/1.wav\n", SCORES),
        ("file1,file2,label\n" + KEY.replace(" ", ","), SCORES),
        (KEY.replace(".wav", ".wav bonafide"), SCORES),
        (KEY, "1.5\n-0.25\n-inf\n"),
        (
            "modelid\tsegmentid\tside\ttargettype\tgender\n"
            + KEY.replace(".wav", ".wav a").replace("\n", " f\n").replace(" ", "\t"),
            "modelid\tsegmentid\tside\tLLR\n" + SCORES.replace(".wav", ".wav a").replace(" ", "\t"),
        ),
    ],
)
def test_scores_are_matched_to_key(parser, write_file, key, scores):
    trials, notes = match_scores(write_file(scores), write_file(key, "key"))
    assert trials == EXPECTED_TRIALS
    assert not any("left out" in note for note in notes)


@pytest.mark.parametrize(
    "text",
    [
        "12.79 target\n-3.5 nontarget\n",
        "12,79 target\n-3,5 nontarget\n",
        "target 12.79\nnontarget -3.5\n",
        "score,label\n12.79,1\n-3.5,0\n",
        "12.79,1\n-3.5,0\n",
        "score,label\n12.79,1.0\n-3.5,0.0\n",
        "1.000e+00 1.279e+01\n0.000e+00 -3.500e+00\n",
        "1\t12.79\n0\t-3.5\n",
        ",Label,ours\n0,same,12.79\n1,different,-3.5\n",
        "bonafide target 12.79\nbonafide nontarget -3.5\n",
    ],
)
def test_score_file_without_trial_ids_is_parsed(parser, write_file, text):
    key, [system], _ = load_systems({"system": write_file(text)}, None)
    assert (key.speaker, list(system.scores), list(key.is_target)) == (None, [12.79, -3.5], [True, False])


def test_key_preserves_text_dependent_and_spoof_labels(write_file):
    key = read_key(write_file("a w TC\na x tw\na y IC\na z IW\na s spoof\n"))
    assert [KINDS[kind] for kind in key.kinds] == ["TC", "TW", "IC", "IW", "spoof"]


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("speaker,file,label,ours,theirs\na,x,1,1.5,2.5\nb,x,0,-1.5,-2.5\n", ["ours", "theirs"]),
        ("label,score_a,snr,score_b\n1,1.5,9.1,2.5\n0,-1.5,9.2,-2.5\n", ["score_a", "score_b"]),
    ],
)
def test_each_score_column_becomes_a_system(parser, write_file, text, expected_names):
    _, systems, _ = load_systems({"file": write_file(text)}, None)
    assert {system.name: list(system.scores) for system in systems} == dict(
        zip(expected_names, ([1.5, -1.5], [2.5, -2.5]), strict=True)
    )


@pytest.mark.parametrize("header", ["", "wer raum datei x wahr\n"])
def test_columns_argument_overrides_header(parser, write_file, header):
    key = write_file(header + "007 hall a/1.wav - 1\nNA car a/1.wav - 0\nNA hall b/1.wav - 1\n", "key")
    options = {"columns": "speaker,recording,score", "key_columns": "speaker, room, recording, -, label"}
    assert match_scores(write_file(SCORES), key, **options)[0] == EXPECTED_TRIALS
    matched = load_systems({"system": write_file(SCORES)}, key, by=["Room"], **options)
    assert list(matched.key.conditions["Room"]) == ["hall", "car", "hall"]
    with pytest.raises(InputError, match=r"no column 'rum' .* choose from room"):
        load_systems({"system": write_file(SCORES)}, key, by=["rum"], **options)


def test_missing_scores_require_shared_trials(write_file):
    first, second, _ = LABELED_SCORES.splitlines(True)
    files = {"a": write_file(LABELED_SCORES, "a"), "b": write_file("new x 3 target\n" + second + first, "b")}
    with pytest.raises(InputError, match="`shared_trials`"):
        load_systems(files, None)
    key, systems, notes = load_systems(files, None, shared_trials=True)
    assert [list(system.scores) for system in systems] == [[1.5, -0.25]] * 2
    assert list(key.speaker) == ["007", "NA"]
    assert "Only the 2 of 3 trials" in notes[-1]


def test_nist_sides_are_distinct_recordings(write_file):
    table = read_key(write_file("modelid\tsegmentid\tside\ttargettype\nm\tc\ta\ttarget\nm\tc\tb\tnontarget\n"))
    assert list_trials(table) == [("m", "c", True), ("m", "c:b", False)]


def test_paths_may_contain_spaces(write_file):
    assert list_trials(read_key(write_file("1 my  take.wav target\n"))) == [("1", "my  take.wav", True)]
    pairs = read_key(write_file("1 a.wav b.wav\n0 day 1/a.wav day 2/c.wav\n"))
    assert pairs.layout.is_pair_list
    assert list_trials(pairs) == [("a.wav", "b.wav", True), ("day 1/a.wav", "day 2/c.wav", False)]


@pytest.mark.parametrize("line", ["test a.wav target", "speaker utt1 target", "name file 1"])
def test_first_trial_is_not_parsed_as_header(write_file, line):
    assert list_trials(read_key(write_file(line))) == [(*line.split()[:2], True)]


def test_binary_scores_are_not_parsed_as_labels(write_file):
    assert list_trials(read_scores(write_file("a x 1\nb x 0\n"))) == [("a", "x", 1), ("b", "x", 0)]


def test_scores_missing_from_key_are_counted_in_note(write_file):
    trials, [note] = match_scores(write_file("new a/1.wav 9\n" + SCORES + "NA new.wav 9\n"), write_file(KEY, "key"))
    assert trials == EXPECTED_TRIALS
    assert note.startswith("2 scores of")


@pytest.mark.parametrize(
    ("key", "scores", "expected_message"),
    [
        (KEY, SCORES.replace("NA a/1.wav -0.25\n", ""), "key, line 2: .*scores has no score for 'NA a/1.wav'"),
        (KEY, SCORES.replace("007", "7"), "key, line 1: .*has no score for '007 a/1.wav'"),
        (KEY, SCORES + "\n007 a/1.wav 2\n", "scores, line 5: the trial '007 a/1.wav' is already on line 1"),
        (KEY + "NA ./b/1.wav target\n", SCORES, "key, line 4: the trial .* is already on line 3"),
        (KEY, SCORES.replace("-0.25", "NaN"), "scores, line 2: the score 'NaN' is not a number"),
        (KEY, SCORES.replace(" -0.25", ""), "scores, line 2: expected <speaker> <recording> <score>"),
        (KEY, SCORES.replace("-0.25", "3 -0.25"), "scores, line 2: unexpected text after the recording"),
        (KEY, SCORES.replace("-0.25", "1,250"), "line 2: '1,250' has a different decimal mark from line 1"),
        (KEY.replace("nontarget", "maybe"), SCORES, "key, line 2: 'maybe' is neither"),
        (KEY, LABELED_SCORES.replace("nontarget", "target"), "key, line 2: .* has the opposite label"),
        (SCORES, SCORES, "key, line 1: "),
        (KEY, "speaker,file\na,b\n", "line 1: no column is named 'score'"),
        (KEY, "\n", "scores has no trials"),
        (None, SCORES, "`key`"),
        (KEY, "1.5\n2.5\n", "has 2 trials and .* has 3"),
        (KEY, "id,score\nc,1.5\nb,2.5\na,3.5\n", "must both have columns named"),
        (None, "1.5 target\n2.5 nontarget\n3.5 maybe\n", "line 3: 'maybe' is neither"),
    ],
)
def test_errors_include_line_number(parser, write_file, key, scores, expected_message):
    with pytest.raises(InputError, match=expected_message):
        match_scores(write_file(scores), key and write_file(key, "key"))


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_non_utf8_file_raises_error(tmp_path, encoding):
    (tmp_path / "scores").write_text("José a.wav 1\n", encoding=encoding)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_scores(tmp_path / "scores")


def test_named_pipe_is_read_completely(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    threading.Thread(
        target=pipe.write_text, args=["".join(f"a {index}.wav {index}.5\n" for index in range(999))]
    ).start()
    assert list(read_scores(pipe).systems[0].scores) == [index + 0.5 for index in range(999)]


name_strategy = st.text("aé07 ,;|\"'#=", min_size=1, max_size=6).map(str.strip).filter(bool)


@given(st.lists(st.tuples(name_strategy, name_strategy, st.floats(allow_nan=False)), min_size=1, max_size=6))
def test_write_list_round_trips(tmp_path_factory, trials):
    file = tmp_path_factory.getbasetemp() / "round-trip"
    write_list(file, ([speaker, recording, str(score)] for speaker, recording, score in trials))
    assert list_trials(read_scores(file)) == trials


BOB_ROWS = [("a", "a", "t1", 0.9), ("b", "a", "t1", 0.6), ("b", "b", "t2", 0.2), ("a", "c", "t3", -0.1)]


@pytest.mark.parametrize("row_format", ["{} {} {} {}\n", "{}\t{}\t{}.wav\t{}\n", "{} model {} {} {}\n"])
def test_bob_labels_compare_claimed_and_true_speaker(parser, write_file, row_format):
    file = write_file("".join(row_format.format(*row) for row in BOB_ROWS))
    key, [system], _ = load_systems({"system": file}, None)
    assert list(key.is_target) == [True, False, True, False]
    assert list(system.scores) == [0.9, 0.6, 0.2, -0.1]


def test_bob_speaker_id_1_is_not_parsed_as_label(write_file):
    rows = [(claimed, index % 3 + 1, index) for claimed in (1, 2) for index in range(60)]
    file = write_file("".join(f"{claimed} {true} t{index} 0.5\n" for claimed, true, index in rows))
    assert list(load_systems({"system": file}, None).key.is_target) == [row[0] == row[1] for row in rows]


def test_repeated_bob_trials_are_counted_in_note(write_file):
    key, _, notes = load_systems({"system": write_file("a a t 0.9\na a t 0.8\nb a t 0.1\n")}, None)
    assert list(key.is_target) == [True, True, False]
    assert any("1 repeated" in note for note in notes)


def test_path_with_space_is_not_parsed_as_true_speaker(write_file):
    scores = write_file("ann ann 1.wav 0.5\nbob ann 1.wav 0.1\n")
    trials, _ = match_scores(scores, write_file("ann ann 1.wav target\nbob ann 1.wav nontarget\n", "key"))
    assert trials == [("ann", "ann 1.wav", 0.5, True), ("bob", "ann 1.wav", 0.1, False)]
    with pytest.raises(InputError, match="no target and nontarget labels"):
        match_scores(write_file("ann my take.wav 0.5\n"), None)


@pytest.mark.parametrize("row_format", ["{}\n", "probe {}\n", "1 1 t {}\n"])
def test_eer_reads_one_score_file_per_class(write_file, run_cli, row_format):
    genuine = write_file("".join(map(row_format.format, [0.9, 0.8, 0.7, 0.2])), "genuine")
    impostor = write_file("".join(map(row_format.format, [0.6, 0.1, 0.0, -0.1])), "impostor")
    assert re.search(r"EER +25(\.0+)?%", run_cli("eer", "--genuine", genuine, "--impostor", impostor).stdout)


def test_class_file_with_decimal_commas_raises_error(write_file):
    with pytest.raises(InputError, match="'0,9' may be one score or two columns"):
        load_class_scores(write_file("0,9\n0,25\n", "genuine"), write_file("0.1\n", "impostor"))


@pytest.mark.parametrize("key", ["007 a/1.wav hall target\n", "007 a/1.wav\n", "speaker,sex\n007,f\n"])
def test_key_layout_error_names_key_columns(parser, write_file, key):
    with pytest.raises(InputError, match="`key_columns`"):
        match_scores(write_file(SCORES), write_file(key, "key"))


def test_unbalanced_quotes_in_unused_column_lose_no_trial(parser, write_file):
    text = 'speaker\tfile\tscore\tnote\na\tx\t1.5\t"One\nb\tx\t2.5\ttwo\nc\tx\t3.5\tthree"\n'
    assert list(read_scores(write_file(text)).systems[0].scores) == [1.5, 2.5, 3.5]
    with pytest.raises(InputError, match="line 2: a quoted field is malformed"):
        read_scores(write_file(text.replace("\t", ",")))


def test_doubled_carriage_returns_lose_no_trial(parser, write_file):
    text = f"speaker file score label\n{LABELED_SCORES}".replace("\n", "\r\r\n")
    assert list_trials(read_scores(write_file(text))) == EXPECTED_TRIALS


def test_unknown_header_is_reported(write_file, caplog):
    file = write_file("ann x NA\nbob x 0.5\n")
    assert read_scores(file, columns="speaker,recording,score").trial_count == 1
    assert caplog.messages == [f"skipped 1 line (read as the header of {file}): 'ann x NA'"]
