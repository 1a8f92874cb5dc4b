"""Count the inputs that a directory or list contains but that are not used."""

import logging
from collections import defaultdict

_log = logging.getLogger("speakerver.datasets")
_MAX_EXAMPLE_COUNT = 3


class SkippedInputs:
    """The names of skipped files or rows, grouped by reason."""

    def __init__(self) -> None:
        self._names_by_reason: dict[str, list[str]] = defaultdict(list)

    def add_input(self, name: object, reason: str) -> None:
        self._names_by_reason[reason].append(str(name))

    def log_counts(self, noun: str = "file") -> None:
        """Log one warning per reason, with the count and the first names. By default, Python prints it to stderr."""
        for reason, names in self._names_by_reason.items():
            examples = ", ".join(names[:_MAX_EXAMPLE_COUNT]) + ", ..." * (len(names) > _MAX_EXAMPLE_COUNT)
            _log.warning("skipped %d %s (%s): %s", len(names), noun + "s" * (len(names) > 1), reason, examples)
