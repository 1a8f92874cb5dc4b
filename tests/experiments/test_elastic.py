"""`speakerver experiments paper` and `rates`."""

import json
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_iris

from speakerver.experiments.elastic import comparison, protocol, report, speech, sweep
from speakerver.experiments.elastic.comparison import Gain
from speakerver.experiments.elastic.study import TableStudy
from speakerver.experiments.elastic.sweep import Runs, Sweep


def create_runs(epochs, max_epochs=100, units=None):
    epochs = np.array([epochs])
    units = np.array([units or range(epochs.size)])
    return Runs(epochs, epochs >= max_epochs, epochs * 0.0, epochs * 0.0, units, np.zeros(1), np.zeros(1))


@pytest.fixture(scope="module")
def study(demo_directory):
    return speech.prepare_study(demo_directory, speech.Reconstruction(), 16, None)


def test_comparison_with_censored_runs_matches_worked_example():
    result = comparison.compare_runs(create_runs([8, 2, 100, 100]), create_runs([2, 4, 100, 50]))
    assert result.mean.value == pytest.approx(210 / 156 - 1)
    assert result.typical.value == pytest.approx((4 * 0.5 * 1 * 2) ** 0.25 - 1)
    assert (result.sooner, result.later) == (0.5, 0.25)


def test_intervals_are_paired_and_resample_whole_units():
    epochs = list(range(2, 42))
    assert comparison.compare_runs(create_runs([2 * n for n in epochs]), create_runs(epochs)).mean == pytest.approx(
        (1, 1, 1)
    )
    base, other = [20] * 20 + [10] * 20, [10] * 40
    by_run, by_speaker = (
        comparison.compare_runs(create_runs(base, units=units), create_runs(other)).mean
        for units in (None, [0] * 20 + [1] * 20)
    )
    assert by_speaker == (0.5, 0, 1) and 0.3 < by_run.low < by_run.high < 0.7


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (0.1, 0.5, comparison.HELD),
        (0.1, 0.3, comparison.WEAKER),
        (-0.1, 0.5, comparison.INCONCLUSIVE),
        (-0.1, 0.3, comparison.FAILED),
    ],
)
def test_verdict_depends_on_interval_bounds(low, high, expected):
    assert comparison.get_verdict(Gain(0.2, low, high), 0.4) == expected


def test_protocol_selects_converging_limits_and_confirms_on_unused_seeds(monkeypatch):
    used_seeds = set()

    def run_fake_seed(study, task):
        """0.05 is the fastest rate, those above 0.1 stall, and an objective of 0.02 has the lowest error."""
        training, seed = task
        used_seeds.add(seed)
        epochs = (
            200 if training.low > 0.1 else 20 + 100 * abs(training.low - 0.05) - 10 * (training.high - training.low)
        )
        rate = training.low * (1.25 if training.mode == "elastic" else 1)
        return [epochs], [epochs == 200], [0], [rate], [seed], abs(training.objective - 0.02), 0

    monkeypatch.setattr(sweep, "_run_seed", run_fake_seed)
    outcome = protocol.run_protocol(TableStudy("scripted", None, None, 2), 2, {})
    assert {name: list(map(protocol.format_rate, pair)) for name, pair in outcome.pairs.items()} == {
        "best": ["0.05", "[0.05, 0.1]"],
        "equal mean": ["0.0625", "[0.05, 0.1]"],
        "constant spread": ["0.1", "0.05"],
        "elastic spread": ["[0.1, 0.2]", "[0.05, 0.15]"],
    }
    assert {training.objective for training in outcome.confirmed} == {0.02}
    assert {int(seed) for runs in outcome.confirmed.values() for seed in runs.units.flat} == used_seeds - {0, 1}


