"""Measure `calibrate` and `adapt` on speakers who were not in their data, and write reports/site-calibration.md.

python scripts/benchmarks/measure_site_calibration.py SPEECH [--campplus FILE.onnx]

SPEECH contains the data sets, each with enroll/, test/ and `trials`.
"""

import argparse
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from speakerver.arrays import IntArray
from speakerver.calibration.site import ScoredTrials, decide_trials, fit_site_calibration
from speakerver.evaluation.adaptation import adapt_model
from speakerver.evaluation.calibration import calibrate_model
from speakerver.evaluation.metrics.rates import DetCurve
from speakerver.evaluation.protocol.planning import plan_experiment
from speakerver.evaluation.report.markdown import format_table, write_page
from speakerver.evaluation.site_rates import SiteRates, measure_site_rates
from speakerver.evaluation.site_trials import ModelTrials, score_experiment
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import LARGE, SMALL, Model
from speakerver.models.registry import resolve_model
from speakerver.models.site_calibration import SiteCalibration

REPORT_FILE = Path(__file__).parents[2] / "reports/site-calibration.md"
RANDOM_SPLIT_COUNT = 200


def select_speakers(trials: ScoredTrials, speakers: IntArray) -> ScoredTrials:
    return trials.select(np.isin(trials.claimed_speakers, speakers) & np.isin(trials.test_speakers, speakers))


def compute_ideal_frr(trials: ScoredTrials) -> float:
    return DetCurve(trials.scores[trials.is_target], trials.scores[~trials.is_target]).compute_frr_at_far(DEFAULT_FAR)


def measure_rates(trials: ScoredTrials, model: Model, site: SiteCalibration | None = None) -> SiteRates:
    return measure_site_rates(trials, decide_trials(trials.scores, model.calibration, site, DEFAULT_FAR))


def format_rates(rates: SiteRates) -> str:
    false_rejects = "none" if rates.false_rejects is None else f"{100 * rates.false_rejects:.1f}"
    return f"{100 * rates.false_accepts:.2f} / {false_rejects}"


def format_estimate(rates: SiteRates) -> str:
    intervals = (rates.false_accept_interval, rates.false_reject_interval)
    return f"{format_rates(rates)} ({' / '.join(f'{100 * low:.1f}–{100 * high:.1f}' for low, high in intervals)})"


def measure_halves(model: Model, trials: ScoredTrials) -> Iterator[list[str]]:
    """Yield a row with the even-indexed speakers as site data, and a row with the odd-indexed speakers."""
    speakers = np.unique(trials.test_speakers)
    for parity, half_name in enumerate(["even", "odd"]):
        site_trials, held_out = (select_speakers(trials, speakers[start::2]) for start in (parity, 1 - parity))
        report = calibrate_model(ModelTrials(model, site_trials, []), DEFAULT_FAR)
        before, after = measure_rates(held_out, model), measure_rates(held_out, model, report.calibration)
        ideal_frr = compute_ideal_frr(held_out)
        assert after.false_rejects is not None
        yield [
            half_name,
            format_estimate(report.after),
            format_rates(before),
            format_rates(after),
            f"{100 * ideal_frr:.1f}",
            f"{before.cllr:.2f} → {after.cllr:.2f}",
        ]


def measure_random_splits(model: Model, trials: ScoredTrials) -> Iterator[list[str]]:
    """Yield statistics over random halves. The fit on all speakers isolates the held-out half's sampling variance."""
    speakers, rng = np.unique(trials.test_speakers), np.random.default_rng(0)
    full_fit = fit_site_calibration(trials, model.calibration, DEFAULT_FAR)
    results: dict[str, list[tuple[float, float, float]]] = {"the other half": [], "all speakers": []}
    for _ in range(RANDOM_SPLIT_COUNT):
        site_trials, held_out = (select_speakers(trials, half) for half in np.array_split(rng.permutation(speakers), 2))
        half_fit = fit_site_calibration(site_trials, model.calibration, DEFAULT_FAR)
        for rows, site in zip(results.values(), (half_fit, full_fit), strict=True):
            accepted = decide_trials(held_out.scores, model.calibration, site, DEFAULT_FAR).accepted
            frr = 1 - accepted[held_out.is_target].mean()
            rows.append((accepted[~held_out.is_target].mean(), frr, frr - compute_ideal_frr(held_out)))
    for fitted_on, rows in results.items():
        far, frr, excess = np.transpose(rows)
        yield [
            fitted_on,
            f"{100 * far.mean():.2f} / {100 * frr.mean():.1f}",
            f"{100 * excess.mean():+.1f} ± {100 * excess.std():.1f}",
        ]


