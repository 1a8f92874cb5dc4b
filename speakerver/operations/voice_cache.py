"""The voice indexes of a store's speakers or of its watchlist entries."""

import functools
import threading
from typing import NamedTuple

from speakerver.arrays import FloatArray
from speakerver.backends.speakers import SpeakerBatch
from speakerver.backends.voice_index import VoiceIndex, compute_index_embedding
from speakerver.store.profiles import ProfileEntry, Store


class VoiceSnapshot(NamedTuple):
    indexes: dict[str, VoiceIndex]  # by model hash
    entries: dict[str, ProfileEntry]  # by ID


class VoiceCache:
    """Reads the embedding of each profile once per revision, without its MLPs."""

    def __init__(self, store: Store, *, watchlists: bool) -> None:
        self._store, self._watchlists, self._lock = store, watchlists, threading.Lock()
        self._profiles: dict[bytes, tuple[ProfileEntry, FloatArray | None]] = {}  # by revision

    def create_snapshot(self) -> VoiceSnapshot:
        """Return the current profiles, in new indexes that the caller may extend."""
        get_model, snapshot = functools.cache(self._store.get_model), VoiceSnapshot({}, {})
        with self._lock:
            self._profiles = profiles = self._load_profiles()
        for entry, embedding in profiles.values():
            if (model_hash := entry.metadata.model) not in snapshot.indexes:
                snapshot.indexes[model_hash] = VoiceIndex(get_model(model_hash))
            snapshot.indexes[model_hash].add_profile(entry.metadata.id, embedding)
            snapshot.entries[entry.metadata.id] = entry
        return snapshot

    def _load_profiles(self) -> dict[bytes, tuple[ProfileEntry, FloatArray | None]]:
        store, revisions = self._store, self._store.list_revisions(watchlists=self._watchlists)
        profiles = {revision: self._profiles[revision] for revision in revisions.values() if revision in self._profiles}
        changed_numbers = [number for number, revision in revisions.items() if revision not in profiles]
        get_model, unindexed_numbers = functools.cache(store.get_model), []
        for entry, embedding in store.read_embeddings(changed_numbers):
            if embedding is None:  # as in profiles of earlier releases
                unindexed_numbers.append(entry.metadata.number)
            else:
                profiles[entry.metadata.revision] = entry, embedding
        for entry, speaker in store.read_speaker_models(unindexed_numbers):
            profiles[entry.metadata.revision] = entry, compute_index_embedding(get_model(entry.metadata.model), speaker)
        return profiles


def load_speaker(store: Store, model_hash: str, profile_id: str) -> SpeakerBatch | None:
    """Return a profile as a batch of size 1, or None if it is damaged, deleted or now on another model."""
    for (metadata, info), speaker in store.read_speaker_models([profile_id], column="id"):
        if metadata.model == model_hash:
            return SpeakerBatch(store.get_model(model_hash), {info.name: speaker})
    return None
