"""Measure the report's check for mislabeled test recordings, on the score files that `evaluate` writes.

python scripts/benchmarks/measure_label_check.py SCORES...

It counts the recordings that are listed under the given labels. Then it relabels one recording at a time as a random
other claimed speaker, with its true speaker's trial kept ("enrolled") or removed ("not enrolled").
"""

import argparse
from dataclasses import replace
from pathlib import Path

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.evaluation.lists.matching import load_systems
from speakerver.evaluation.lists.records import KINDS, Key
from speakerver.evaluation.metrics.labels import find_suspect_labels
from speakerver.evaluation.metrics.rates import eer
from speakerver.evaluation.metrics.speaker_ids import infer_speaker_ids
from speakerver.evaluation.report.markdown import format_table

RELABELED_COUNT = 200


def list_suspect_recordings(key: Key, scores: FloatArray) -> list[str]:
    speaker_ids = infer_speaker_ids(key)
    assert speaker_ids, "a score file of `evaluate` has names"
    return [row.recording for row in find_suspect_labels(key, scores, speaker_ids) or []]


def measure_recall(key: Key, scores: FloatArray, is_enrolled: bool) -> float:
    assert key.recording, "a score file of `evaluate` has names"
    rng, detections = np.random.default_rng(0), []
    for target in rng.permutation(np.flatnonzero(key.is_target & np.isfinite(scores)))[:RELABELED_COUNT]:
        nontarget = rng.choice(np.flatnonzero(~key.is_target & (key.recording.codes == key.recording.codes[target])))
        kinds = key.kinds.copy()
        kinds[[target, nontarget]] = KINDS.index("nontarget"), KINDS.index("target")
        is_kept = (np.arange(len(key)) != target) | is_enrolled
        suspects = list_suspect_recordings(replace(key, kinds=kinds).select(is_kept), scores[is_kept])
        detections.append(key.recording[target] in suspects)
    return float(np.mean(detections))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scores", type=Path, nargs="+")
    rows = []
    for file in parser.parse_args().scores:
        key, (system,), _ = load_systems({file.name: file}, None)
        rate = eer(system.scores[key.is_target], system.scores[~key.is_target])
        listed = f"{len(list_suspect_recordings(key, system.scores))} of {key.is_target.sum()}"
        recalls = (f"{measure_recall(key, system.scores, is_enrolled):.0%}" for is_enrolled in (True, False))
        rows.append([file, f"{rate:.2%}", listed, *recalls])
    print(format_table(["Scores", "EER", "Listed as given", "Found, enrolled", "Found, not enrolled"], rows))


if __name__ == "__main__":
    main()
