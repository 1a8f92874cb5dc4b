"""Parsing of digit strings in transcripts and prompts."""

import re
import unicodedata

DIGITS = "0123456789"

_DIGIT_BY_WORD = dict(
    zip(["zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"], DIGITS, strict=True)
)
_DIGIT_BY_WORD["oh"] = "0"
_SPREADSHEET_NUMBER = re.compile(r"(\d+)\.0|(\d{2,}),0")
_SEPARATORS = re.compile(r"[\s,.\-‐‑–—_/·،、]+")


def parse_digits(text: str) -> str | None:
    """Return the ASCII digits of "4827", "48-27", "٤٨٢٧", "4827.0" or "four eight two seven"; None for other text."""
    text = unicodedata.normalize("NFKC", text).strip().casefold()
    if number := _SPREADSHEET_NUMBER.fullmatch(text):
        text = number[1] or number[2]
    characters = "".join(_DIGIT_BY_WORD.get(word, word) for word in _SEPARATORS.split(text))
    if not characters.isdecimal():
        return None
    return "".join(str(unicodedata.decimal(character)) for character in characters)
