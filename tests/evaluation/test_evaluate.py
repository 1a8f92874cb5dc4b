import json
import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.errors import InputError
from speakerver.evaluation.experiment import _find_shared_file_speakers, evaluate
from speakerver.evaluation.protocol import leakage
from speakerver.evaluation.protocol.planning import plan_experiment
from speakerver.evaluation.protocol.splitting import split_speakers

ALTO, BASS, TENOR = "synthetic-alto", "synthetic-bass", "synthetic-tenor"


def create_empty_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def assert_labels_match_speakers(experiment, get_speaker):
    assert [claimed == get_speaker(recording) for claimed, recording in experiment.claims] == list(experiment.is_target)


@pytest.fixture
def dataset(demo_directory, tmp_path):
    for name in (ALTO, BASS):
        for subset in ("enroll", "test"):
            (tmp_path / "set" / subset / name).mkdir(parents=True)
            for file in sorted((demo_directory / subset / name).iterdir())[:3]:
                shutil.copy(file, tmp_path / "set" / subset / name)
    return tmp_path / "set"


def test_plan_keeps_every_listed_trial(demo_directory):
    experiment = plan_experiment(demo_directory)
    assert (experiment.is_target.sum(), len(experiment.claims)) == (36, 36 * 6)
    assert _find_shared_file_speakers(experiment) == set()
    assert_labels_match_speakers(experiment, lambda recording: recording.split("/")[1])


def test_test_only_dataset_uses_enrollment_of_sibling(tmp_path):
    create_empty_files(tmp_path / "set", "enroll/a/1.wav", "text")
    create_empty_files(tmp_path / "set-room", "test/a/1.wav", "test/z/1.wav")
    (tmp_path / "set-room/trials").write_text("1 a test/a/1.wav\n0 a z/1\n")
    experiment = plan_experiment(tmp_path / "set-room")
    assert experiment.enrollment == {"a": [Clip(tmp_path / "set/enroll/a/1.wav")]}
    assert experiment.claims.clips["z/1"] == Clip(tmp_path / "set-room/test/z/1.wav")
    assert experiment.text_files == [tmp_path / "set/text"]


def test_manifest_columns_become_trial_conditions(tmp_path):
    rows = [(name, f"{name}{take}.wav", ("car", "hall")[take % 2]) for name in "ab" for take in range(6)]
    create_empty_files(tmp_path, *(row[1] for row in rows))
    (manifest := tmp_path / "all.csv").write_text("speaker,path,Condition\n" + "\n".join(map(",".join, rows)))
    key = plan_experiment(manifest, by=["condition"]).key
    assert list(key.conditions["condition"]) == [("car", "hall")[int(name[1]) % 2] for name in key.recording]
    assert plan_experiment(manifest).notes[-1].endswith("by a column: Condition.")
    with pytest.raises(InputError, match="choose from Condition"):
        plan_experiment(manifest, by=["room"])


def test_directory_without_sessions_is_split_by_recording(tmp_path):
    create_empty_files(tmp_path, *(f"{name}/{take}.wav" for name in "abcd" for take in range(5)), "lone/1.wav")
    experiment = plan_experiment(tmp_path)
    assert {name: len(clips) for name, clips in experiment.enrollment.items()} == dict.fromkeys("abcd", 3)
    assert not {clip for clips in experiment.enrollment.values() for clip in clips} & {
        *experiment.claims.clips.values()
    }
    assert_labels_match_speakers(experiment, lambda recording: recording.split("/")[0])
    assert [(issue.code, issue.items) for issue in experiment.issues] == [
        ("same-session", list("abcd")),
        ("single-recording", ["lone"]),
    ]
    assert plan_experiment(tmp_path).enrollment == experiment.enrollment != plan_experiment(tmp_path, seed=1).enrollment


@given(st.lists(st.integers(1, 6), min_size=2, max_size=5), st.integers(0, 99))
def test_split_keeps_sessions_disjoint(sizes, seed):
    clips = [
        Clip(Path(f"/a/day{day}/mic{index % 2}/{index}.wav")) for day, size in enumerate(sizes) for index in range(size)
    ]
    enrollment, tests, issues = split_speakers({"a": clips}, seed)
    days = [{clip.path.parts[2] for clip in subset["a"]} for subset in (enrollment, tests)]
    assert all(days) and not days[0] & days[1] and not issues
    assert sorted(enrollment["a"] + tests["a"], key=str) == sorted(clips, key=str)


def test_single_speaker_raises_error(tmp_path):
    create_empty_files(tmp_path, "a/1.wav", "a/2.wav")
    with pytest.raises(InputError, match="no nontarget trials"):
        plan_experiment(tmp_path)


