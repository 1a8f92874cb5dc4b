"""Compare enrollment on one recording, as in a pair list, with enrollment on all recordings, on the same trials.

python scripts/benchmarks/measure_short_enrollment.py SET_DIRECTORY... [--out reports/short-enrolment.md]
"""

import argparse
import os
import tempfile
from pathlib import Path

import numpy as np

from speakerver.audio import SAMPLE_RATE
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.experiment import evaluate
from speakerver.evaluation.lists.writing import write_list
from speakerver.evaluation.protocol.planning import plan_experiment
from speakerver.evaluation.report.analysis import Report
from speakerver.evaluation.report.formatting import format_percent

MAX_NONTARGETS = 2000  # a pair list decodes its test recording again for every trial


def measure_duration(clip: Clip) -> float:
    return len(DecodeOptions().load(clip)) / SAMPLE_RATE


def compare_enrollments(set_directory: Path) -> tuple[str, Report]:
    """Return the table rows of `set_directory`, and the report for enrollment on all recordings."""
    experiment = plan_experiment(set_directory)
    nontargets = np.random.default_rng(0).permutation(np.flatnonzero(~experiment.is_target))[:MAX_NONTARGETS]
    trial_indices = np.union1d(np.flatnonzero(experiment.is_target), nontargets)
    trials = list(zip(experiment.claims.select(trial_indices), experiment.is_target[trial_indices], strict=True))
    median_clips = {
        name: sorted(clips, key=measure_duration)[len(clips) // 2] for name, clips in experiment.enrollment.items()
    }
    with tempfile.TemporaryDirectory() as temporary_directory:
        trial_list, pair_list = Path(temporary_directory, "trials"), Path(temporary_directory, "pairs")
        write_list(trial_list, ([*names, "target" if is_target else "nontarget"] for names, is_target in trials))
        write_list(
            pair_list, ([str(int(is_target)), str(median_clips[name].path), test] for (name, test), is_target in trials)
        )
        reports = [evaluate(set_directory, trials=path) for path in (trial_list, pair_list)]
    lengths = (
        np.mean([sum(map(measure_duration, clips)) for clips in experiment.enrollment.values()]),
        np.mean([measure_duration(clip) for clip in median_clips.values()]),
    )
    rows = []
    for kind, length, report in zip(("all recordings", "one recording"), lengths, reports, strict=True):
        system = report.systems[0]
        cells = [
            set_directory.name,
            f"{kind}, {length:.1f} s",
            f"{system.targets:,} / {system.nontargets:,}",
            format_percent(system.eer),
            f"{format_percent(system.eer_low)} to {format_percent(system.eer_high)}",
            format_percent(system.false_reject_rate),
            format_percent(system.false_accept_rate),
            str(len(report.failures_to_enroll or {})),
        ]
        rows.append(f"| {' | '.join(cells)} |")
    return "\n".join(rows), reports[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="+", type=Path)
    parser.add_argument("--out", type=Path, default=Path(__file__).parents[2] / "reports" / "short-enrolment.md")
    args = parser.parse_args()
    rows, reports = zip(*map(compare_enrollments, args.sets), strict=True)
    settings = reports[0].settings
    set_names = " ".join(directory.name for directory in args.sets)
    lines = [
        "# Error rates with short enrollment",
        "",
        f"Written by `python scripts/benchmarks/measure_short_enrollment.py {set_names}`, "
        f"with the model {settings['model']} ({settings['model_hash'][:12]}).",
        "",
        "Each set is run twice through `evaluate`, on all its target trials and the same random nontarget trials: "
        "enrolled on all recordings, and as a pair list that enrolls each speaker's recording of median duration. "
        f"Decisions aim at {settings['far']:.0%} false accepts.",
        "",
        "| Set | Enrollment | Targets / others | EER | 95% interval | False rejects | False accepts | Not enrolled |",
        "|---|---|---|---|---|---|---|---|",
        *rows,
    ]
    args.out.parent.mkdir(parents=True, exist_ok=True)
    args.out.write_text("\n".join(lines) + "\n", encoding="utf-8")
    print(*lines, sep="\n")


if __name__ == "__main__":
    os.environ["SPEAKERVER_DEFAULT_MODEL"] = "small"
    main()
