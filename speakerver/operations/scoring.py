"""Score a list of trials against a store."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from speakerver import parallel, pipeline
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.decision import Claim
from speakerver.errors import InputError
from speakerver.models.profile import normalize_name
from speakerver.operations.arguments import parse_prompt, validate_far
from speakerver.operations.profile_cache import ProfileCache
from speakerver.results import Verdict


def score_trials(
    cache: ProfileCache,
    trials: Iterable[tuple[str, Clip | str | os.PathLike[str]]],
    *,
    far: float,
    prompts: Mapping[Clip, str] | None = None,
    channel: int | None = None,
    scheduler: str | None = None,
) -> list[Verdict]:
    """Return a verdict for each (name, recording) pair. It uses all cores, and decodes each recording once."""
    pairs = [(name, audio if isinstance(audio, Clip) else Clip(Path(audio))) for name, audio in trials]
    entries = {name: cache.store.read_entry(normalize_name(name)) for name in dict(pairs)}
    claims = {name: cache.get_claim(entry, with_digits=prompts is not None) for name, entry in entries.items()}
    if scheduler is not None and (watchlist := cache.get_watchlist()):  # a cluster's workers have no store
        match_watchlist = watchlist.load_all_entries().match_utterance
        claims = {name: replace(claim, match_watchlist=match_watchlist) for name, claim in claims.items()}
    names_by_clip: dict[Clip, list[str]] = {}
    for name, clip in pairs:
        names_by_clip.setdefault(clip, []).append(name)
    tasks = [(clip, names, _get_prompt(clip, prompts)) for clip, names in names_by_clip.items()]
    shared = (claims, DecodeOptions(channel=channel), validate_far(far))
    results = parallel.map_items(_verify_clip, shared, tasks, scheduler=scheduler)
    verdicts = dict(zip(names_by_clip, map(iter, results), strict=True))
    for entry in entries.values():
        cache.check_unchanged(entry)
    return [next(verdicts[clip]) for _, clip in pairs]


def _verify_clip(
    shared: tuple[dict[str, Claim], DecodeOptions, float], task: tuple[Clip, list[str], str | None]
) -> list[Verdict]:
    (claims, options, far), (clip, names, prompt) = shared, task
    return pipeline.verify_waveform([claims[name] for name in names], options.load(clip), far, prompt)


def _get_prompt(clip: Clip, prompts: Mapping[Clip, str] | None) -> str | None:
    if prompts is None:
        return None
    if clip not in prompts:
        raise InputError(f"{clip}: the prompts have no line for this recording")
    try:
        return parse_prompt(prompts[clip])
    except InputError as error:
        raise InputError(f"{clip}: {error}") from error
