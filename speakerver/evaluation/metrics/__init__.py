"""Error rates, their confidence intervals, and breakdowns by group."""

from speakerver.evaluation.metrics.rates import (
    Costs,
    compute_actual_dcf,
    compute_cllr,
    compute_error_rates,
    compute_min_dcf,
    eer,
)

__all__ = ["Costs", "compute_actual_dcf", "compute_cllr", "compute_error_rates", "compute_min_dcf", "eer"]
