"""Build the shipped models: background, cohort, calibration and stream rule. Write their accuracy reports.

python scripts/training/build_models.py SPEECH small large paper [--encoder FILE.onnx] [--campplus FILE.onnx]

`large` contains `small`, so one run of the trials calibrates both. Only its calibration is written.
"""

import argparse
import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

from ablation import format_feature_ablation, format_training_ablation
from background import build_paper, build_small, read_background
from grid import files, report, stream_report, streams
from grid.sets import ROOT

from speakerver.calibration.fitting import fit_calibration
from speakerver.calibration.sequential import StreamTrials, fit_sequential_rule
from speakerver.calibration.trials import Trials
from speakerver.evaluation.report.markdown import write_page
from speakerver.models import large
from speakerver.models.calibration import Calibration
from speakerver.models.model import LARGE, SMALL, Model

MODEL_DIRECTORY = ROOT / "speakerver/models/data"
# The calibration's inputs, of those that `pipeline.compute_features` supplies.
FEATURES = {
    SMALL: [
        "mlp_sounds",
        "mlp_embedding",
        "normalized_cosine",
        "enrollment_inverse_duration",
        "shared_low_band_loss",
        "shared_high_band_loss",
    ],
    LARGE: [
        "pretrained_cosine",
        "pretrained_pseudo_impostor_cosine",
        "mlp_sounds",
        "normalized_cosine",
        "text_dependence",
        "enrollment_inverse_duration",
        "noise_mismatch",
        "enrollment_low_band_loss",
        "shared_high_band_loss",
    ],
    "paper": [
        "mlp_pooled",
        "pseudo_impostor_mlp_pooled",
        "test_inverse_duration",
        "shared_low_band_loss",
        "shared_high_band_loss",
    ],
}
SOURCE_NOTE = "Written by `scripts/training/build_models.py`; see [development](../docs/development.md)."


def calibrate_model(
    name: str, grid: Sequence[Trials], stream_grid: Sequence[StreamTrials], *sections: str
) -> Calibration:
    """Return the calibration fitted on all sets, and write the leave-one-set-out accuracy reports."""
    calibrations = files.fit_with_held_out(grid, lambda others, _: fit_calibration(others, FEATURES[name]))
    write_page(
        ROOT / f"reports/accuracy-{name}.md",
        f"# Error rates of the model `{name}`",
        SOURCE_NOTE,
        *report.format_accuracy(grid, calibrations),
        *format_feature_ablation(grid, FEATURES[name]),
        *sections,
    )
    if not stream_grid:
        return calibrations[None]

    def add_rule(others: list[StreamTrials], population: str | None) -> Calibration:
        rule = fit_sequential_rule(others, calibrations[population])
        return dataclasses.replace(calibrations[population], sequential=rule)

    with_rules = files.fit_with_held_out(stream_grid, add_rule)
    write_page(
        ROOT / f"reports/streams-{name}.md",
        f"# Streams with the model `{name}`",
        SOURCE_NOTE,
        *stream_report.format_streams(stream_grid, with_rules),
    )
    return with_rules[None]


def save_model(model: Model, calibration: Calibration) -> None:
    (MODEL_DIRECTORY / f"{model.name}.model").write_bytes(model.with_calibration(calibration).data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=lambda path: Path(path).resolve())
    parser.add_argument("models", nargs="+", choices=(SMALL, LARGE, "paper"))
    parser.add_argument("--encoder", type=Path, help="default: the one in the installed `small`")
    parser.add_argument("--campplus", type=Path, help="default: the one that users download")
    args = parser.parse_args()
    speech_directory, small = args.speech_directory, Model.load(SMALL)
    if SMALL in args.models:
        onnx = args.encoder.read_bytes() if args.encoder else small.front_end.arrays["onnx"].tobytes()
        small = build_small(onnx, read_background(speech_directory))
    if SMALL in args.models or LARGE in args.models:
        model = (
            large.combine_encoders(small, large.load_encoder(args.campplus), Calibration())
            if LARGE in args.models
            else small
        )
        grids = files.run_grid(speech_directory, model), streams.run_grid(speech_directory, model)
    if SMALL in args.models:
        save_model(small, calibrate_model(SMALL, *grids, *format_training_ablation(speech_directory, small)))
    if LARGE in args.models:
        fields = dataclasses.asdict(calibrate_model(LARGE, *grids))
        (MODEL_DIRECTORY / f"{LARGE}.json").write_text(json.dumps(fields, indent=1) + "\n")
    if "paper" in args.models:
        paper = build_paper(read_background(speech_directory))
        save_model(paper, calibrate_model("paper", files.run_grid(speech_directory, paper), ()))


if __name__ == "__main__":
    main()
