"""Resolve a model name in the context of a store."""

import os

from speakerver.encoders.pretrained import PretrainedEncoder
from speakerver.errors import InputError
from speakerver.models.model import DEFAULT, LARGE, Model
from speakerver.models.registry import load_default_model, resolve_model
from speakerver.store.profiles import Store

type Source = str | os.PathLike[str]


def find_model(store: Store, model: Model | Source | None, encoder: Source | None) -> Model | None:
    """Return the model that `model` names, or None for None and "default".

    "large" resolves to the store's copy if there is one, which needs no network.
    """
    if model is None or model == DEFAULT or isinstance(model, Model):
        if encoder:
            raise InputError("`encoder` requires `model='large'`")
        return model if isinstance(model, Model) else None
    if model == LARGE and not encoder and (stored := _find_stored_large_model(store)):
        return stored
    return resolve_model(model, encoder)


def find_upgrade_target(store: Store, model: Model | Source | None, encoder: Source | None) -> Model:
    """Return the current version of `model`, or by default the successor of the store's model."""
    if model == LARGE and not encoder:
        return _rebuild_large_model(_find_stored_large_model(store)) or resolve_model(LARGE)
    if named := find_model(store, model, encoder):
        return named
    header, current = store.read_header(), store.get_enrollment_model()
    if not (header and current) or header.model == DEFAULT:  # formats 1 and 2 record that no model was named
        return load_default_model()
    if not (current.is_outdated or _is_large(current)) or header.model == current.name:
        return current
    if isinstance(current.front_end, PretrainedEncoder):
        raise InputError(
            f"the model {current} has an earlier format and a custom encoder; run 'speakerver adapt --encoder' "
            "again and pass the result as `model`, or pass `model='large'` or `model='small'`"
        )
    return _rebuild_large_model(current) or load_default_model()


def find_outdated_models(store: Store) -> set[str]:
    """Return the hashes of the stored models that have an earlier format, or are earlier versions of the current."""
    current = store.get_enrollment_model()
    return {
        model.hash
        for model in map(store.get_model, store.list_model_hashes())
        if model.is_outdated or (current and model.name == current.name and model.hash != current.hash)
    }


def _find_stored_large_model(store: Store) -> Model | None:
    models = [store.get_enrollment_model(), *map(store.get_model, store.list_model_hashes())]
    return next((model for model in models if model and _is_large(model)), None)


def _rebuild_large_model(model: Model | None) -> Model | None:
    """Return this version's `large` on the encoder of `model`, if that is CAM++."""
    from speakerver.models import large

    return (
        large.build_large_model(model.encoder) if model and model.encoder and large.is_campplus(model.encoder) else None
    )


def _is_large(model: Model) -> bool:
    return model.name == LARGE and model.encoder is not None
