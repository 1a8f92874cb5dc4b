"""Why the paper's networks stall: convergence and EER at a constant rate, as the reconstruction changes.

python scripts/benchmarks/elastic_stalls.py SET... [--out reports/elastic-stalls.md]
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from speakerver.evaluation.report.markdown import describe_machine, escape_markdown, format_table, write_page
from speakerver.experiments.elastic.protocol import create_constant_training
from speakerver.experiments.elastic.speech import Reconstruction, SpeechStudy, prepare_study
from speakerver.mlp import Job, Result, train_many
from speakerver.mlp.network import TARGET

SPEAKERS = 16
TRAINING = create_constant_training(0.5, 0.005, 1000)
SATURATION = 0.95  # of the opposite target, where the sigmoid has about a quarter of its greatest slope

DEFAULT_CONFIG = Reconstruction()
VARIANTS = {
    "Up to 3 kHz, all voiced frames": replace(DEFAULT_CONFIG, max_frequency=3000, steady=1),
    "Up to 3 kHz, steady frames": replace(DEFAULT_CONFIG, max_frequency=3000),
    "Up to 7.6 kHz, all voiced frames": replace(DEFAULT_CONFIG, steady=1),
    "**Up to 7.6 kHz, steady frames**": DEFAULT_CONFIG,
    "That, with 5 background speakers": replace(DEFAULT_CONFIG, background=5),
}


def measure_saturation(job: Job, result: Result) -> tuple[int, float]:
    """Return the number of samples whose output is saturated with the wrong sign, and their fraction of the energy."""
    outputs, targets = result.network.outputs(job.patterns)[:, 0], np.where(job.labels, TARGET, -TARGET)
    energies = np.square(targets - outputs) / np.bincount(job.labels)[job.labels]  # the classes alternate
    is_saturated = outputs * np.sign(targets) < -SATURATION * TARGET
    return int(is_saturated.sum()), float(energies[is_saturated].sum() / energies.sum())


def measure_study(study: SpeechStudy) -> list[str]:
    jobs = study.create_jobs(0)
    results = train_many(jobs, TRAINING, threads=1)
    stalled = [measure_saturation(*pair) for pair in zip(jobs, results, strict=True) if pair[1].stopped != "objective"]
    cause = "{:.0f}, with {:.0%}".format(*np.median(stalled, 0)) if stalled else ""
    return [
        f"{1 - len(stalled) / len(jobs):.0%}",
        f"{study.compute_test_error([result.network for result in results]):.1%}",
        cause,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports" / "elastic-stalls.md")
    args = parser.parse_args()
    rows = [
        (escape_markdown(source.name), name, *measure_study(prepare_study(source, config, SPEAKERS, None)))
        for source in args.sets
        for name, config in VARIANTS.items()
    ]
    write_page(
        args.out,
        "# Why the paper's networks stall",
        format_table(
            ("Set", "Front end", "Converged", "EER", "Stuck patterns, with their share of the error energy"), rows
        ),
        f"A pattern is stuck if its output is beyond {SATURATION:.0%} of the opposite target. The last column gives "
        "medians over the networks that did not converge. The bold row is what `experiments paper` uses.",
        f"Written by `python scripts/benchmarks/elastic_stalls.py SET...` on {describe_machine()}. "
        f"It trains {SPEAKERS} speakers of each "
        f"set, with one seed, at a constant rate of {TRAINING.rate} to an objective of {TRAINING.objective}, for at "
        f"most {TRAINING.max_epochs:,} epochs. "
        f"The background is {DEFAULT_CONFIG.background} of the set's other speakers.",
    )
    print(args.out.read_text(encoding="utf-8"))


if __name__ == "__main__":
    main()
