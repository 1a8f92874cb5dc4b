"""One-hidden-layer perceptrons trained by error backpropagation (EBP). The package is independent of speech.

Exports are lazy, so that running a trained network never imports numba.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from speakerver.mlp.automlp import AutoMLP
    from speakerver.mlp.job import Job, Result
    from speakerver.mlp.limits import search_limits
    from speakerver.mlp.network import Network
    from speakerver.mlp.settings import Training
    from speakerver.mlp.training import train, train_many

__all__ = ["AutoMLP", "Job", "Network", "Result", "Training", "search_limits", "train", "train_many"]

_MODULES = {
    "AutoMLP": "automlp",
    "Job": "job",
    "Network": "network",
    "Result": "job",
    "Training": "settings",
    "search_limits": "limits",
    "train": "training",
    "train_many": "training",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
