"""Equivalent spellings of a name, and the keys under which watchlist entries are stored."""

import itertools

# The ASCII apostrophe, and the characters that keyboards substitute for it.
_APOSTROPHES = "'\u2019\u2018\u02bc"
_FOLDING_TABLE = str.maketrans(dict.fromkeys(_APOSTROPHES, "'"))
_MAX_MIXED_APOSTROPHES = 3  # bounds the number of spellings at 64
_KEY_SEPARATOR = "\x1f"  # a control character, which no valid name contains


def fold_apostrophes(name: str) -> str:
    """Return the form of `name` that all its spellings share."""
    return name.translate(_FOLDING_TABLE)


def list_spellings(name: str) -> list[str]:
    """Return `name`, followed by its spellings with other apostrophes."""
    first_part, *parts = fold_apostrophes(name).split("'")
    if len(parts) > _MAX_MIXED_APOSTROPHES:
        combinations = [(apostrophe,) * len(parts) for apostrophe in _APOSTROPHES]
    else:
        combinations = list(itertools.product(_APOSTROPHES, repeat=len(parts)))
    spellings = (
        first_part + "".join(map(str.__add__, apostrophes, parts, strict=True)) for apostrophes in combinations
    )
    return list(dict.fromkeys([name, *spellings]))


def build_profile_key(name: str, watchlist: str | None) -> str:
    """Return the key of a profile in a store. That of a watchlist entry is not a valid name, so no claim reaches it."""
    return name if watchlist is None else f"{watchlist}{_KEY_SEPARATOR}{name}"


def parse_profile_key(key: str) -> tuple[str, str | None]:
    """Return the name and the watchlist of `key`."""
    watchlist, _, name = key.rpartition(_KEY_SEPARATOR)
    return name, watchlist or None


def format_profile_key(key: str, *, quote: bool = False) -> str:
    """Return `key` for display: a speaker's name, or "NAME (watchlist LIST)"."""
    name, watchlist = parse_profile_key(key)
    format_name = repr if quote else str
    return format_name(name) + (f" (watchlist {format_name(watchlist)})" if watchlist else "")
