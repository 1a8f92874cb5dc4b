"""The report's advice, rankings and full lists, on scores and recordings with known faults."""

import csv
import json
import math
import shutil
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

from speakerver.calibration.site import ScoredTrials
from speakerver.evaluation.experiment import evaluate
from speakerver.evaluation.forecast import forecast_calibration
from speakerver.evaluation.lists.records import Column, Key, SystemScores
from speakerver.evaluation.protocol.issues import DataIssue
from speakerver.evaluation.report import formatting, tables
from speakerver.evaluation.report.analysis import create_full_report, create_summary_report
from speakerver.evaluation.report.numbers import format_rounded_percent
from speakerver.models.registry import resolve_model
from speakerver.models.site_calibration import SiteCalibration

SPEAKER_COUNT, TAKE_COUNT = 20, 12


def create_score_matrix(seed=0):
    """Return scores of shape (claimed speaker, test speaker, take): targets near 6, and nontargets near -6."""
    noise = np.random.default_rng(seed).normal(0, 1.5, (SPEAKER_COUNT, SPEAKER_COUNT, TAKE_COUNT))
    return noise + np.where(np.eye(SPEAKER_COUNT), 6, -6)[..., None]


def create_report(matrix, threshold=0.0):
    claimed, actual, take = np.indices(matrix.shape).reshape(3, -1)
    key = Key(
        (claimed != actual).astype(np.int8),
        Column.from_values(f"s{index}" for index in claimed),
        Column.from_values(f"test/s{index}/{number}.wav" for index, number in zip(actual, take, strict=True)),
    )
    return create_full_report(key, [SystemScores("ours", matrix.ravel()).apply_threshold(threshold)])


def read_csv(file):
    with file.open(encoding="utf-8-sig", newline="") as lines:
        return list(csv.DictReader(lines))


@pytest.mark.parametrize("seed", range(3))
def test_clean_scores_produce_no_advice(seed):
    report = create_report(create_score_matrix(seed))
    assert (report.collect_advice(), report.suspect_labels, report.no_decisions) == ([], [], [])


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (0.01, 0.5)])
def test_mislabeled_recordings_are_listed_at_any_score_scale(scale, offset):
    matrix = create_score_matrix()
    matrix[[1, 2], 1, 0] = -6, 6  # s2 speaks in a recording of s1
    matrix[3, 3, 0] = -6  # a speaker who is not enrolled
    matrix[4, 4, :6] = -6  # a session on another channel
    report = create_report(scale * matrix + offset, offset)
    assert [(row.recording, row.speaker, row.matching_speaker) for row in report.suspect_labels] == [
        ("test/s1/0.wav", "s1", "s2"),
        ("test/s3/0.wav", "s3", None),
    ]


def test_undecided_recordings_are_listed_and_excluded_from_rankings(tmp_path):
    matrix = create_score_matrix()
    matrix[:, 5, :11] = -np.inf
    matrix[6, 6, :2] = -0.5
    report = create_report(matrix)
    assert [(row.speaker, row.errors, row.trials) for row in report.rankings["false_rejects_by_speaker"]] == [
        ("s6", 2, 12)
    ]
    (advice,) = report.collect_advice()
    assert advice.action == "Check 11 test recordings that got no decision."
    assert "The speaker in every case: s5." in advice.evidence
    tables.write_tables(report, tmp_path)
    assert [(row["recording"], row["trials"]) for row in read_csv(tmp_path / advice.file)] == [
        (f"test/s5/{take}.wav", "20") for take in range(11)
    ]
    assert len(read_csv(tmp_path / "false-rejects.csv")) == 13
    assert len(read_csv(tmp_path / "worst-false-rejects.csv")) == 10


def test_false_accepts_are_ranked_by_profile_and_by_impostor():
    matrix = np.concatenate([create_score_matrix(), np.full((SPEAKER_COUNT, 1, TAKE_COUNT), -6.0)], axis=1)
    matrix[0, 1:4, 0] = matrix[0, 1, 1] = 1  # a weak profile
    matrix[7:10, 20, 0] = matrix[7, 20, 1:3] = 1  # an impostor who is not enrolled
    rankings = create_report(matrix).rankings
    first_rows = [rankings[f"false_accepts_by_{role}"][0] for role in ("profile", "impostor")]
    assert [(row.speaker, row.errors, row.trials, row.most_confused_with) for row in first_rows] == [
        ("s0", 4, 240, "s1"),
        ("test/s20", 5, 240, "s7"),
    ]


@pytest.mark.parametrize(
    ("shift", "expected_outcome"), [(0, "no-clear-gain"), (5, "fewer-false-accepts"), (-6, "fewer-false-rejects")]
)
def test_calibration_forecast_detects_shifted_scores(shift, expected_outcome):
    model, matrix = resolve_model("small"), create_score_matrix()
    claimed, actual, _ = np.indices(matrix.shape).reshape(3, -1)
    scores = matrix.ravel() + model.calibration.compute_threshold(0.01) + shift
    trials = ScoredTrials(scores, claimed == actual, claimed, actual, is_cross_session=True)
    forecast = forecast_calibration(trials, model, 0.01)
    assert forecast.outcome == expected_outcome
    assert forecast.false_accepts_after == forecast.false_rejects_after == 0  # the classes are 8 deviations apart
    assert forecast.false_accepts_before == np.mean(matrix.ravel()[claimed != actual] + shift >= 0)
    assert forecast_calibration(replace(trials, is_cross_session=False), model, 0.01).false_rejects_after is None
    assert forecast_calibration(trials.select(claimed < 3), model, 0.01).outcome == "unknown"


