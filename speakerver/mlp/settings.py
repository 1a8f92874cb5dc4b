"""Training hyperparameters."""

import math
from dataclasses import dataclass
from numbers import Integral
from typing import Literal, get_args

from speakerver.errors import InputError
from speakerver.mlp.network import TARGET

Mode = Literal["elastic", "online", "offline"]

ERROR_RANGE = (1 + TARGET) ** 2  # R_ACT: the largest squared error of one output


@dataclass(frozen=True)
class Training:
    """The three forms of EBP in Lee and Choi's paper, with its best settings as defaults. Models store the fields.

    `elastic` updates after each sample at a rate between `low` and `high` (equations 6 to 8), `online`
    after each sample at `rate` (1), and `offline` once per epoch, by the mean gradient at `rate` (5).
    Training stops when an epoch's mean error energy is below `objective`, or after `max_epochs`.

    `decay` is an L2 penalty, which the paper does not have: each sample's loss gains `decay` / 2 times the squared
    weights. It is applied once per epoch, accumulated over that epoch's updates.
    """

    mode: Mode = "elastic"
    rate: float = 0.5
    low: float = 0.5
    high: float = 2.0
    objective: float = 0.005
    max_epochs: int = 1000
    decay: float = 0.0

    def __post_init__(self) -> None:
        if self.mode not in get_args(Mode):
            raise InputError(f"`mode` must be one of {', '.join(get_args(Mode))}, not {self.mode!r}")
        if not 0 < self.rate < math.inf:
            raise InputError(f"`rate` must be positive and finite, not {self.rate}")
        if not 0 < self.low <= self.high < math.inf:
            raise InputError(f"rate limits must be finite with 0 < low <= high, not [{self.low}, {self.high}]")
        if not 0 <= self.objective < ERROR_RANGE:
            raise InputError(f"`objective` must be in [0, {ERROR_RANGE:g}), not {self.objective}")
        if not isinstance(self.max_epochs, Integral) or self.max_epochs < 1:
            raise InputError(f"`max_epochs` must be a positive integer, not {self.max_epochs}")
        if not 0 <= self.decay < math.inf:
            raise InputError(f"`decay` must be finite and not negative, not {self.decay}")