def test_evaluate_reports_leakage_and_failures_to_enroll_and_acquire(dataset, run_cli, tmp_path):
    samples, rate = soundfile.read(dataset / "enroll" / ALTO / "00.flac")
    soundfile.write(dataset / "test" / ALTO / "copy.mp3", 0.5 * samples, rate)
    soundfile.write(dataset / "test" / BASS / "silent.wav", np.zeros(rate), rate)
    create_empty_files(dataset, f"test/{BASS}/broken.wav", f"enroll/{TENOR}/broken.wav")
    (dataset / "spk2gender").write_text(f"{ALTO} f\n{BASS} m\n")

    report = json.loads(run_cli("evaluate", dataset, "--out", tmp_path / "out", "--json").stdout)
    assert (report["targets"], report["nontargets"]) == (3 + 5, 4 + 5)
    assert list(report["failures_to_enroll"]) == [TENOR]
    assert (report["unacquired_recordings"], report["acquired_eer"]) == (2, 0)
    assert f"same audio in enrollment and test: test/{ALTO}/copy.mp3 duplicates" in report["notes"][1]
    assert "broken.wav" in report["notes"][2]
    assert [(row["recording"], row["speaker"]) for row in report["no_decisions"]] == [
        (f"test/{BASS}/broken.wav", BASS),
        (f"test/{BASS}/silent.wav", BASS),
    ]
    assert "broken.wav" in report["no_decisions"][0]["reason"]
    assert report["no_decisions"][1]["reason"].endswith("the recording is silent")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert re.search(r'</h1>\s*<p class="notice">1 of 3 speakers could not enroll', page)
    assert "`" not in page
    assert TENOR in (tmp_path / "out/failures-to-enroll.csv").read_text("utf-8")
    assert [row["sex"] for row in report["by_sex"]] == ["female", "male"]
    assert report["settings"]["model_hash"] in (tmp_path / "out/report.html").read_text("utf-8")
    assert not Path(os.environ["SPEAKERVER_STORE"]).exists()

    recomputed = json.loads(run_cli("eer", tmp_path / "out/scores", "--json").stdout)
    assert all(recomputed[name] == report[name] for name in ("eer", "min_dcf", "cllr", "false_reject_rate"))


def test_prompts_report_each_trial_kind(demo_directory, run_cli, tmp_path):
    trials = [line for line in (demo_directory / "trials").read_text().splitlines() if line.split()[0] in (ALTO, BASS)]
    (tmp_path / "trials").write_text("\n".join(line for line in trials if re.search(r"0[012]\.flac", line)))
    result = run_cli(
        "evaluate", demo_directory, "--trials", tmp_path / "trials", "--out", tmp_path / "out", "--prompts"
    )
    report = json.loads((tmp_path / "out/metrics.json").read_text())
    kinds = {row["kind"]: (row["accepted"], row["trials"]) for row in report["by_trial_kind"]}
    assert [trials for _, trials in kinds.values()] == [6, 6, 30, 30]
    assert kinds["TC"][0] >= 5
    assert kinds["TW"][0] == kinds["IW"][0] == 0
    assert (report["targets"], report["nontargets"]) == (6, 30)  # trials with wrong digits are excluded
    verb = "was" if kinds["IC"][0] == 1 else "were"
    assert f"At the default threshold, {kinds['IC'][0]} of 30 impostor trials {verb} accepted" in result.stdout
    assert "Target speaker, wrong digits: 0 of 6 accepted" in result.stdout


def test_prompts_require_digit_transcripts(dataset):
    with pytest.raises(InputError, match="needs the digits spoken in the test recordings"):
        evaluate(dataset, prompts=True)


def test_evaluate_does_not_overwrite_store_named_scores(dataset, store, tmp_path):
    before = store.rename(tmp_path / "scores").read_bytes()
    with pytest.raises(InputError, match="is not a score file"):
        evaluate(dataset, tmp_path)
    assert (tmp_path / "scores").read_bytes() == before


def test_pair_list_excludes_self_pair(dataset):
    pairs = [f"{int(a == b)} enroll/{a}/00.flac test/{b}/00.flac\n" for a in (ALTO, BASS) for b in (ALTO, BASS)]
    (dataset / "trials").write_text("".join(pairs) + f"1 enroll/{ALTO}/00.flac enroll/{ALTO}/00.flac\n")
    report = evaluate(dataset, note="Synthetic voices")
    assert (report.systems[0].targets, report.systems[0].nontargets, report.eer) == (2, 2, 0)
    assert "same audio" in report.notes[0]


def test_leakage_includes_overlapping_but_not_adjacent_segments(dataset):
    for subset, segments in (("enroll", ["a 0 1", "b 0 1"]), ("test", ["a 0.9 2", "a 1 2", "b 1 2"])):
        (dataset / subset / "wav.scp").write_text(f"a ../test/{ALTO}/00.flac\nb ../test/{BASS}/00.flac\n")
        (dataset / subset / "segments").write_text("".join(f"u{index} {line}\n" for index, line in enumerate(segments)))
        (dataset / subset / "utt2spk").write_text(
            "".join(f"u{index} {line[0]}\n" for index, line in enumerate(segments))
        )
    experiment = plan_experiment(dataset)
    [(test_name, _)] = leakage.find_leakage(experiment.enrollment, experiment.claims, DecodeOptions(), None).duplicates
    assert "[0.9 s to 2 s]" in test_name
    assert _find_shared_file_speakers(experiment) == set(experiment.enrollment)
