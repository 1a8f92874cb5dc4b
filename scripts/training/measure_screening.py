"""Measure the enrollment's screening of other speakers' recordings, and of digit strings that differ from their text.

python scripts/training/measure_screening.py SPEECH [--campplus FILE.onnx]
"""

import argparse
import itertools
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from grid.sets import ROOT, SETS, read_pairs, read_sexes, read_speech

from speakerver import parallel
from speakerver.adaptation.scoring import encode_recordings, enroll_speakers, run_trials
from speakerver.calibration.trials import AS_RECORDED
from speakerver.enrollment import screening
from speakerver.enrollment.builder import build_profile
from speakerver.enrollment.request import EnrollmentRequest
from speakerver.enrollment.speaker_model import train_speaker_model
from speakerver.evaluation.report.markdown import format_table, write_page
from speakerver.features.vad import Speech, select_evenly_spaced
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import LARGE, SMALL, Model
from speakerver.models.registry import resolve_model
from speakerver.models.speech_detector import remove_non_speech
from speakerver.prompts.enrollment import train_digit_model

MAX_SPEAKERS, NONTARGET_COUNT, ADDED_COUNT = 24, 6, 4
type Outcomes = dict[str, list[bool]]


def screen_speaker(model: Model, work: tuple[Sequence[Speech], Sequence[Speech], list[Sequence[Speech]]]) -> Outcomes:
    enrollment, targets, nontargets = work
    speaker, _ = train_speaker_model(model, enrollment)

    def is_added(recordings: Sequence[Speech]) -> bool:
        return not screening.exceeds_outlier_limit(
            screening.find_unverified_recordings(model, speaker, recordings), recordings
        )

    def screen_recordings(recordings: Sequence[Speech]) -> tuple[np.ndarray, bool]:
        outliers = screening.find_outlier_recordings(model, recordings)
        return outliers, screening.has_multiple_speakers(model, outliers, recordings)

    def is_mixture_enrolled(first: Sequence[Speech], second: Sequence[Speech]) -> bool:
        outliers, is_refused = screen_recordings([*first, *second])
        return not (is_refused or outliers[: len(first)].all() or outliers[len(first) :].all())

    outliers, is_refused = screen_recordings(enrollment)
    batches = [batch for batch in itertools.batched(targets, ADDED_COUNT, strict=False) if len(batch) > 1]
    return {
        "Add: the speaker's own recordings are taken": list(map(is_added, batches)),
        "Add: one own recording is taken": [is_added([recording]) for recording in targets[:ADDED_COUNT]],
        "Add: another speaker's recordings are taken": [is_added(other[:ADDED_COUNT]) for other in nontargets],
        "Add: one recording of another speaker is taken": [is_added(other[-1:]) for other in nontargets],
        "One speaker: a recording is left out": outliers.tolist(),
        "One speaker: the enrollment is refused": [is_refused],
        "Two speakers, 1 and 5 recordings: both enrolled": [is_mixture_enrolled(nontargets[0][-1:], enrollment[-5:])],
        "Two speakers, 3 and 3 recordings: both enrolled": [is_mixture_enrolled(nontargets[0][-3:], enrollment[-3:])],
    }


def list_screening_work(model: Model, speech_directory: Path, set_name: str) -> list[tuple]:
    enrollments, tests = (read_speech(speech_directory, set_name, part, AS_RECORDED) for part in ("enroll", "test"))
    pairs, sexes = set(read_pairs(speech_directory, set_name, AS_RECORDED)), read_sexes(speech_directory, set_name)

    def keep_speech(recordings: Sequence[Speech]) -> list[Speech]:
        return [speech for recording in recordings if (speech := remove_non_speech(model, recording)).segments]

    names, rng, work = list(tests), np.random.default_rng(0), []
    for name in (names[index] for index in select_evenly_spaced(len(names), MAX_SPEAKERS)):
        others = rng.permutation([other for other in names if other != name and sexes.get(other) == sexes.get(name)])
        targets = [speech for index, speech in enumerate(tests[name]) if (name, name, index) in pairs]
        nontargets = [keep_speech(tests[other][:ADDED_COUNT]) for other in others[:NONTARGET_COUNT]]
        work.append((keep_speech(enrollments[name]), keep_speech(targets), list(filter(None, nontargets))))
    return work


