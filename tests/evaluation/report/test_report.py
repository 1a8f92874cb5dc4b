import csv
import json
import re

import numpy as np
import pytest

from speakerver.evaluation.metrics.rates import eer

SPEAKERS = ["007", "NA", "=1+1", "<b>$x_$", "李", "ann"]


@pytest.fixture
def score_files(tmp_path):
    """A key, and the scores of a weak and a strong system, with one mislabeled trial and one silent recording."""
    rng = np.random.default_rng(0)
    trials = [
        (claim, f"{index}-{take}.wav", claim == speaker)
        for claim in SPEAKERS
        for index, speaker in enumerate(SPEAKERS)
        for take in range(20)
    ]
    (tmp_path / "key").write_text(
        "".join(
            f"{claim} {recording} {'target' if is_same else 'nontarget'}\n" for claim, recording, is_same in trials
        ),
        "utf-8",
    )
    noise = rng.normal(size=len(trials))
    for name, separation in (("weak", 1), ("strong", 3)):
        scores = {
            (claim, recording): -np.inf if recording == "0-0.wav" else separation * (is_same - 0.5) + error
            for (claim, recording, is_same), error in zip(trials, noise, strict=True)
        }
        scores["ann", "1-7.wav"] = 9
        (tmp_path / name).write_text(
            "".join(f"{claim} {recording} {score}\n" for (claim, recording), score in scores.items()), "utf-8"
        )
    values, is_target = np.array(list(scores.values())), np.array([trial[2] for trial in trials])
    return tmp_path, values[is_target], values[~is_target]


def read_csv(file):
    with file.open(encoding="utf-8-sig") as lines:
        return list(csv.DictReader(lines))


def test_eer_prints_metrics_and_counts_failures_to_acquire(run_cli, score_files):
    directory, targets, nontargets = score_files
    command = ["eer", directory / "strong", "--key", directory / "key"]
    metrics = json.loads(run_cli(*command, "--json", "--threshold", 0.5).stdout)
    assert metrics["eer"] == eer(targets, nontargets)
    assert metrics["acquired_eer"] == eer(targets[np.isfinite(targets)], nontargets[np.isfinite(nontargets)])
    assert (metrics["unacquired_recordings"], metrics["unacquired_trials"]) == (1, 6)
    assert metrics["false_accept_rate"] == np.mean(nontargets >= 0.5)
    assert 0 < metrics["min_cllr"] < metrics["cllr"] < 1
    assert metrics["frr_at_far_1_in_1000"] is None
    result = run_cli(*command)
    assert re.search(rf"^EER +{metrics['eer']:.2%}$.*^minDCF.* {metrics['min_dcf']:.4f}$", result.stdout, re.M | re.S)
    assert "Too few trials for false rejects at 0.1%" in result.stderr
    assert json.loads(run_cli(*command, "--json", "--p-target", 0.5).stdout)["min_dcf"] < metrics["min_dcf"]


def test_eer_writes_report_that_compares_two_systems(run_cli, score_files):
    directory, output_directory = score_files[0], score_files[0] / "report"
    (directory / "sexes").write_text("007 m\nNA f\nann f\n")
    (directory / "seconds").write_text("0-1.wav 0.7\n0-2.wav 2\n")
    options = [
        "--spk2gender",
        directory / "sexes",
        "--utt2dur",
        directory / "seconds",
        "--title",
        "<i>$a_$",
        "--seed",
        4,
    ]
    result = run_cli(
        "eer", directory / "weak", directory / "strong", "--key", directory / "key", "--out", output_directory, *options
    )
    assert result.stdout.startswith("strong is significantly better than weak")

    report = json.loads((output_directory / "metrics.json").read_text("utf-8"), parse_constant=pytest.fail)
    weak, strong = report["systems"]
    assert strong["eer_low"] < strong["eer"] < strong["eer_high"]
    assert report["differences"][0]["eer_difference"] == strong["eer"] - weak["eer"]
    assert report["settings"]["seed"] == 4
    assert [float(row["eer"]) for row in read_csv(output_directory / "metrics.csv")] == [weak["eer"], strong["eer"]]
    assert {row["sex"]: row["targets"] for row in report["by_sex"]} == {"female": 40, "male": 20, "unknown": 60}
    assert [row["speech"] for row in report["by_duration"][:3]] == ["0.5 to 1 s", "2 to 3 s", "unknown"]
    assert report["worst_false_accepts"][0]["recording"] == "1-7.wav"
    assert {row["speaker"] for row in report["by_speaker"]} == set(SPEAKERS)
    assert {row["speaker"] for row in read_csv(output_directory / "by-speaker.csv")} ^ set(SPEAKERS) == {
        "=1+1",
        "'=1+1",
    }

    page = (output_directory / "report.html").read_text("utf-8")
    assert f"{strong['eer']:.2%}" in page
    assert "&lt;b&gt;$x_$" in page
    assert not re.search('<b>|<i>|<script|href=|src="(?!data:)', page)
    assert (output_directory / "det.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("scores", "expected_note"),
    [
        ("a x 5 target\nb x -5 nontarget\n", "no errors in 1 target trials"),
        ("a x 0.5 target\nb x 0.5 nontarget\n", "like cosine similarities"),
        ("a x -inf target\nb x inf nontarget\n", "are these distances"),
    ],
)
def test_degenerate_scores_produce_report_with_note(run_cli, tmp_path, scores, expected_note):
    (tmp_path / "scores").write_text(scores)
    assert run_cli("eer", tmp_path / "scores", "--out", tmp_path / "out").exit_code == 0
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert expected_note in page
    assert "Too few speakers for an interval" in page