def measure_adaptation(set_directory: Path, model: str | None, encoder: str | None) -> Iterator[list[str]]:
    """Adapt on the even speakers, with and without their later sessions, and score the odd speakers' trials."""
    names = sorted(path.name for path in (set_directory / "enroll").iterdir())
    with tempfile.TemporaryDirectory() as directory_name:
        temporary_directory, held_out_names = Path(directory_name), set(names[1::2])
        rows = list(map(str.split, (set_directory / "trials").read_text().splitlines()))
        multi_session_names = {row[0] for row in rows if row[2] == "target"}  # other speakers have one session
        lines = [" ".join(row) for row in rows if {row[0], Path(row[1]).parent.name} <= held_out_names]
        (temporary_directory / "trials").write_text("\n".join(lines))
        experiment = plan_experiment(set_directory, trials=temporary_directory / "trials")

        def measure_held_out(scoring_model: Model) -> str:
            rates = measure_rates(score_experiment(experiment, scoring_model).trials, scoring_model)
            return f"{format_rates(rates)}, {rates.cllr:.2f}"

        unadapted = measure_held_out(resolve_model(model, encoder)) if model else ""
        for data_name, sessions in [("enrollment only", ["enroll"]), ("two sessions", ["enroll", "test"])]:
            for name in names[::2]:
                for session in sessions if name in multi_session_names else sessions[:1]:
                    shutil.copytree(set_directory / session / name, temporary_directory / data_name / name / session)
            model_file = temporary_directory / f"{len(sessions)}.model"
            report = adapt_model(temporary_directory / data_name, model_file, model=model, encoder=encoder)
            yield [data_name, format_estimate(report.rates), unadapted, measure_held_out(Model.load(model_file))]


def write_report(speech: Path, set_names: Sequence[str], campplus: str | None, report_file: Path) -> None:
    encoders: dict[str | None, str | None] = {SMALL: None} | ({LARGE: campplus, None: campplus} if campplus else {})
    half_rows, split_rows, adaptation_rows = [], [], []
    for set_name in set_names:
        for model_name, encoder in encoders.items():
            labels = [f"`{set_name}`", f"`{model_name}`" if model_name else "CAM++ by `--encoder`"]
            adaptation_rows += [labels + row for row in measure_adaptation(speech / set_name, model_name, encoder)]
            if model_name:
                model = resolve_model(model_name, encoder)
                trials = score_experiment(plan_experiment(speech / set_name), model).trials
                half_rows += [labels + row for row in measure_halves(model, trials)]
                split_rows += [labels + row for row in measure_random_splits(model, trials)]
    write_page(
        report_file,
        "# Site calibration on held-out speakers",
        "Made by `scripts/benchmarks/measure_site_calibration.py`. Pairs are false accepts / false rejects in percent, "
        "at `--far 0.01`, with 95% intervals in brackets. *Ideal* is the held-out half's false-reject rate at the "
        "threshold that gives it 1% false accepts.",
        "## `calibrate`, with half of the speakers as site data",
        format_table(
            ["Set", "Model", "Site speakers", "Estimate", "Before", "After", "Ideal", "Cllr"],
            half_rows,
        ),
        f"## `calibrate`, over {RANDOM_SPLIT_COUNT} random halves",
        "The fit on all speakers includes the held-out ones. Its spread is due to the size of the held-out half alone.",
        format_table(["Set", "Model", "Fitted on", "Mean rates", "False rejects minus ideal"], split_rows),
        "## `adapt`, on the even speakers",
        format_table(["Set", "Model", "Data", "Estimate", "Unadapted, Cllr", "Adapted, Cllr"], adaptation_rows),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech", type=Path)
    parser.add_argument("--sets", nargs="+", default=["telephone", "months"])
    parser.add_argument("--campplus", help="CAM++'s ONNX file; without it, only 'small' is measured")
    parser.add_argument("--out", type=Path, default=REPORT_FILE)
    arguments = parser.parse_args()
    write_report(arguments.speech, arguments.sets, arguments.campplus, arguments.out)


if __name__ == "__main__":
    main()
