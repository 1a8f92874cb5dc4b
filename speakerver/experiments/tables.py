"""Read a table of labeled rows, and split it into numeric cross-validation folds."""

import re
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple
from zipfile import BadZipFile

import numpy as np
import pandas as pd
from scipy.io import arff
from sklearn.model_selection import StratifiedKFold

from speakerver.arrays import FloatArray, IntArray
from speakerver.datasets.lists import Row, parse_number, read_rows
from speakerver.errors import InputError

SUFFIXES = (".csv", ".tsv", ".arff", ".npz")
FOLDS = 2

_MIN_CLASS_ROWS = 10  # required of two classes, for nested cross-validation
_MAX_CATEGORIES = 100  # per nominal column; rarer values are dropped
_MISSING_VALUES = {"", "?", "na", "n/a", "nan", "null"}
_UNIT = re.compile(r"\s*[$€£¥₹%]\s*")
# For each decimal separator, an integer part with digit groups. Groups of two are the Indian convention.
_GROUPED_INTEGERS = {
    decimal: re.compile(rf"[-+−]?[1-9]\d{{0,2}}([{group}'’\s])(?:\d{{2,3}}\1)*\d{{3}}")
    for decimal, group in (".,", ",.")
}


class Fold(NamedTuple):
    train: FloatArray
    train_labels: IntArray
    test: FloatArray
    test_labels: IntArray


class LabeledTable(NamedTuple):
    """Rows in a fixed random order. Nominal columns are one-hot."""

    name: str
    features: pd.DataFrame
    labels: IntArray

    def iterate_folds(self) -> Iterator[Fold]:
        """Yield the folds. Float columns are standardized and mean-imputed with the training rows' statistics."""
        is_real = (self.features.dtypes == np.float64).to_numpy()
        for train, test in split_stratified(self.labels, FOLDS):
            values, train_features = self.features.to_numpy(float, copy=True), self.features.iloc[train, is_real]
            mean, deviation = train_features.mean().to_numpy(), train_features.std().replace(0, 1).to_numpy()
            values[:, is_real] = np.nan_to_num((values[:, is_real] - mean) / deviation)
            yield Fold(values[train], self.labels[train], values[test], self.labels[test])


def split_stratified(labels: IntArray, count: int) -> list[tuple[IntArray, IntArray]]:
    with warnings.catch_warnings(action="ignore"):  # some tables have a class with fewer rows than folds
        return list(StratifiedKFold(count).split(labels, labels))


def read_table(file: Path, max_rows: int, label: str | None = None) -> LabeledTable:
    """Read at most `max_rows` random rows of `file`. The class is in the column `label`, or else in the last."""
    frame = {".arff": _read_arff, ".npz": _read_images}.get(file.suffix.lower(), _read_csv)(file)
    if label is not None and label not in frame:
        raise InputError(f"{file} has no column {label!r}")
    classes = frame.pop(frame.columns[-1] if label is None else label)
    if not len(frame.columns):
        raise InputError(f"{file} needs a column of classes and at least one other")
    if classes.isna().any():
        raise InputError(f"{file}: data row {classes.isna().argmax() + 1} has no class")
    if np.isinf(frame.select_dtypes(float)).any(axis=None):
        raise InputError(f"{file} has an infinite value")
    rows = np.random.default_rng(0).permutation(len(frame))[:max_rows]
    frame, labels = frame.iloc[rows], pd.factorize(classes.iloc[rows])[0]
    if np.count_nonzero(np.bincount(labels) >= _MIN_CLASS_ROWS) < 2:
        raise InputError(
            f"{file} needs two classes with {_MIN_CLASS_ROWS} rows each in the column {classes.name!r}; "
            "if the classes are in another, name it with `label`"
        )
    nominal = frame.select_dtypes(exclude="number")
    frequent = {
        name: cells.where(cells.isin(cells.value_counts().index[:_MAX_CATEGORIES])) for name, cells in nominal.items()
    }
    one_hot = [pd.get_dummies(cells) for cells in frequent.values()]
    return LabeledTable(file.stem, pd.concat([frame.select_dtypes("number"), *one_hot], axis=1), labels)


