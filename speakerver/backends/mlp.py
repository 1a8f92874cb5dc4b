"""Inference of several speakers' MLPs."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from speakerver.arrays import FloatArray
from speakerver.mlp.network import compute_bipolar_sigmoid
from speakerver.models.config import EnrollmentConfig
from speakerver.models.ensemble import MLPEnsemble

_BATCH_SIZE = 32  # ensembles per NumPy call; with one each, threads mostly wait for the GIL
_SIMD_WIDTH = 8  # a matrix product is a third faster if its column count is a multiple of this


def compute_logits(ensembles: Sequence[MLPEnsemble], vectors: FloatArray) -> FloatArray:
    """Return the maximum pre-sigmoid output of each of `ensembles` for each of `vectors`: (ensembles, vectors)."""
    columns = np.zeros((vectors.shape[1], len(vectors) + -len(vectors) % _SIMD_WIDTH), np.float32)
    columns[:, : len(vectors)] = vectors.T
    logits = np.empty((len(ensembles), columns.shape[1]))
    indices_by_shape = defaultdict(list)
    for index, ensemble in enumerate(ensembles):
        indices_by_shape[ensemble.hidden_bias.shape].append(index)
    for indices in indices_by_shape.values():
        for batch in itertools.batched(indices, _BATCH_SIZE, strict=False):
            logits[list(batch)] = _compute_batch_logits([ensembles[index] for index in batch], columns)
    return logits[:, : len(vectors)]


def _compute_batch_logits(ensembles: Sequence[MLPEnsemble], columns: FloatArray) -> FloatArray:
    """Each of `ensembles`, which have one shape, gets its own matrix product, so no result depends on another's."""
    parameters = ((*mlp.hidden_weights, mlp.hidden_bias, mlp.output_weights, mlp.output_bias) for mlp in ensembles)
    codes, scales, hidden_bias, output_weights, output_bias = map(np.array, zip(*parameters, strict=True))
    # The int8 weights are converted for each call, so that a cached speaker needs no float copy.
    hidden = codes.reshape(len(codes), -1, len(columns)).astype(np.float32) @ columns
    hidden = hidden.reshape(*hidden_bias.shape, columns.shape[1])
    # Halved, since the bipolar sigmoid of v is tanh(v / 2).
    hidden *= 0.5 * scales
    hidden += 0.5 * hidden_bias[..., None]
    np.tanh(hidden, out=hidden)
    hidden *= output_weights[..., None]
    return (hidden.sum(1) + output_bias[..., None]).max(1)


def compute_group_scores(
    config: EnrollmentConfig, speakers: Sequence[Sequence[MLPEnsemble]], groups: Sequence[FloatArray]
) -> FloatArray:
    """Return scores of shape (speakers, groups). A speaker has an ensemble for each of `groups`: (vectors, inputs)."""
    pairs = zip(zip(*speakers, strict=True), groups, strict=True)
    logits = [compute_logits(ensembles, vectors) for ensembles, vectors in pairs]
    if config.pooled:
        return compute_bipolar_sigmoid(np.concatenate(logits, 1)).mean(1, keepdims=True)
    # Logits are averaged, since the output sigmoid saturates and would compress high scores.
    weights = [group.weight for group in config.groups]
    return np.column_stack([group_logits.mean(1) for group_logits in logits]) * weights
