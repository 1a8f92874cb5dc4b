"""A store's profiles, prepared for scoring. A change to one profile reloads only that one."""

import dataclasses
import functools
import threading
from typing import NamedTuple

from speakerver.backends.gallery import Gallery
from speakerver.backends.speakers import SpeakerBatch
from speakerver.decision import Claim
from speakerver.errors import SpeakerChangedError
from speakerver.operations.voice_cache import VoiceCache, load_speaker
from speakerver.operations.watchlist import Watchlist
from speakerver.prompts import DigitModel
from speakerver.replay.detector import ReplayDetector
from speakerver.store.profiles import ProfileEntry, Store
from speakerver.store.table import ProfileMetadata

_MAX_CLAIMS = _MAX_SPEAKERS = 1024
_MAX_REPLAY_DETECTORS = 128  # one with a full history takes about 1 MB


class GalleryIndex(NamedTuple):
    """All enrolled speakers: a gallery for each model in use, and the entries by name."""

    galleries: list[Gallery]
    entries: dict[str, ProfileEntry]


class ProfileCache:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._get_claim = functools.lru_cache(_MAX_CLAIMS)(self._load_claim)
        self._get_replay_detector = functools.lru_cache(_MAX_REPLAY_DETECTORS)(self._load_replay_detector)
        self._index, self._index_lock = GalleryIndex([], {}), threading.Lock()
        self._index_version: object = None
        self.speaker_voices = VoiceCache(store, watchlists=False)
        self._watchlist_voices = VoiceCache(store, watchlists=True)
        self._get_speaker = functools.lru_cache(_MAX_SPEAKERS)(self._load_speaker)
        self._versioned_watchlist: tuple[object, Watchlist | None] = None, None

    def get_claim(self, entry: ProfileEntry, *, with_digits: bool, fresh: bool = False) -> Claim:
        """Return the claim to be the speaker of `entry`. With `fresh`, it includes the replay check."""
        claim = self._get_claim(entry.info.name, entry.metadata.id, entry.metadata.revision, with_digits)
        watchlist = self.get_watchlist()
        return dataclasses.replace(
            claim,
            match_watchlist=watchlist.match_utterance if watchlist else None,
            model=self.store.apply_site_calibration(claim.model),
            admit_recording=(lambda *audio: self.get_replay_detector(entry).admit_recording(*audio)) if fresh else None,
        )

    def get_watchlist(self) -> Watchlist | None:
        """Return the entries of all watchlists, or None if there are none."""
        header, (cached_version, watchlist) = self.store.read_header(), self._versioned_watchlist
        if (version := header and header.version) != cached_version:
            snapshot = self._watchlist_voices.create_snapshot()
            watchlist = (
                Watchlist(snapshot, lambda entry: self._get_speaker(entry.metadata)) if snapshot.entries else None
            )
            self._versioned_watchlist = version, watchlist
        return watchlist

    def get_replay_detector(self, entry: ProfileEntry) -> ReplayDetector:
        return self._get_replay_detector(entry.info.name, entry.metadata.id, entry.metadata.revision)

    def check_unchanged(self, entry: ProfileEntry) -> None:
        """Raise `SpeakerChangedError` if the profile was deleted or replaced since `entry` was read."""
        metadata = self.store.find_metadata(entry.info.name)
        if metadata is None or metadata.id != entry.metadata.id:
            raise create_changed_error(entry.info.name)

    def get_gallery_index(self) -> GalleryIndex:
        with self._index_lock:
            header = self.store.read_header()
            version = header and header.version
            if version != self._index_version:
                self._index, self._index_version = self._load_gallery_index(), version
            return self._index

    def _load_speaker(self, metadata: ProfileMetadata) -> SpeakerBatch | None:
        return load_speaker(self.store, metadata.model, metadata.id)

    # In the next two methods, `revision` is only part of the cache key.

    def _load_claim(self, name: str, speaker_id: str, revision: bytes, with_digits: bool) -> Claim:
        (metadata, _), speaker_model, digits = self.store.read_for_scoring(name, with_digits=with_digits)
        if metadata.id != speaker_id:
            raise create_changed_error(name)
        model = self.store.get_model(metadata.model)
        digit_model = DigitModel.from_arrays(digits) if digits else None
        return Claim(name, model, SpeakerBatch(model, {name: speaker_model}), digit_model)

    def _load_replay_detector(self, name: str, speaker_id: str, revision: bytes) -> ReplayDetector:
        history, profile = self.store.open_history(name), self.store.read_profile(name)
        former_enrollments = self.store.read_former_enrollments(name)
        if profile.info.id != speaker_id:
            raise create_changed_error(name)
        return ReplayDetector(profile.retained, history, former_enrollments)

    def _load_gallery_index(self) -> GalleryIndex:
        indexes, entries = self.speaker_voices.create_snapshot()

        def get_speaker(speaker_id: str) -> SpeakerBatch | None:
            return self._get_speaker(entries[speaker_id].metadata)

        galleries = [Gallery(index, get_speaker) for index in indexes.values()]
        return GalleryIndex(galleries, {entry.info.name: entry for entry in entries.values()})


def create_changed_error(name: str) -> SpeakerChangedError:
    return SpeakerChangedError(f"the profile of {name!r} was deleted or replaced during the operation")