def check_unique_names(names: Sequence[str]) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"two inputs are named {repeated[0]!r}; the report needs unique names")


def _read_arff(file: Path) -> pd.DataFrame:
    try:
        with file.open(encoding="utf-8-sig") as text:
            frame = pd.DataFrame(arff.loadarff(text)[0])
    except (OSError, ValueError, IndexError, NotImplementedError, StopIteration) as error:
        raise InputError(f"cannot read {file} as dense ARFF, numeric and nominal: {error or 'no @data'}") from None
    return frame.apply(lambda cells: cells.mask(cells == b"?") if cells.name == frame.columns[-1] else cells)


def _read_images(file: Path) -> pd.DataFrame:
    """Read the arrays x_train and y_train, Keras's layout for MNIST. uint8 is kept, so it is not standardized."""
    try:
        with np.load(file) as arrays:
            images, labels = arrays["x_train"], arrays["y_train"].ravel()
        return pd.DataFrame(images.reshape(len(labels), -1)).assign(y_train=labels)
    except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
        raise InputError(f"cannot read the arrays x_train and y_train of {file}: {error}") from None


def _read_csv(file: Path) -> pd.DataFrame:
    if len(rows := list(read_rows(file))) < 2:
        raise InputError(f"{file} has no rows of data")
    width = max(len(row.fields) for row in rows)
    cells = pd.DataFrame([row.fields + [""] * (width - len(row.fields)) for row in rows], dtype=object)
    # The first row is a header if it has non-numeric cells that do not recur in their columns.
    first_row = cells.iloc[0]
    is_text = np.array([cell != "" and not _is_number(cell) for cell in first_row])
    if is_text.any() and not (cells.iloc[1:] == first_row).any().to_numpy()[is_text].any():
        if too_long := [row for row in rows if len(row.fields) > len(rows[0].fields)]:
            raise too_long[0].create_error(f"there are more fields than the {len(rows[0].fields)} of the header")
        if first_row.duplicated().any():
            raise rows[0].create_error(f"two columns are named {first_row[first_row.duplicated()].iloc[0]!r}")
        cells, rows = cells.iloc[1:].set_axis(first_row, axis=1), rows[1:]
    # R and pandas write row numbers under an empty name. In a sorted table they would leak the class.
    return pd.DataFrame({name: _parse_column(column, rows) for name, column in cells.items() if name != ""})


def _parse_column(cells: pd.Series, rows: Sequence[Row]) -> pd.Series:
    """Return floats if all `cells` are numbers or missing, and otherwise strings."""
    # The decimal separator is the one that parses more cells. A tie, as for "1,000", is decided by the delimiter.
    candidates = (
        cells.map(partial(_parse_optional_number, decimal_separator=separator)).astype(float)
        for separator in (",." if rows[0].separator == ";" else ".,")
    )
    numbers, missing = max(candidates, key=pd.Series.count), cells.str.lower().isin(_MISSING_VALUES)
    is_text = numbers.isna() & ~missing
    if not is_text.any():
        return numbers
    if numbers.nunique() > 20 and is_text.sum() < 0.05 * numbers.count():
        raise rows[is_text.argmax()].create_error(f"{cells[is_text].iloc[0]!r} is in a column of numbers")
    if all(map(_is_number, cells[is_text])):
        raise rows[is_text.argmax()].create_error(
            f"{cells[is_text].iloc[0]!r} has another decimal separator than the rest of its column"
        )
    return cells.mask(cells.isin(["", "?"]))


def _is_number(cell: str) -> bool:
    return any(_parse_optional_number(cell, separator) is not None for separator in _GROUPED_INTEGERS)


def _parse_optional_number(cell: str, decimal_separator: str) -> float | None:
    """Return the value of `cell`, which may have digit groups and a currency or percent sign, or None."""
    integer, separator, fraction = _UNIT.sub("", cell).partition(decimal_separator)
    if match := _GROUPED_INTEGERS[decimal_separator].fullmatch(integer):
        integer = integer.replace(match[1], "")
    if {".", ","} & set(integer + fraction):
        return None
    try:
        return parse_number(integer + separator + fraction)
    except ValueError:
        return None
