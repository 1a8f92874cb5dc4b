"""The settings of the prompt check. They are stored in the model file, since stored profiles depend on them."""

from dataclasses import dataclass


@dataclass(frozen=True)
class DigitConfig:
    threshold: float = -0.36  # on the margin: one wrong digit gives about -1, and the correct string about 0.5
    min_evidence: float = 0.5  # the minimum score gain over the average digit model for a digit to count as present
    typical_evidence: float = 10.0  # that gain in clean speech
    distance_offset: float = 8.0  # added to squared distances, so that outlier frames such as a cough do not dominate
    pause_power_ratio: float = 0.05  # the ratio to the speech power at which a pause is least likely
    # An HMM state lasts two or three frames at the normal speaking rate. Without these transition costs, a word could
    # be aligned to a short gap, or extended over the next word, at almost no cost.
    skip_cost: float = 0.15
    self_loop_cost: float = 0.08
    length_mismatch_bonus: float = 0.6  # for a competing hypothesis of another length; short words are easily missed
    max_frames_per_digit: int = 200
    max_training_frames: int = 8000