def test_verdict_compares_with_the_best_constant_rate_on_the_confirmation_seeds(monkeypatch):
    def run_fake_seed(study, task):
        """0.1 is the fastest constant rate on the search seeds, and slow on the others."""
        training, seed = task
        epochs = 10 if training.mode == "elastic" else {0.05: 11, 0.1: 9 if seed < 2 else 30}.get(training.rate, 40)
        return [epochs], [False], [0], [training.low], [seed], training.objective, 0

    monkeypatch.setattr(sweep, "_run_seed", run_fake_seed)
    outcome = protocol.run_protocol(TableStudy("scripted", None, None, 2), 2, comparison.create_paper_pairs(200))
    best, control, *paper_claims = report.evaluate_claims(outcome)
    assert control["verdict"] == comparison.CONTROL
    for claim in (best, *paper_claims):
        assert claim["verdict"] == comparison.WEAKER
        assert re.fullmatch(r"mean \+10% .* constant rate of 0\.05", claim["evidence"])


def test_background_speakers_are_excluded_from_trials(study):
    assert len({problem.speaker for problem in study.problems}) == 4  # of six
    assert len(study.frame_counts) == 24 and set(study.recording[study.is_target]) == set(range(24))


def test_paper_command_reports_on_recordings_and_tables(run_cli, demo_directory, study, tmp_path, monkeypatch):
    monkeypatch.setattr("speakerver.experiments.elastic.report.prepare_study", lambda *arguments: study)
    monkeypatch.setattr(speech.SpeechStudy, "rates", (0.1, 0.5))
    monkeypatch.setattr(speech.SpeechStudy, "epoch_limit", 100)
    monkeypatch.setattr(TableStudy, "rates", (0.02, 0.1))
    tables = [tmp_path / f"{name}.csv" for name in ("=a", "b", "c", "d")]
    for file in tables:
        load_iris(as_frame=True).frame.to_csv(file)
    result = run_cli("experiments", "paper", demo_directory, *tables, "--out", tmp_path, "--seeds", 1, "--json")
    output = json.loads(result.stdout)
    assert len(output[demo_directory.name]["claims"]) == 4 and len(output["b"]["claims"]) == 2
    assert min(point["error"] for point in output[demo_directory.name]["points"]) < 0.2
    page = (tmp_path / "elastic-paper.md").read_text()
    assert [(tmp_path / name).is_file() for name in re.findall(r"\]\((\S+)\)", page)] == [True] * 3
    assert "| 4 tables |" in page
    assert "'=a" in set(pd.read_csv(tmp_path / "elastic-paper-settings.csv").data)


def test_paper_command_reports_when_no_rate_converges(run_cli, demo_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(speech.SpeechStudy, "epoch_limit", 1)
    monkeypatch.setattr(protocol, "OBJECTIVES", [0.002])
    result = run_cli(
        "experiments", "paper", demo_directory, "--out", tmp_path, "--model", "paper", "--speakers", 2, "--seeds", 1
    )
    assert "fewer than two rates converged" in result.stdout
    assert "No search for limits was possible" in (tmp_path / "elastic-paper.md").read_text()


def test_cluster_and_local_sweeps_are_equal(study):
    distributed = pytest.importorskip("distributed")
    training = protocol.create_constant_training(0.5, 0.05, 10)
    cluster_options = {"protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, **cluster_options) as cluster:
        sweeps = [Sweep(study, range(2), address, lambda: None) for address in (None, cluster.scheduler_address)]
        local_summary, cluster_summary = (
            instance.measure([training])[training].compute_summary() | {"seconds": 0} for instance in sweeps
        )
    assert local_summary == cluster_summary


def test_rates_command_selects_converging_limits(run_cli, demo_directory):
    arguments = (
        "experiments",
        "rates",
        demo_directory,
        "--speakers",
        1,
        "--max-epochs",
        30,
        "--objective",
        0.1,
        "--rate",
        1e-5,
    )
    output = json.loads(run_cli(*arguments, "--rate", 0.2, "--rate", 0.5, "--json").stdout)
    assert 0.2 <= output["low"] <= output["high"] <= 0.5
    failed = run_cli(*arguments)
    assert failed.exit_code == 2 and "no rate from" in failed.stderr
