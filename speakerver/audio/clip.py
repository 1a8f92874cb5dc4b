"""References to audio on disk."""

from dataclasses import dataclass
from pathlib import Path

from speakerver.errors import AudioError

MAX_OVERSHOOT_SECONDS = 0.5  # for rounded times and codec padding; the default of Kaldi's extract-segments


@dataclass(frozen=True)
class Clip:
    """A file, or its part from `start` to `end` seconds. `channel` counts from 1, and overrides any other option."""

    path: Path
    start: float = 0.0
    end: float | None = None
    channel: int | None = None

    def check_bounds(self, duration: float) -> None:
        """Raise `AudioError` if the segment lies beyond the end of its recording, which has `duration` seconds."""
        if (self.start and self.start >= duration) or (self.end or 0) > duration + MAX_OVERSHOOT_SECONDS:
            raise AudioError(
                f"the segment extends beyond the end of the recording at {duration:.2f} s; "
                "its start and end must be in seconds"
            )

    def __str__(self) -> str:
        name = f"{self.path} (channel {self.channel})" if self.channel else str(self.path)
        if self.end is None and not self.start:
            return name
        return f"{name} [{self.start:g} s to {'the end' if self.end is None else f'{self.end:g} s'}]"
