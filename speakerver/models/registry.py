"""Resolve a model name or path, including the default model."""

import functools
import logging
import os

from speakerver.errors import InputError, ModelError
from speakerver.models.model import DEFAULT, LARGE, SMALL, Model

DEFAULT_MODEL_VARIABLE = "SPEAKERVER_DEFAULT_MODEL"
DOWNLOAD_TIMEOUT = 4.0  # seconds without progress

_log = logging.getLogger(__name__)


def resolve_model(source: str | os.PathLike[str], encoder: str | os.PathLike[str] | None = None) -> Model:
    """Return a model by its name or path. "large" downloads its encoder once, unless `encoder` is the ONNX file."""
    if source == LARGE:
        from speakerver.models import large

        return large.build_large_model(large.load_encoder(encoder))
    if encoder:
        raise InputError("`encoder` requires `model='large'`")
    return load_default_model() if source == DEFAULT else Model.load(source)


def load_default_model() -> Model:
    """Return the model that `SPEAKERVER_DEFAULT_MODEL` names, or else `large` if available, or else `small`."""
    name = os.environ.get(DEFAULT_MODEL_VARIABLE) or DEFAULT
    return _load_large_or_small() if name == DEFAULT else resolve_model(name)


@functools.cache
def _load_large_or_small() -> Model:
    """Return `large`, or `small` if its download fails. Cached, so that a process attempts the download only once."""
    from speakerver.models import large

    try:
        return large.build_large_model(large.load_pinned_encoder(DOWNLOAD_TIMEOUT))
    except ModelError as error:
        _log.warning(
            "Using the less accurate built-in model 'small', since 'large' is unavailable: %s. "
            "A local copy of the file can be passed as the encoder of 'large'.",
            error,
        )
        return Model.load(SMALL)
