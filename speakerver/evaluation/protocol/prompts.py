"""Choose a correct and a wrong digit prompt for each test recording."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from speakerver.audio.clip import Clip
from speakerver.datasets.transcripts import Transcripts, read_transcripts
from speakerver.errors import InputError
from speakerver.evaluation.lists.records import is_of_kind
from speakerver.evaluation.protocol.planning import Experiment
from speakerver.prompts import parse_digits


class PromptPlan(NamedTuple):
    """`correct` and `wrong` have a prompt for each test recording whose transcript is a digit string."""

    transcripts: Transcripts
    correct: Mapping[Clip, str]
    wrong: Mapping[Clip, str]


def plan_prompts(experiment: Experiment, file: Path | None, seed: int) -> PromptPlan:
    """Read the transcripts in `file`, or the data set's. A wrong prompt is random, and as long as the correct one."""
    if experiment.claims.is_pair_list:
        raise InputError("`prompts` needs speakers enrolled with their digits, so it cannot be used with a pair list")
    if not is_of_kind(experiment.key.kinds, "target", "nontarget", "spoof").all():
        raise InputError("`prompts` generates the TC, TW, IC and IW trials; label the trials target or nontarget")
    test_clips = list(dict.fromkeys(experiment.claims.clips.values()))
    enrollment_clips = [clip for clips in experiment.enrollment.values() for clip in clips]
    files: Sequence[Path] = [file] if file else experiment.text_files
    texts = {
        clip: text
        for text_file in files
        for clip, text in read_transcripts(text_file, [*test_clips, *enrollment_clips]).items()
    }
    transcripts = Transcripts(texts)
    correct = {clip: digits for clip in test_clips if (digits := parse_digits(transcripts.get(clip, "")))}
    # Use only digits that occur in the data set: others were never enrolled, and would be trivial to reject.
    alphabet = sorted(set("".join(correct.values())))
    for subset, has_digits in (
        ("test", len(alphabet) > 1),
        ("enrollment", any(clip in transcripts for clip in enrollment_clips)),
    ):
        if not has_digits:
            hint = f"{', '.join(map(str, files))} lacks them" if files else "give a file of <recording> <digits>"
            raise InputError(f"`prompts` needs the digits spoken in the {subset} recordings; {hint}")
    rng, wrong = np.random.default_rng(seed), dict(correct)
    for clip, digits in correct.items():
        while wrong[clip] == digits:
            wrong[clip] = "".join(rng.choice(alphabet, len(digits)))
    return PromptPlan(transcripts, correct, wrong)