def test_calibration_forecast_starts_from_site_calibration_of_model():
    matrix, site = create_score_matrix(), SiteCalibration(2.0, -5.0, [0.1, 0.01], [-3.0, 0.0])
    claimed, actual, _ = np.indices(matrix.shape).reshape(3, -1)
    trials = ScoredTrials(matrix.ravel(), claimed == actual, claimed, actual, is_cross_session=True)
    forecast = forecast_calibration(trials, resolve_model("small").with_site_calibration(site), 0.01)
    assert (forecast.false_accepts_before, forecast.false_rejects_before) == (0, 0)


@given(st.floats(1e-9, 1))
def test_upper_bound_is_never_rounded_down(rate):
    displayed = Decimal(format_rounded_percent(rate, round_up=True).removesuffix("%")) / 100
    assert Decimal(str(rate)) <= displayed <= Decimal(str(1.11 * rate))


def test_comparison_names_system_with_fewest_errors_at_threshold():
    key = Key(np.array([0, 0, 1, 1]))
    shifted = SystemScores("shifted", np.array([-1.0, -2, -3, -4])).apply_threshold(0)
    noisy = SystemScores("noisy", np.array([2.0, -2, -1, -3])).apply_threshold(0)
    scope = formatting.format_comparison_scope(create_summary_report(key, [shifted, noisy]))
    assert "judges the equal error rate" in scope
    assert "noisy has the lowest sum" in scope


@pytest.mark.parametrize("cell", ["=1+1", " =1+1", "\n@A1", "-1+1", "\uff1d1+1"])
def test_formula_cells_are_escaped(cell):
    assert tables.escape_formula(cell) == f"'{cell}"


def test_truncated_note_refers_to_full_list():
    note = DataIssue("code", "Excluded", list("abcdefg")).format_note("data-issues.csv")
    assert note == "Excluded: a; b; c; d; e (the first 5 of 7; data-issues.csv lists all)."


def test_automatic_split_without_sessions_warns_before_results(demo_directory, run_cli, tmp_path):
    for name in ("synthetic-alto", "synthetic-bass"):
        (tmp_path / "set" / name).mkdir(parents=True)
        for file in sorted((demo_directory / "enroll" / name).iterdir())[:2]:
            shutil.copy(file, tmp_path / "set" / name)
    report = evaluate(tmp_path / "set", tmp_path / "out")
    assert report.warnings[0].startswith("The split may be optimistic: 2 of 2 speakers")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert page.index(report.warnings[0]) < page.index('<div class="summary')
    assert [row["code"] for row in read_csv(tmp_path / "out/data-issues.csv")].count("same-session") == 2

    (tmp_path / "scores.csv").write_text("speaker,file,score,label,room\na,x,1,target,r\nb,x,0,nontarget,r\n")
    run_cli("eer", tmp_path / "scores.csv", "--out", tmp_path / "out")
    assert not (tmp_path / "out/data-issues.csv").exists()
    assert "Use the “by” option to break" in (tmp_path / "out/report.html").read_text("utf-8")


def test_evaluate_names_exactly_the_faults_added_to_real_speech(shared_directory, tmp_path):
    source, dataset = shared_directory / "speech/digits", tmp_path / "set"
    speakers = sorted(directory.name for directory in (source / "enroll").iterdir())[:7]
    for name in speakers:
        shutil.copytree(source / "enroll" / name, dataset / "enroll" / name)
        (dataset / "test" / name).mkdir(parents=True)
        for file in sorted((source / "test" / name).iterdir())[:5]:
            shutil.copy(file, dataset / "test" / name)
    short, silent, labeled, actual, mixed = speakers[:5]
    for file in sorted((dataset / "enroll" / short).iterdir())[2:]:
        file.unlink()
    for index in range(30):
        soundfile.write(dataset / "test" / silent / f"silent{index}.wav", np.zeros(16000), 16000)
    shutil.copy(max((source / "test" / actual).iterdir()), dataset / "test" / labeled / "wrong.opus")
    shutil.copy(max((source / "test" / short).iterdir()), dataset / "enroll" / mixed / "wrong.opus")

    evaluate(dataset, tmp_path / "out")
    report = json.loads((tmp_path / "out/metrics.json").read_text("utf-8"))
    expected_codes = ["no-decisions", "suspect-labels", "enrollment-outlier", "short-enrollments"]
    assert [advice["code"] for advice in report["advice"]] == expected_codes
    assert all(read_csv(tmp_path / "out" / advice["file"]) for advice in report["advice"])
    assert [row["speaker"] for row in report["no_decisions"]] == [silent] * 30
    assert [(row["recording"], row["matching_speaker"]) for row in report["suspect_labels"]] == [
        (f"test/{labeled}/wrong.opus", actual)
    ]
    assert [row["item"] for row in report["data_issues"]] == [str(dataset / "enroll" / mixed / "wrong.opus"), short]
    (row,) = report["short_enrollments"]
    assert (row["speaker"], row["missing_seconds"]) == (short, math.ceil(8 - row["speech_seconds"]))
    assert row["missing_recordings"] == math.ceil(8 / (row["speech_seconds"] / 2)) - 2
