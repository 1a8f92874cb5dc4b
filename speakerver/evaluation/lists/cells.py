"""Parse the labels, decisions and scores in trial lists and score files."""

import re
from collections.abc import Callable

from speakerver.datasets.lists import parse_number
from speakerver.evaluation.lists.records import DECISIONS, KINDS

_LABELS = {
    **{kind.lower(): kind for kind in KINDS},
    **dict.fromkeys(("tgt", "genuine", "same", "true", "yes", "1"), "target"),
    **dict.fromkeys(
        ("non-target", "imp", "impostor", "imposter", "different", "diff", "false", "no", "0"), "nontarget"
    ),
}


def get_label_kind(text: str) -> str | None:
    """Return the entry of `KINDS` for a label, or None. Accepts 1.0 and 1.000e+00, as spreadsheets and NumPy write."""
    return _LABELS.get(re.sub(r"(?<=^[01])[.,]0+(e\+0+)?$", "", text.lower()))


def parse_label(text: str) -> int:
    """Return the label's index in `KINDS`. Raises `ValueError` for an unknown label."""
    if not (kind := get_label_kind(text)):
        raise ValueError(f"{text!r} is neither 'target' nor 'nontarget'")
    return KINDS.index(kind)


def parse_decision(text: str) -> bool:
    """Return whether `text` is "accept". Raises `ValueError` for an unknown decision."""
    if text.lower() not in DECISIONS:
        raise ValueError(f"{text!r} is not 'accept', 'reject' or 'no-decision'")
    return text.lower() == "accept"


def parse_score(text: str) -> float:
    try:
        return parse_number(text)
    except ValueError as error:
        raise ValueError(f"the score {error} (write -inf for a trial with no decision)") from None


PARSERS: dict[str, Callable[[str], int]] = {"label": parse_label, "decision": parse_decision}
