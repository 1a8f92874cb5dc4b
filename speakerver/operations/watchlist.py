"""The check of a voice against all the watchlists of a store."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from speakerver import pipeline
from speakerver.backends.probe import Probe
from speakerver.backends.speakers import SpeakerBatch
from speakerver.decision import Utterance
from speakerver.operations.voice_cache import VoiceSnapshot
from speakerver.results import WatchlistMatch, round_score
from speakerver.store.profiles import ProfileEntry

_SHORTLIST_SIZE = 2


@dataclass(frozen=True, eq=False)
class Watchlist:
    """The entries of all watchlists together, since the threshold must hold for all of them."""

    snapshot: VoiceSnapshot
    load_speaker: Callable[[ProfileEntry], SpeakerBatch | None]

    def match_utterance(self, model_hash: str, utterance: Utterance) -> WatchlistMatch | None:
        """Return the best match of `utterance`, which was analyzed by the model `model_hash`.

        The speech is encoded again only for entries on another model, or if `utterance` has no probe.
        """
        probes = {
            key: (key == model_hash and utterance.probe) or pipeline.encode_speech(index.model, utterance.speech)
            for key, index in self.snapshot.indexes.items()
        }
        return self.match_probes(probes)

    def match_probes(self, probes: Mapping[str, Probe | None]) -> WatchlistMatch | None:
        """Return the entry with the highest margin over its model's threshold. `probes` are keyed by model hash."""
        entries, matches = self.snapshot.entries, []
        for model_hash, index in self.snapshot.indexes.items():
            if (probe := probes.get(model_hash)) is None:
                continue
            threshold = round_score(index.model.calibration.compute_detection_threshold(len(entries)))
            for entry in (entries[entry_id] for entry_id in index.select_shortlist(probe, _SHORTLIST_SIZE)):
                speaker, (metadata, info) = self.load_speaker(entry), entry
                if (
                    speaker
                    and (score := round_score(pipeline.score_probe(index.model, speaker, probe)[0])) >= threshold
                ):
                    matches.append(WatchlistMatch(info.watchlist or "", info.name, metadata.id, score, threshold))
        return max(matches, key=lambda match: match.score - match.threshold, default=None)

    def load_all_entries(self) -> Watchlist:
        """Return a copy that needs no store, so that it can be pickled."""
        speakers = {entry_id: self.load_speaker(entry) for entry_id, entry in self.snapshot.entries.items()}
        return Watchlist(self.snapshot, functools.partial(_get_loaded_speaker, speakers))


def _get_loaded_speaker(speakers: Mapping[str, SpeakerBatch | None], entry: ProfileEntry) -> SpeakerBatch | None:
    return speakers[entry.metadata.id]
