"""Array type aliases, int8 quantization, and serialization of named arrays."""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

type FloatArray = NDArray[np.floating[Any]]
type IntArray = NDArray[np.integer[Any]]
type BoolArray = NDArray[np.bool_]
type NamedArrays = dict[str, NDArray[Any]]


class QuantizedMatrix(NamedTuple):
    """An int8 matrix with one scale per row. It keeps profiles small on disk and in memory."""

    codes: NDArray[np.int8]
    scales: FloatArray

    @classmethod
    def quantize(cls, rows: FloatArray) -> Self:
        scales = (np.abs(rows).max(-1, keepdims=True) / 127 + 1e-30).astype(np.float32)
        return cls(np.rint(rows / scales).astype(np.int8), scales)

    def dequantize(self) -> FloatArray:
        return self.codes * self.scales

    def to_arrays(self) -> NamedArrays:
        return self._asdict()

    @classmethod
    def from_arrays(cls, arrays: NamedArrays) -> Self:
        return cls(arrays["codes"], arrays["scales"])


def add_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    return {f"{prefix}.{key}": value for key, value in arrays.items()}


def select_prefix(prefix: str, arrays: NamedArrays) -> NamedArrays:
    """Return the arrays whose keys start with `prefix`, without it. The inverse of `add_prefix`."""
    return {key[len(prefix) + 1 :]: value for key, value in arrays.items() if key.startswith(f"{prefix}.")}


def add_indexed_prefixes(prefix: str, groups: Iterable[NamedArrays]) -> NamedArrays:
    return {
        key: value
        for index, arrays in enumerate(groups)
        for key, value in add_prefix(f"{prefix}.{index}", arrays).items()
    }


def select_indexed_prefixes(prefix: str, arrays: NamedArrays) -> list[NamedArrays]:
    """Return the arrays under "`prefix`.0", "`prefix`.1", etc. The inverse of `add_indexed_prefixes`."""
    return list(itertools.takewhile(bool, (select_prefix(f"{prefix}.{index}", arrays) for index in itertools.count())))


def serialize_arrays(arrays: NamedArrays) -> bytes:
    """Return `arrays` in the safetensors format, which cannot contain executable code."""
    return safetensors.numpy.save({key: np.require(value, requirements="C") for key, value in arrays.items()})


def deserialize_arrays(data: bytes) -> NamedArrays:
    return safetensors.numpy.load(data)


def normalize_l2(rows: FloatArray) -> FloatArray:
    return rows / (np.sqrt(np.vecdot(rows, rows))[..., None] + np.float32(1e-12))
