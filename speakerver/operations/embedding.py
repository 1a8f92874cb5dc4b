"""Speaker embeddings: one vector for a recording."""

from speakerver import pipeline
from speakerver.arrays import FloatArray
from speakerver.decision import check_speech
from speakerver.errors import ModelError
from speakerver.models.model import Model


def check_has_embedding(model: Model) -> None:
    if model.config.embedding is None:
        raise ModelError(f"the model {model.name} has no speaker encoder, and so gives no embeddings")


def embed_waveform(model: Model, waveform: FloatArray) -> FloatArray | str:
    """Return the unit-length embedding, or a message if `waveform` has too little speech."""
    check_has_embedding(model)
    utterance = pipeline.analyze_waveform(model, waveform)
    if result := check_speech(utterance.speech):
        return result.reason
    assert utterance.probe and utterance.probe.embedding is not None, "the speech check has passed"
    return utterance.probe.embedding
