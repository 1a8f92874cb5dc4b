"""The report's summary text, breakdowns, exported files and layout."""

import base64
import csv
import json
import os
import re
import shutil
import subprocess
import sys

import numpy as np
import pytest
from click.testing import CliRunner
from matplotlib import font_manager

from speakerver.cli import cli
from speakerver.evaluation.lists.records import Column, Key, SystemScores
from speakerver.evaluation.metrics.breakdown import sort_condition
from speakerver.evaluation.metrics.rates import compute_error_rates
from speakerver.evaluation.report import formatting, plots
from speakerver.evaluation.report.analysis import create_summary_report
from speakerver.evaluation.report.fonts import FontSelection

LONG_NAME = "ECAPA-TDNN_c1024_voxceleb2_aug_asnorm_qmf_largemargin_finetune_epoch40"
SYSTEMS = [LONG_NAME, "我们的系统", "_50%&$x$"]
SPEAKERS = ["AC/DC", "rejected", "silent", "Maximiliane_Theodora_von_Hohenzollern_Sigmaringen", "ann", "bob"]


@pytest.fixture(scope="module")
def comparison(tmp_path_factory):
    """A report on three systems, without a Chinese font. One speaker is always rejected, and one has no scores."""
    directory, rng = tmp_path_factory.mktemp("comparison"), np.random.default_rng(0)
    lines = ["speaker,file,label,room"]
    for claim in SPEAKERS:
        lines += [
            f"{claim},{speaker}/{index}.wav,{int(claim == speaker)},{'ab'[index % 2]}"
            for speaker in SPEAKERS
            for index in range(10)
        ]
    (directory / "key.csv").write_text("\n".join(lines))
    for index, separation in enumerate((8, 2, 1)):
        with (directory / f"scores{index}").open("w") as scores:
            for claim, file, label, _ in csv.reader(lines[1:]):
                score = separation * (int(label) - 0.5) + rng.normal() - 20 * (claim == "rejected")
                print(claim, file, -np.inf if file.startswith("silent") else score, file=scores)
    (output_directory := directory / "out").mkdir()
    (output_directory / "by-old.csv").write_text("\ufeffsystem,old,targets,nontargets,eer\n", "utf-8")
    (output_directory / "by-hand.csv").write_text("mine\n")
    arguments = [f"{name}={directory}/scores{index}" for index, name in enumerate(SYSTEMS)]
    arguments += [
        "--key",
        directory / "key.csv",
        "--out",
        output_directory,
        "--threshold",
        0,
        "--by",
        "room",
        "--title",
        3 * f"{LONG_NAME} ",
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(font_manager, "findSystemFonts", list)
        result = CliRunner().invoke(cli, ["eer", *map(str, arguments), "--p-target=0.01", "--p-target=0.5"])
    assert result.exit_code == 0, result.output
    return output_directory, json.loads((output_directory / "metrics.json").read_text("utf-8")), result


def create_report(false_accepts=0, false_rejects=11, name="ours", **decisions):
    scores = np.repeat([-1.0, 1, 1, -1], [false_rejects, 240 - false_rejects, false_accepts, 720 - false_accepts])
    system = SystemScores(name, scores, **decisions) if decisions else SystemScores(name, scores).apply_threshold(0)
    report = create_summary_report(Key(np.repeat([0, 1], [240, 720])), [system])
    report.threshold_label = "the default threshold"
    return report


def test_summary_sentence_gives_error_counts():
    report = create_report()
    assert formatting.format_error_counts(report.systems[0], report) == (
        "At the default threshold, 0 of 720 impostor trials were accepted (at most 0.42%), "
        "and 11 of 240 target trials (4.6%) were rejected."
    )


def test_report_notes_all_trials_rejected_despite_zero_eer():
    report = create_report(false_rejects=0, accepted=np.zeros(960, bool))
    assert report.eer == 0
    assert "240 of 240 target trials (100%)" in formatting.format_error_counts(report.systems[0], report)
    assert report.collect_notes()[0].startswith("Every trial was rejected")


def test_spoofed_trials_are_counted_separately(run_cli, tmp_path):
    (tmp_path / "key").write_text("a x bonafide target\nb x bonafide nontarget\na y A01 spoof\na z A02 spoof\n")
    (tmp_path / "scores").write_text("a x 2\nb x -2\na y 3\na z -3\n")
    report = json.loads(
        run_cli("eer", tmp_path / "scores", "--key", tmp_path / "key", "--by", "attack", "--json").stdout
    )
    assert (report["eer"], report["nontargets"]) == (0, 1)
    assert [(row["kind"], row["accepted"], row["trials"]) for row in report["by_trial_kind"]][-1] == ("spoof", 1, 2)
    assert {row["attack"]: row["false_accepts"] for row in report["by_attack"]} == {"A01": 1, "A02": 0, "bonafide": 0}


@pytest.mark.parametrize(
    ("values", "expected_groups"),
    [
        (["b", "", "A"], ["A", "b", "unknown"]),
        (["10", "9", "-5"], ["-5", "9", "10"]),
        (list(map(str, range(20))), ["0 to 3", "4 to 7", "8 to 11", "12 to 15", "16 to 19"]),
    ],
)
def test_condition_values_are_sorted_and_binned(values, expected_groups):
    assert [name for name, _ in sort_condition(Column.from_values(values)).group_indices()] == expected_groups


def test_comparison_starts_with_best_system(comparison):
    output_directory, report, result = comparison
    assert [system["name"] for system in report["systems"]] == SYSTEMS
    assert LONG_NAME in result.stdout.splitlines()[0]
    assert re.search(
        r'</h1>\s*<div class="summary">[^<]*interval of the difference',
        (output_directory / "report.html").read_text("utf-8"),
    )


def test_every_prior_is_reported(comparison):
    _, report, result = comparison
    first, second = report["detection_costs"]
    assert (first["p_target"], second["p_target"], report["min_dcf"]) == (0.01, 0.5, first["min_dcf"])
    assert result.stdout.count("minDCF") == 2


def test_speaker_breakdown_ranks_always_rejected_speakers_first(comparison):
    _, report, _ = comparison
    rows = [row for row in report["by_speaker"] if row["system"] == LONG_NAME]
    assert [(row["speaker"], row["false_rejects"]) for row in rows[:2]] == [("rejected", 10), ("silent", 10)]
    assert (rows[0]["eer"], rows[0]["threshold"]) == (0, 0)
    assert {row["speaker"] for row in rows} == set(SPEAKERS)
    assert [(row["room"], row["targets"]) for row in report["by_room"][:2]] == [("a", 30), ("b", 30)]


def test_failures_to_acquire_count_as_false_rejects(run_cli, tmp_path):
    (tmp_path / "scores").write_text("a x -inf target\na y 2 target\nb y -2 nontarget\n")
    report = json.loads(run_cli("eer", tmp_path / "scores", "--threshold", 0, "--by", "speaker", "--json").stdout)
    assert [(row["recording"], row["score"]) for row in report["worst_false_rejects"]] == [("x", None)]


def test_report_exports_tables_pdfs_and_det_points(comparison):
    output_directory, report, result = comparison
    assert rf"\_50\%\&\$x\$ & {100 * report['systems'][2]['eer']:.2f} &" in (output_directory / "tables.tex").read_text(
        "utf-8"
    )
    assert r"| \_50%\&\$x\$ | a | 30 | 150 |" in (output_directory / "tables.md").read_text("utf-8")
    for name in ("det", "histograms", "calibration"):
        pdf_data = (output_directory / f"{name}.pdf").read_bytes()
        assert b"/CIDFontType2" in pdf_data and b"/Type3" not in pdf_data
    scores = np.loadtxt(output_directory.parent / "scores0", usecols=2)
    is_target = np.loadtxt(output_directory.parent / "key.csv", usecols=2, delimiter=",", skiprows=1) == 1
    points = [
        row
        for row in csv.reader((output_directory / "det.csv").read_text("utf-8-sig").splitlines())
        if row[0] == LONG_NAME
    ]
    assert len(points) > 50
    for _, threshold, false_accepts, false_rejects in points:
        rates = compute_error_rates(scores[is_target], scores[~is_target], float(threshold))
        assert rates == pytest.approx((float(false_rejects), float(false_accepts)))
    assert "No installed font has" in result.stderr
    image = re.search(r"base64,([^\"]+)", (output_directory / "report.html").read_text("utf-8"))[1]
    assert ">我们的系统: EER" in base64.b64decode(image).decode()  # rendered with the browser's fonts
    assert sorted(file.name for file in output_directory.glob("by-*")) == [
        "by-hand.csv",
        "by-room.csv",
        "by-speaker.csv",
    ]


def test_plot_text_fits_outside_axes_and_labels_threshold():
    report = create_report(name=2 * LONG_NAME.upper())
    report.title = 3 * f"{LONG_NAME} "
    det, [histogram] = plots.plot_det(report, FontSelection([])), plots.plot_histograms(report, FontSelection([]))
    for figure in (det, histogram):
        for artist in (*figure.legends, *figure.texts):
            box = artist.get_window_extent()
            assert figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max)
            assert not box.overlaps(figure.axes[0].bbox)
        assert any("the default threshold" in text.get_text() for text in figure.legends[0].texts)
    assert "1" in [label.get_text() for label in det.axes[0].get_xticklabels()]


