"""Recordings and speakers that an experiment excludes, or uses only in part."""

from dataclasses import dataclass

MAX_ITEMS_IN_NOTE = 5


@dataclass(frozen=True)
class DataIssue:
    """The recordings or speakers that `message` applies to. `code` is for programs."""

    code: str
    message: str
    items: list[str]

    def format_note(self, full_list_file: str | None = None) -> str:
        """Return `message` with the first items. If some are omitted, it refers to `full_list_file`."""
        note = f"{self.message}: {'; '.join(self.items[:MAX_ITEMS_IN_NOTE])}"
        if len(self.items) <= MAX_ITEMS_IN_NOTE:
            return f"{note}."
        if full_list_file:
            return f"{note} (the first {MAX_ITEMS_IN_NOTE} of {len(self.items):,}; {full_list_file} lists all)."
        return f"{note}; and {len(self.items) - MAX_ITEMS_IN_NOTE:,} more."
