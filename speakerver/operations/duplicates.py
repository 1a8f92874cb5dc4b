"""Compare each new profile with the other speakers and with the watchlists."""

import numpy as np

from speakerver import pipeline
from speakerver.arrays import normalize_l2
from speakerver.backends.probe import Probe
from speakerver.backends.voice_index import VoiceIndex, compute_index_embedding
from speakerver.features import vad
from speakerver.models.cohort import compute_cohort_statistics
from speakerver.models.model import Model
from speakerver.models.profile import Profile
from speakerver.operations.profile_cache import ProfileCache
from speakerver.operations.voice_cache import load_speaker
from speakerver.results import WatchlistMatch

_SHORTLIST_SIZE = 5
_MAX_PROFILE_VECTORS = 400  # per group, of a profile that is used as a probe


class DuplicateDetector:
    """Serves one enrollment run. The speakers are indexed once, and each new one is appended to the index."""

    def __init__(self, cache: ProfileCache) -> None:
        self._store, self._watchlist = cache.store, cache.get_watchlist()
        self._indexes, entries = cache.speaker_voices.create_snapshot()
        self._speaker_ids = {entry.info.name: speaker_id for speaker_id, entry in entries.items()}

    def find_matches(self, model: Model, profile: Profile) -> tuple[list[str], WatchlistMatch | None]:
        """Return the other speakers and the watchlist entry that have the voice of `profile`, which is already saved.

        Only profiles on `model` are compared. A speaker's profile is then added to the index.
        """
        if (probe := _encode_profile(model, profile)) is None:
            return [], None
        info, index = profile.info, self._indexes.setdefault(model.hash, VoiceIndex(model))
        names = self._find_speakers(index, probe, info.id, len(self._speaker_ids) - (info.key in self._speaker_ids))
        if info.watchlist is not None:
            return names, None
        if self._speaker_ids.get(info.name) != info.id:
            self._speaker_ids[info.name] = info.id
            index.add_profile(info.id, compute_index_embedding(model, profile.speaker_model))
        return names, self._watchlist.match_probes({model.hash: probe}) if self._watchlist else None

    def _find_speakers(self, index: VoiceIndex, probe: Probe, excluded_id: str, speaker_count: int) -> list[str]:
        """Return the names that match `probe`, by descending score."""
        scores, threshold = {}, index.model.calibration.compute_detection_threshold(speaker_count)
        for speaker_id in index.select_shortlist(probe, _SHORTLIST_SIZE):
            if speaker_id != excluded_id and (speaker := load_speaker(self._store, index.model.hash, speaker_id)):
                if (score := pipeline.score_probe(index.model, speaker, probe)[0]) >= threshold:
                    scores[speaker.names[0]] = score
                elif score < 0:  # more likely another person, and the remaining candidates are even less similar
                    break
        return sorted(scores, key=lambda name: (-scores[name], name))


def _encode_profile(model: Model, profile: Profile) -> Probe | None:
    """Return the enrollment speech of `profile` as a probe. Returns None unless its model has stored embeddings."""
    speaker = profile.speaker_model
    if speaker.front_end_embeddings is None:
        return None
    groups = [np.repeat(group.means, group.counts, 0) for group in profile.retained.groups]
    groups = [rows[vad.select_evenly_spaced(len(rows), _MAX_PROFILE_VECTORS)] for rows in groups]
    embedding, speech = (
        normalize_l2(speaker.front_end_embeddings.plain),
        vad.Speech((), profile.info.speech_seconds, None),
    )
    cohort_statistics = None if model.cohort is None else compute_cohort_statistics(model.cohort, embedding)
    return Probe(speech, groups, speaker.quality, embedding, speaker.mean_embedding, cohort_statistics)
