"""Checks that a recording contains a prompted digit string, with HMMs trained on the speaker's own enrollment."""

from speakerver.prompts.model import DigitModel, PromptCheckResult
from speakerver.prompts.text import DIGITS, parse_digits

__all__ = ["DIGITS", "DigitModel", "PromptCheckResult", "parse_digits"]
