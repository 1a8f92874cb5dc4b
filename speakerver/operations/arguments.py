"""Validate and normalize the arguments of the Python API."""

import os
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np

from speakerver.audio.clip import Clip
from speakerver.audio.decode import Audio, is_audio
from speakerver.errors import InputError
from speakerver.models.names import fold_apostrophes
from speakerver.models.profile import normalize_name
from speakerver.prompts import parse_digits

type Texts = str | Iterable[str | None] | Mapping[Any, str]


def validate_far(far: float) -> float:
    if not (isinstance(far, Real) and 0 < far <= 0.5):
        raise InputError(f"`far`, the false-accept rate, must be above 0 and at most 0.5 (0.01 is 1%), not {far!r}")
    return far


def parse_prompt(prompt: str | Sequence[int]) -> str:
    """Return the digits of a string or a list. An integer is refused, since it has lost any leading zero."""
    if isinstance(prompt, list | tuple | np.ndarray):
        prompt = " ".join(map(str, prompt))
    digits = parse_digits(prompt) if isinstance(prompt, str) else None
    if not digits:
        raise InputError(f"the prompt must be a string of digits, such as '4827', not {prompt!r}")
    return digits


def collect_recordings(recordings: Audio | Iterable[Audio]) -> list[Audio]:
    """Return `recordings` as a list, with each directory replaced by the audio files in it."""
    from speakerver.datasets.directories import find_recordings

    items: Iterable[Any] = [recordings] if is_audio(recordings) or not isinstance(recordings, Iterable) else recordings
    collected: list[Audio] = []
    for audio in items:
        collected += find_recordings([Path(audio)]) if isinstance(audio, str | os.PathLike) else [audio]
    return collected


def normalize_speaker_names(speakers: Mapping[str, Sequence[Clip]]) -> dict[str, Sequence[Clip]]:
    normalized: dict[str, Sequence[Clip]] = {}
    folded_names: set[str] = set()
    for spelling, clips in speakers.items():
        name = normalize_name(spelling)
        if fold_apostrophes(name) in folded_names:
            raise InputError(f"duplicate speaker name {name!r}")
        folded_names.add(fold_apostrophes(name))
        normalized[name] = clips
    return normalized


def normalize_watchlist(watchlist: str | None) -> str | None:
    return None if watchlist is None else normalize_name(watchlist, "`watchlist`")


def align_texts(recordings: Sequence[Audio], texts: Texts | None) -> list[str | None] | None:
    """Return the text of each of `recordings`. `texts` is a sequence in the same order, or a mapping by path."""
    if texts is None:
        return None
    if isinstance(texts, Mapping):
        texts_by_clip = index_texts_by_clip(texts)
        return [texts_by_clip.get(audio) if isinstance(audio, Clip) else None for audio in recordings]
    items = list(texts) if isinstance(texts, Iterable) and not isinstance(texts, str) else [texts]
    if len(items) != len(recordings):
        raise InputError(f"`texts` has {len(items)} entries, but there are {len(recordings)} recordings")
    return [None if text is None else _format_text(text) for text in items]


def index_texts_by_clip(texts: Mapping[Any, str]) -> Mapping[Clip, str]:
    """Return `texts` as a mapping from `Clip`, in which equivalent paths match."""
    from speakerver.datasets.transcripts import Transcripts

    if isinstance(texts, Transcripts):
        return texts
    if not all(isinstance(key, str | os.PathLike | Clip) for key in texts):
        raise InputError("the keys of `texts` must be the recordings' paths")
    return Transcripts({key if isinstance(key, Clip) else Clip(Path(key)): _format_text(texts[key]) for key in texts})


def _format_text(text: object) -> str:
    return " ".join(map(str, text)) if isinstance(text, list | tuple | np.ndarray) else str(text)