def measure_additions(model: Model, speech_directory: Path, set_name: str) -> list[str]:
    """Return the error rates after enrolling half of the recordings, adding the rest, and enrolling all at once."""
    directories = sorted((speech_directory / set_name / "enroll").iterdir())
    halves, added = {}, {}

    def enroll_in_two_steps(_: None, directory: Path) -> None:
        files = sorted(directory.iterdir())
        first = build_profile(model, EnrollmentRequest(directory.name, files[: len(files) // 2], force=True)).profile
        second = build_profile(
            model, EnrollmentRequest(directory.name, files[len(files) // 2 :], previous=first, force=True)
        )
        halves[directory.name], added[directory.name] = first.speaker_model, second.profile.speaker_model

    list(parallel.map_items(enroll_in_two_steps, None, directories))
    whole = enroll_speakers(model, read_speech(speech_directory, set_name, "enroll", AS_RECORDED))
    probes = encode_recordings(model, read_speech(speech_directory, set_name, "test", AS_RECORDED))
    cells, pairs = [], read_pairs(speech_directory, set_name, AS_RECORDED)
    for speaker_models in (halves, added, whole):
        trials = run_trials(model, set_name, (AS_RECORDED, AS_RECORDED), speaker_models, probes, pairs)
        accepted = model.calibration.compute_llr(trials.features) >= model.calibration.compute_threshold(DEFAULT_FAR)
        cells.append(f"{accepted[~trials.is_target].mean():.2%} / {1 - accepted[trials.is_target].mean():.1%}")
    return cells


def screen_texts(model: Model, speaker: Any) -> Outcomes:
    audio, texts = map(list, zip(*speaker.enroll, strict=True))

    def learn_strings(audio: list[np.ndarray], texts: list[str]) -> tuple:
        return train_digit_model(list(zip(audio, texts, strict=True)), None, model.config.digits)

    correct = learn_strings(audio, texts)
    misread = texts[0][:-1] + str((int(texts[0][-1]) + 1 + len(audio[0]) % 9) % 10)
    return {
        "Right texts: a string is left out": [
            not correct.model or index in correct.mismatched_indices for index in range(len(texts))
        ],
        "Texts shifted by a row: refused": [not learn_strings(audio, texts[1:] + texts[:1]).model],
        "Two texts exchanged: both are left out": [
            {0, 1} <= set(learn_strings(audio, [*texts[1::-1], *texts[2:]]).mismatched_indices)
        ],
        "One digit misread: its string is left out": [
            0 in learn_strings(audio, [misread, *texts[1:]]).mismatched_indices
        ],
    }


def format_rates(results: dict[str, list[Outcomes]]) -> str:
    def format_cell(outcomes: list[Outcomes], case: str) -> str:
        values = list(itertools.chain.from_iterable(outcome[case] for outcome in outcomes))
        return f"{np.mean(values):.1%} of {len(values)}"

    cases = next(iter(results.values()))[0]
    return format_table(
        ["", *results], [[case, *(format_cell(outcomes, case) for outcomes in results.values())] for case in cases]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=lambda path: Path(path).resolve())
    parser.add_argument("--campplus", type=Path, help="default: the one that users download")
    args = parser.parse_args()
    sys.path.append(str(ROOT / "scripts/benchmarks"))
    import measure_prompts

    speech_directory, sections = args.speech_directory, []
    models = [resolve_model(LARGE, args.campplus), Model.load(SMALL)]
    for model in models:
        results = {
            name: list(parallel.map_items(screen_speaker, model, list_screening_work(model, speech_directory, name)))
            for name in SETS
        }
        sections += [f"With `{model.name}`:", format_rates(results)]
    by_text = {
        name: list(
            parallel.map_items(screen_texts, models[1], measure_prompts.read_set(speech_directory / name).values())
        )
        for name in ("digits", "fsdd")
    }
    additions = [
        [f"`{model.name}`", name, *measure_additions(model, speech_directory, name)]
        for model in models
        for name in ("digits", "months")
    ]
    write_page(
        ROOT / "reports/screening.md",
        "# Error rates of the enrollment's screening",
        "Written by `scripts/training/measure_screening.py`, with the shipped calibrations. They and the checks'\n"
        "settings were chosen on these sets.",
        "## Other speakers' recordings",
        f"Up to {MAX_SPEAKERS} speakers a set enroll. Additions are test recordings, {ADDED_COUNT} at a\n"
        f"time: their own, and those of {NONTARGET_COUNT} other speakers each, of the same sex if known.",
        *sections,
        "## Error rates after `--add`",
        "False accepts / false rejects. In both sets, impostors say the same words as the speaker.",
        format_table(["Model", "Set", "Half enrolled", "The rest added", "All enrolled at once"], additions),
        "## Wrong texts",
        format_rates(by_text),
    )


if __name__ == "__main__":
    main()
