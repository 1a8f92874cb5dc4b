"""The speakers of one model, indexed for identification."""

from collections.abc import Callable, Iterable

from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.backends.voice_index import VoiceIndex

MAX_EXHAUSTIVE_COUNT = 100
SHORTLIST_SIZE = 10


class Gallery:
    """Above `MAX_EXHAUSTIVE_COUNT` speakers, only those with the highest cosine similarity to the probe are loaded.

    Args:
        load_speaker: Returns the profile with an ID as a batch of size 1, or None if it is damaged or deleted.
    """

    def __init__(self, index: VoiceIndex, load_speaker: Callable[[str], SpeakerBatch | None]) -> None:
        self.model, self.speaker_count = index.model, len(index.ids)
        self._index, self._load_speaker = index, load_speaker
        self._is_exhaustive = self.speaker_count <= MAX_EXHAUSTIVE_COUNT or self.model.config.embedding is None
        self._all_speakers = self._load_speakers(index.ids) if self._is_exhaustive else None

    def select_shortlist(self, probe: Probe, top: int) -> SpeakerBatch | None:
        """Return the speakers to score for a ranking of length `top`, or None if none of them can be loaded."""
        if self._is_exhaustive:
            return self._all_speakers
        # The embeddings of earlier formats predict the score less well.
        min_count = MAX_EXHAUSTIVE_COUNT if self.model.is_outdated else SHORTLIST_SIZE
        return self._load_speakers(self._index.select_shortlist(probe, max(min_count, 2 * top)))

    def _load_speakers(self, ids: Iterable[str]) -> SpeakerBatch | None:
        batches = list(filter(None, map(self._load_speaker, ids)))
        return SpeakerBatch.concatenate(batches) if batches else None
