"""Measure enrollment and verification on mono calls that hold two speakers. Writes reports/second-speaker.md.

python scripts/benchmarks/measure_second_speaker.py SPEECH [--campplus FILE.onnx]
"""

import argparse
import functools
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from speakerver import parallel, pipeline
from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.waveform import DecodeOptions
from speakerver.backends.speakers import SpeakerBatch
from speakerver.decision import Claim
from speakerver.enrollment.builder import build_profile
from speakerver.enrollment.request import EnrollmentOutcome, EnrollmentRequest
from speakerver.enrollment.second_speaker import read_target_recordings
from speakerver.errors import InputError
from speakerver.evaluation.report.markdown import format_table, write_page
from speakerver.features.spectrum import HOP
from speakerver.models.calibration import DEFAULT_FAR
from speakerver.models.model import Model
from speakerver.models.registry import resolve_model

REPORT_FILE = Path(__file__).parents[2] / "reports/second-speaker.md"
ONE_SPEAKER_SETS = ("telephone", "audiobooks", "months", "an4", "digits", "fsdd")
# The index of each call's agent.
SCENARIOS = {
    "One call": (0,),
    "Two calls, one agent": (0, 0),
    "Two calls, two agents": (0, 1),
    "Three calls, three agents": (0, 1, 2),
}
MAX_WRONG_FRACTION = 0.2  # of the enrolled speech, for an enrollment to count as resolved


@functools.cache
def read_clips(speaker_directory: Path) -> list[FloatArray]:
    return [DecodeOptions().load(file) for file in sorted(speaker_directory.glob("*"))]


