"""Trials and scores as compact arrays, which scale to tens of millions of trials."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from speakerver.arrays import BoolArray, FloatArray, IntArray

# Text-dependent keys combine the speaker (Target or Impostor) with the words (Correct or Wrong).
KINDS = ("target", "nontarget", "spoof", "TC", "TW", "IC", "IW")
DECISIONS = ("accept", "reject", "no-decision")


def is_of_kind(kinds: IntArray, *names: str) -> BoolArray:
    """Return a mask of the `kinds`, which are indices into `KINDS`, that are among `names`."""
    return np.array([kind in names for kind in KINDS])[kinds]


@dataclass(frozen=True)
class Column:
    """A dictionary-encoded string column: trial `i` has the value `names[codes[i]]`."""

    codes: IntArray
    names: list[str]

    @classmethod
    def from_values(cls, values: Iterable[str]) -> Self:
        codes: dict[str, int] = {}
        return cls(np.array([codes.setdefault(value, len(codes)) for value in values], np.int32), list(codes))

    def __getitem__(self, index: int) -> str:
        return self.names[self.codes[index]]

    def __iter__(self) -> Iterator[str]:
        return map(self.names.__getitem__, self.codes)

    def select(self, indices: IntArray | BoolArray) -> Self:
        return replace(self, codes=self.codes[indices])

    def rename_values(self, names: Iterable[str]) -> Self:
        """Return the column with its values replaced by `names`, one for each old name. Equal names are merged."""
        merged = self.from_values(names)
        return merged.select(self.codes)

    def group_indices(self) -> Iterator[tuple[str, IntArray]]:
        """Yield each name that occurs, with the indices of its trials."""
        # NumPy uses radix sort for integers of up to 16 bits.
        order = np.argsort(self.codes.astype(np.min_scalar_type(len(self.names))), kind="stable")
        groups = np.split(order, np.bincount(self.codes, minlength=len(self.names)).cumsum()[:-1])
        return ((name, group) for name, group in zip(self.names, groups, strict=False) if len(group))


@dataclass(frozen=True)
class Key:
    """The ground truth of each trial. `speaker` and `recording` are None for a list of only scores and labels."""

    kinds: IntArray  # indices into KINDS
    speaker: Column | None = None
    recording: Column | None = None
    conditions: Mapping[str, Column] = field(default_factory=dict)  # extra columns, for breakdowns

    def __len__(self) -> int:
        return len(self.kinds)

    @cached_property
    def is_target(self) -> BoolArray:
        return is_of_kind(self.kinds, "target", "TC")

    def select(self, indices: IntArray | BoolArray) -> Key:
        speaker, recording = (column and column.select(indices) for column in (self.speaker, self.recording))
        conditions = {name: column.select(indices) for name, column in self.conditions.items()}
        return Key(self.kinds[indices], speaker, recording, conditions)


@dataclass(frozen=True)
class SystemScores:
    """A system's score for each trial of a key, and optionally its decisions."""

    name: str
    scores: FloatArray
    accepted: BoolArray | None = None
    threshold: float | None = None  # of those decisions, if known

    def select(self, indices: IntArray | BoolArray | slice) -> Self:
        accepted = None if self.accepted is None else self.accepted[indices]
        return replace(self, scores=self.scores[indices], accepted=accepted)

    def apply_threshold(self, threshold: float) -> Self:
        """Return the system with decisions at `threshold`. A score of -inf is never accepted."""
        return replace(self, accepted=(self.scores >= threshold) & (self.scores > -np.inf), threshold=threshold)
