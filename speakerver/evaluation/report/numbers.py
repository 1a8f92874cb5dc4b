"""Format rates and counts for sentences."""

import math
from decimal import ROUND_CEILING, ROUND_HALF_EVEN, Decimal


def format_rounded_percent(rate: float, *, round_up: bool = False) -> str:
    """Format `rate` as a percentage with one decimal, or with two significant digits within 1% of 0% or 100%."""
    if rate in (0, 1):
        return f"{rate:.0%}"
    decimals = max(1, 1 - math.floor(math.log10(100 * min(rate, 1 - rate))))
    percent = Decimal(str(rate)).scaleb(2)
    return f"{percent.quantize(Decimal(1).scaleb(-decimals), ROUND_CEILING if round_up else ROUND_HALF_EVEN):f}%"


def format_count(count: int, noun: str) -> str:
    """Return `count` with `noun`, which must have a regular plural."""
    return f"{count:,} {noun}{'s' * (count != 1)}"
