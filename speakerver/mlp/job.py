"""The input and the result of training one network."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from speakerver.arrays import FloatArray, IntArray
from speakerver.errors import InputError
from speakerver.mlp.network import Network


@dataclass(frozen=True, eq=False)
class Job:
    """An initial network, which is not modified, and its training set. `patterns` are the feature vectors.

    With one output, label 1 sets the target to +`TARGET` and label 0 to -`TARGET`. With several, a label is the
    index of the output whose target is positive. `seed` determines the sample order.

    An epoch visits every sample once, reshuffled. With `alternate`, it visits the majority class of 0 and 1
    once, and follows each sample by the next of the minority class, which is cycled.
    """

    network: Network
    patterns: FloatArray  # (n, inputs); not copied if float32 and C-contiguous
    labels: IntArray  # (n,)
    seed: int = 0
    alternate: bool = False

    def __post_init__(self) -> None:
        # The kernels do no bounds checking, so every size and index is validated here.
        inputs, _, outputs = self.network.shape
        patterns, labels = np.ascontiguousarray(self.patterns, dtype=np.float32), np.asarray(self.labels)
        if patterns.ndim != 2 or patterns.shape[1] != inputs or not len(patterns):
            raise InputError(f"`patterns` must have shape (n, {inputs}) with n > 0, not {patterns.shape}")
        if labels.shape != (len(patterns),) or labels.dtype.kind not in "biu":
            raise InputError(f"`labels` must be {len(patterns)} integers, not {labels.dtype}{labels.shape}")
        min_label, max_label = int(labels.min()), int(labels.max())
        if min_label < 0 or max_label >= max(outputs, 2):
            raise InputError(f"`labels` must be from 0 to {max(outputs, 2) - 1}, not from {min_label} to {max_label}")
        if self.alternate and (min_label, max_label) != (0, 1):
            raise InputError("`alternate` needs `labels` with both classes 0 and 1, and no other")
        object.__setattr__(self, "patterns", patterns)
        object.__setattr__(self, "labels", labels.astype(np.int32))


@dataclass(frozen=True, eq=False)
class Result:
    """A trained network. `energy` is the last epoch's mean of half the summed squared errors."""

    network: Network
    epochs: int
    energy: float
    stopped: Literal["objective", "epoch-limit"]
    mean_rate: float = math.nan  # over all updates; set only by `train` and `train_many`
