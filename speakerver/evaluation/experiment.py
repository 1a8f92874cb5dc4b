"""Evaluate a model on a data set: plan the trials, score them, and report the error rates."""

import os
from collections.abc import Callable, Iterator, Sequence
from importlib.metadata import version
from pathlib import Path

from speakerver import output
from speakerver.datasets.directories import canonicalize_clip
from speakerver.errors import InputError
from speakerver.evaluation.forecast import forecast_calibration
from speakerver.evaluation.lists.records import KINDS, is_of_kind
from speakerver.evaluation.lists.writing import write_list
from speakerver.evaluation.metrics.rates import DEFAULT_COSTS, Costs
from speakerver.evaluation.protocol.planning import Experiment, plan_experiment
from speakerver.evaluation.protocol.prompts import plan_prompts
from speakerver.evaluation.report.analysis import Report, create_full_report
from speakerver.evaluation.report.findings import Findings, list_short_enrollments
from speakerver.evaluation.report.numbers import format_count
from speakerver.evaluation.report.page import stage_report, write_report
from speakerver.evaluation.runner import ExperimentRun
from speakerver.evaluation.site_trials import collect_site_trials
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import DEFAULT, Model
from speakerver.models.profile import RECOMMENDED_SECONDS
from speakerver.models.registry import resolve_model
from speakerver.operations.arguments import validate_far

type PathLike = str | os.PathLike[str]


def evaluate(
    source: PathLike,
    out: PathLike | None = None,
    *,
    model: Model | PathLike | None = None,
    trials: PathLike | None = None,
    enroll: PathLike | None = None,
    columns: str | None = None,
    by: Sequence[str] = (),
    prompts: bool | PathLike = False,
    name_pattern: str | None = None,
    far: float = DEFAULT_FAR,
    costs: Costs | Sequence[Costs] = DEFAULT_COSTS,
    auto: bool = False,
    channel: int | None = None,
    seed: int = 0,
    scheduler: str | None = None,
    title: str | None = None,
    note: str = "",
    progress: Callable[[str], object] = lambda message: None,
) -> Report:
    """Measure the error rates on `source`. If `out` is given, write the scores and the report to that directory.

    `source` has enroll/, test/ and optionally `trials`, or else speakers in any form that `enroll` accepts, which are
    split automatically. `prompts` is a transcript file, or True for the data set's; each trial is then run with its
    correct digits and with wrong ones. `note` is shown below the report's summary.
    """
    source = Path(source)
    trials, enroll, transcript_file = (
        Path(path) if path and path is not True else None for path in (trials, enroll, prompts)
    )
    experiment = plan_experiment(
        source, trials=trials, enroll=enroll, columns=columns, by=by, name_pattern=name_pattern, seed=seed
    )
    prompt_plan = plan_prompts(experiment, transcript_file, seed) if prompts else None
    model = model if isinstance(model, Model) else resolve_model(model or DEFAULT)
    inputs = [source, trials, enroll, transcript_file]
    if out is not None:
        output.check_output(Path(out, "scores"), output.SCORES, inputs=inputs)
    run = ExperimentRun(
        experiment,
        model,
        prompts=prompt_plan,
        far=validate_far(far),
        auto=auto,
        channel=channel,
        scheduler=scheduler,
        progress=progress,
    )
    indices = run.score_trials()
    if is_of_kind(experiment.key.kinds[indices], "spoof").all() or len(set(experiment.is_target[indices].tolist())) < 2:
        causes = [*run.enrollment_errors.values(), *(issue.format_note() for issue in run.issues)]
        raise InputError(f"{source}: too few trials could be scored: {causes[0]}")

    claims, key = experiment.claims, experiment.key.select(indices)
    report_key, systems = run.collect_scores(indices)
    report = create_full_report(
        report_key,
        systems,
        [costs] if isinstance(costs, Costs) else costs,
        excluded_kinds=("spoof", "TW", "IW") if prompt_plan else ("spoof",),
        sexes=experiment.sexes,
        seconds=dict(zip(key.recording or (), run.results.seconds[indices], strict=True)),
        undecided_reasons=run.collect_undecided_reasons(),
        seed=seed,
    )
    report.title, report.note = title or f"Speaker verification on {source.resolve().name}", note
    report.threshold_label = "the default threshold" if far == DEFAULT_FAR else f"the threshold for FAR {far:g}"
    progress("Estimating the effect of calibration")
    report.findings = Findings(
        RECOMMENDED_SECONDS,
        list_short_enrollments(run.enrolled_speech, RECOMMENDED_SECONDS, report_key, systems[0]),
        run.issues + experiment.issues,
        forecast_calibration(collect_site_trials(run, indices), model, far),
    )
    notes = [issue.format_note("data-issues.csv") for issue in report.findings.data_issues]
    notes += ["Trials with wrong digits are counted by kind, and excluded from other metrics."] * bool(prompt_plan)
    report.notes[:0] = notes + experiment.notes
    report.warnings = list(_generate_warnings(run))
    report.failures_to_enroll = run.enrollment_errors
    arguments = {"source": source, "trials": trials, "enroll": enroll, "name_pattern": name_pattern, "channel": channel}
    report.settings = {
        **{name: str(value) for name, value in (arguments | {"prompts": prompts or None}).items() if value is not None},
        "protocol": experiment.protocol,
        "speakers": len(claims.speakers),
        "model": model.name,
        "model_hash": model.hash,
        "auto": auto,
        "far": far,
        "thresholds": sorted(run.results.thresholds),
        **report.settings,
        "onnxruntime": version("onnxruntime"),
    }
    if out is not None:
        rows = zip(run.results.generate_rows(claims, indices, with_decisions=True), key.kinds, strict=True)
        with stage_report(Path(out), inputs) as staging_directory:
            write_list(staging_directory / "scores", ([*row[:3], KINDS[kind].lower(), row[3]] for row, kind in rows))
            write_report(report, staging_directory)
    return report


def _generate_warnings(run: ExperimentRun) -> Iterator[str]:
    """Yield the reasons why the error rates may be lower than in deployment."""
    experiment = run.experiment
    total = format_count(
        len(experiment.claims.speakers), "first recording" if experiment.claims.is_pair_list else "speaker"
    )
    if failure_count := len(run.enrollment_errors):
        yield f"{failure_count:,} of {total} could not enroll. The error rates exclude the trials that claim them."
    consequence = "If they are from one session, expect more false rejects on another day."
    if speakers := experiment.same_session_speakers:
        yield (
            f"The split may be optimistic: {len(speakers):,} of {total} had no session directories, so their "
            f"recordings were split at random. {consequence}"
        )
    elif speakers := _find_shared_file_speakers(experiment):
        yield (
            f"The split may be optimistic: for {len(speakers):,} of {total}, enrollment and test use segments of "
            f"the same file. {consequence}"
        )


def _find_shared_file_speakers(experiment: Experiment) -> set[str]:
    """Return the speakers with a target trial on another segment of one of their enrollment files."""
    claims, speakers = experiment.claims.select(experiment.is_target), set()
    for speaker, trials in claims.group_by_speaker():
        enrollment_clips = set(map(canonicalize_clip, experiment.enrollment[speaker]))
        test_clips = {canonicalize_clip(claims.clips[name]) for _, name in claims.select(trials)} - enrollment_clips
        if {clip.path for clip in enrollment_clips} & {clip.path for clip in test_clips}:
            speakers.add(speaker)
    return speakers
