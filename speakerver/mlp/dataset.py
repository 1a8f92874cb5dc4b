"""A labeled dataset of any size, read in shards. No per-row state is allocated."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from speakerver.arrays import BoolArray, IntArray
from speakerver.errors import InputError
from speakerver.mlp.sampling import sample_row_indices
from speakerver.mlp.scaling import Scaling
from speakerver.mlp.table import Table

SHARD_ROWS = 65_536

_BLOCK_ROWS = 64  # consecutive rows, for one disk read
_MAX_VALIDATION_ROWS = 20_000
_MIN_VALIDATION_GROUPS = 50  # required before `_MAX_VALIDATION_ROWS` applies to whole groups


@dataclass(frozen=True, eq=False)
class Dataset:
    """The rows of `values`, except those with zero weight or in `held_out`. Every array may be memory-mapped."""

    values: np.ndarray
    labels: np.ndarray  # each one of `classes`, which are sorted
    classes: np.ndarray
    scaling: Scaling
    weights: np.ndarray | None = None
    groups: np.ndarray | None = None
    held_out: np.ndarray = field(default_factory=lambda: np.zeros(0, int))  # sorted group names or row indices

    @property
    def shard_count(self) -> int:
        """The number of shards in one pass over the rows."""
        return -(-len(self.values) // SHARD_ROWS)

    def get_shard(self, shard_index: int) -> Table:
        """Return a shard of blocks from the whole table, which may thus be sorted. Each pass reassigns the blocks."""
        if self.shard_count == 1:
            return self._single_shard
        # Skip shards without usable rows. Every pass has at least one usable row.
        while not len(rows := self._filter_rows(self._select_shard_rows(shard_index))):
            shard_index += 1
        return self.create_table(rows)

    def sample_rows(self, rng: np.random.Generator) -> IntArray:
        """Return at most `SHARD_ROWS` row indices from the whole table."""
        rows = self._filter_rows(sample_row_indices(len(self.values), SHARD_ROWS, rng))
        return rows if len(rows) else self.get_shard(0).rows

    def create_table(self, rows: IntArray) -> Table:
        weights = None if self.weights is None else self.weights[rows].astype(float)
        return Table(self.values, rows, np.searchsorted(self.classes, self.labels[rows]), self.scaling, weights)

    def split(self, fraction: float, groups: Any, seed: int) -> tuple[Dataset, Table]:
        """Return the training set, and about `fraction` of the rows for validation. If too few, both get all rows."""
        rng = np.random.default_rng(seed)
        sample = self.create_table(self.sample_rows(rng))
        max_fraction = _MAX_VALIDATION_ROWS / len(self.values)
        if groups is None:
            # The sample has at most `SHARD_ROWS` rows, so a fraction of the dataset is a larger fraction of it.
            sample_fraction = min(fraction, max_fraction) * max(len(self.values) / SHARD_ROWS, 1)
            held_out_rows = sample.rows[_select_stratified(sample.labels, sample_fraction, rng)]
            if not len(held_out_rows):
                return self, sample
            return replace(self, held_out=held_out_rows), self.create_table(held_out_rows)
        if (groups := np.asarray(groups)).shape != self.labels.shape:
            raise InputError(f"`groups` needs a value for each of {len(self.labels)} rows, not shape {groups.shape}")
        if pd.isna(groups[sample.rows]).any():
            raise InputError("`groups` has missing values")
        names, codes = np.unique(groups[sample.rows], return_inverse=True)
        is_held_out = _select_groups(sample.labels, codes, fraction, max_fraction, rng)
        validation = self.create_table(sample.rows[is_held_out[codes]])
        return replace(self, groups=groups, held_out=names[is_held_out]), validation

    @cached_property
    def _single_shard(self) -> Table:
        return self.create_table(self._filter_rows(np.arange(len(self.values))))

    def _select_shard_rows(self, shard_index: int) -> IntArray:
        """Take one block from each stripe of `shard_count` blocks. Each pass rotates each stripe randomly."""
        pass_index, position = divmod(shard_index, self.shard_count)
        stripe_count = -(-len(self.values) // (_BLOCK_ROWS * self.shard_count))
        rotations = np.random.default_rng(pass_index).integers(self.shard_count, size=stripe_count)
        blocks = np.arange(stripe_count) * self.shard_count + (position + rotations) % self.shard_count
        rows = (blocks[:, None] * _BLOCK_ROWS + np.arange(_BLOCK_ROWS)).ravel()
        return rows[rows < len(self.values)]

    def _filter_rows(self, rows: IntArray) -> IntArray:
        if self.weights is not None:
            rows = rows[self.weights[rows] > 0]
        if not len(self.held_out):
            return rows
        keys = rows if self.groups is None else self.groups[rows]
        return rows[self.held_out[np.searchsorted(self.held_out[:-1], keys)] != keys]  # np.isin is slow on text


def _select_stratified(labels: IntArray, fraction: float, rng: np.random.Generator) -> BoolArray:
    """Return a mask of `fraction` of each class's rows, never all of them."""
    is_selected = np.zeros(len(labels), bool)
    for label in np.unique(labels):
        class_rows = np.flatnonzero(labels == label)
        count = min(round(fraction * len(class_rows)), len(class_rows) - 1)
        is_selected[rng.choice(class_rows, count, replace=False)] = True
    return is_selected


def _select_groups(
    labels: IntArray, codes: IntArray, fraction: float, max_fraction: float, rng: np.random.Generator
) -> BoolArray:
    """Return a mask of random groups that hold `fraction` of the rows.

    `max_fraction` of the rows suffices once there are `_MIN_VALIDATION_GROUPS` groups. A group that contains the
    last training rows of a class is skipped.
    """
    group_labels = np.split(labels[np.argsort(codes, kind="stable")], np.cumsum(np.bincount(codes))[:-1])
    training_counts, selected_groups, row_count = np.bincount(labels), [], 0
    for group in rng.permutation(len(group_labels)):
        remaining_counts = training_counts - np.bincount(group_labels[group], minlength=len(training_counts))
        if remaining_counts[group_labels[group]].all():
            training_counts, row_count = remaining_counts, row_count + len(group_labels[group])
            selected_groups.append(group)
            has_enough_groups = len(selected_groups) >= _MIN_VALIDATION_GROUPS
            if row_count >= len(labels) * (min(fraction, max_fraction) if has_enough_groups else fraction):
                break
    if not selected_groups:
        raise InputError("no group can be held out, since each contains all rows of some class")
    return np.isin(np.arange(len(group_labels)), selected_groups)