@pytest.mark.skipif(not shutil.which("chromium") and os.environ.get("CI") != "true", reason="needs chromium")
def test_page_does_not_overflow_on_screen_or_in_print(comparison):
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((comparison[0] / "report.html").as_uri())
        for media, width in (("screen", 320), ("print", 680), ("screen", 1280)):  # A4 minus margins is 680 px
            page.emulate_media(media=media)
            page.set_viewport_size({"width": width, "height": 844})
            overflowing = page.evaluate(
                """() => [...document.querySelectorAll('body *')]
                .filter(e => e.getBoundingClientRect().right > innerWidth + 1 || e.scrollWidth > e.clientWidth + 1)
                .map(e => e.outerHTML.slice(0, 80))"""
            )
            assert overflowing == [], (media, width)
            assert page.locator(".summary").first.bounding_box()["y"] < 500
            split_numbers = page.evaluate(
                """() => [...document.querySelectorAll('td:not(.text), td:not(.text) small')]
                .flatMap(cell => [...cell.childNodes].filter(node => node.nodeType == Node.TEXT_NODE))
                .flatMap(node => [...node.data.matchAll(/\\S+/g)].filter(match => {
                    const range = new Range();
                    range.setStart(node, match.index);
                    range.setEnd(node, match.index + match[0].length);
                    return range.getClientRects().length > 1;
                }).map(match => match[0]))"""
            )
            assert split_numbers == [], (media, width)


def test_eer_command_imports_no_slow_packages(tmp_path):
    (tmp_path / "scores").write_text("a x 2 target\nb x -2 nontarget\n")
    command = [sys.executable, "-X", "importtime", "-m", "speakerver", "eer", tmp_path / "scores"]
    import_log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert not re.findall(r"\| +(pandas|scipy|matplotlib|numba|soundfile)$", import_log, re.MULTILINE)