def mix_call(sides: Sequence[Sequence[FloatArray]], rng: np.random.Generator) -> tuple[FloatArray, FloatArray]:
    """Return a call in which the sides alternate, within 6 dB of each other, and the side of each sample."""
    gains, turns, labels = 0.05 * 2 ** rng.uniform(-0.5, 0.5, len(sides)), [], []
    for index in range(max(map(len, sides))):
        for side, clips in enumerate(sides):
            for clip in clips[index : index + 1]:
                pause = np.zeros(rng.integers(SAMPLE_RATE // 10, SAMPLE_RATE // 2), np.float32)
                turns.append(np.append(clip * float(gains[side] / clip.std()), pause))
                labels.append(np.full(len(turns[-1]), side))
    return np.concatenate(turns), np.concatenate(labels)


def create_request(waveforms: Sequence[FloatArray]) -> EnrollmentRequest:
    return EnrollmentRequest("customer", waveforms, options=DecodeOptions(SAMPLE_RATE))


def classify_enrollment(model: Model, calls: Sequence[tuple[FloatArray, FloatArray]]) -> str:
    """Return "refused", "resolved" or "wrong". Side 0 of each call is the customer."""
    request, outcome = create_request([waveform for waveform, _ in calls]), EnrollmentOutcome()
    try:
        recordings, _ = read_target_recordings(model, request, outcome)
    except InputError:
        return "refused"
    labels = [
        calls[int(recording.label.split()[-1]) - 1][1][segment.frame_indices * HOP]
        for recording in recordings
        for segment in recording.speech.segments
    ]
    return "resolved" if np.concatenate(labels).mean() <= MAX_WRONG_FRACTION else "wrong"


def list_speakers(set_directory: Path) -> list[str]:
    return sorted(path.name for path in (set_directory / "enroll").iterdir())


def read_all_clips(set_directory: Path, speaker: str) -> list[FloatArray]:
    return read_clips(set_directory / "enroll" / speaker) + read_clips(set_directory / "test" / speaker)


def measure_two_speaker_enrollments(model: Model, set_directory: Path, agent_indices: Sequence[int]) -> Counter[str]:
    """Each speaker is the customer twice. The clips of a side are divided among the calls, up to three for each."""
    speakers, rng, enrollments = list_speakers(set_directory), np.random.default_rng(1), []
    for customer in 2 * speakers:
        agents = rng.permutation([speaker for speaker in speakers if speaker != customer])
        enrollments.append(
            [
                mix_call(
                    [
                        read_all_clips(set_directory, side)[call :: len(agent_indices)][:3]
                        for side in (customer, agents[agent_index])
                    ],
                    rng,
                )
                for call, agent_index in enumerate(agent_indices)
            ]
        )
    return Counter(parallel.map_items(classify_enrollment, model, enrollments))


def count_refusals(model: Model, set_directory: Path, *, concatenate: bool) -> str:
    clips = (read_clips(set_directory / "enroll" / speaker) for speaker in list_speakers(set_directory))
    enrollments = (
        [(waveform, np.zeros(len(waveform))) for waveform in ([np.concatenate(files)] if concatenate else files)]
        for files in clips
    )
    results = list(parallel.map_items(classify_enrollment, model, enrollments))
    return f"{results.count('refused')} of {len(results)}"


def measure_verification(model: Model, set_directory: Path) -> list[str]:
    """Return the cells of the verification table. Each speaker's test clips alternate with those of the next."""
    clips = {name: read_clips(set_directory / "test" / name) for name in list_speakers(set_directory)}
    requests = [create_request(read_clips(set_directory / "enroll" / name)) for name in clips]
    claims = [
        Claim(name, model, SpeakerBatch(model, {name: outcome.profile.speaker_model}))
        for name, outcome in zip(clips, parallel.map_items(build_profile, model, requests), strict=True)
        if outcome.profile
    ]
    speakers, rng = [name for name in clips if len(clips[name]) >= 4], np.random.default_rng(2)
    counts: dict[str, list[bool]] = {key: [] for key in ("detected", "target", "alone", "impostor", "minor")}
    for first, second in zip(speakers, np.roll(speakers, 1).tolist(), strict=True):
        for key, sides in (
            ("target", [clips[first][:3], clips[second][:3]]),
            ("alone", [clips[first][:3]]),
            ("minor", [clips[first][:1], read_all_clips(set_directory, second)[:5]]),
        ):
            verdicts = pipeline.verify_waveform(claims, mix_call(sides, rng)[0], DEFAULT_FAR, None)
            counts[key] += [verdict.accepted for verdict in verdicts if verdict.speaker == first]
            if key == "target":
                counts["detected"].append(verdicts[0].speaker_count == 2)
                counts["impostor"] += [
                    verdict.accepted for verdict in verdicts if verdict.speaker not in (first, second)
                ]
    return [f"{sum(values)} of {len(values)}" for values in counts.values()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=Path)
    parser.add_argument("--campplus", type=Path, help="default: the one that users download")
    args = parser.parse_args()
    models, telephone = (
        [resolve_model("large", args.campplus), Model.load("small")],
        args.speech_directory / "telephone",
    )
    outcomes = ("resolved", "refused", "wrong")
    enrollment_rows = []
    for model in models:
        for scenario, agent_indices in SCENARIOS.items():
            counts = measure_two_speaker_enrollments(model, telephone, agent_indices)
            enrollment_rows.append([f"`{model.name}`", scenario, *(str(counts[outcome]) for outcome in outcomes)])
            print(*enrollment_rows[-1], flush=True)
    refusal_rows = [
        [
            f"`{model.name}`",
            "Concatenated" if concatenate else "As recorded",
            *(
                count_refusals(model, args.speech_directory / name, concatenate=concatenate)
                for name in ONE_SPEAKER_SETS
            ),
        ]
        for model in models
        for concatenate in (False, True)
    ]
    write_page(
        REPORT_FILE,
        "# Recordings with two speakers",
        "Written by `scripts/benchmarks/measure_second_speaker.py`. Calls are mixed from the set `telephone`: up to "
        "three turns of each side, without overlap. The thresholds were chosen on the same speakers.",
        "## Enrollment from calls",
        f"An enrollment is wrong if more than {MAX_WRONG_FRACTION:.0%} of the selected speech is the agent's.",
        format_table(["Model", "Recordings", *map(str.capitalize, outcomes)], enrollment_rows),
        "## Enrollments of one speaker that are refused as two",
        format_table(["Model", "Files", *ONE_SPEAKER_SETS], refusal_rows),
        "## Verification",
        format_table(
            [
                "Model",
                "Two speakers detected",
                "Target accepted",
                "The same turns alone",
                "Absent speaker accepted",
                "Accepted on one turn of six",
            ],
            [[f"`{model.name}`", *measure_verification(model, telephone)] for model in models],
        ),
    )


if __name__ == "__main__":
    main()
