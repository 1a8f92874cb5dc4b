"""Labeled trials with their calibration features."""

from collections.abc import Mapping
from dataclasses import dataclass

from speakerver.arrays import BoolArray, FloatArray, IntArray

AS_RECORDED = "as recorded"


@dataclass(frozen=True, eq=False)
class Trials:
    """The trials of one group of speakers under one condition. Arrays have an entry for each trial."""

    group: str
    conditions: tuple[str, str]  # of the enrollment, and of the test
    features: Mapping[str, FloatArray]
    claimed_speakers: IntArray  # indices
    test_speakers: IntArray
    recordings: IntArray
    undecided_count: int = 0  # target trials that got no decision, and are not in the arrays

    @property
    def is_target(self) -> BoolArray:
        return self.claimed_speakers == self.test_speakers

    @property
    def is_real(self) -> bool:
        return self.conditions == (AS_RECORDED, AS_RECORDED)
