"""Cosine-scored error rates of an encoder on the benchmark sets, for monitoring a training run."""

from pathlib import Path

import numpy as np
import torch
from encoder.batches import FRAME_COUNT
from encoder.network import FrameEncoder
from torch.nn import functional

QUANTIZATION_STEP = 0.25  # of the stored log-mel values

_BATCH_SIZE = 256


class ValidationSets:
    """The file of prepare_validation.py. An utterance is a speaker's whole enrollment, or one test recording."""

    def __init__(self, path: Path) -> None:
        self._arrays = dict(np.load(path))
        self.filters = self._arrays["filters"]
        lengths = self._arrays["lengths"]
        # Windows of the training length, which wrap around in a short utterance, keep the input shape constant.
        windows = [
            (index, end - length + (offset + np.arange(FRAME_COUNT)) % length)
            for index, (end, length) in enumerate(zip(lengths.cumsum(), lengths, strict=True))
            for offset in np.linspace(0, max(length - FRAME_COUNT, 0), -(-length // FRAME_COUNT), dtype=int)
        ]
        self._utterances = torch.tensor([index for index, _ in windows])
        frame_indices = np.resize([indices for _, indices in windows], (len(windows) + _BATCH_SIZE, FRAME_COUNT))
        self._batches = torch.tensor(self._arrays["bands"][frame_indices]).split(_BATCH_SIZE)[
            : -(-len(windows) // _BATCH_SIZE)
        ]

    @torch.no_grad()
    def evaluate_network(self, network: FrameEncoder) -> dict[str, dict[str, float]]:
        """Return each set's EER in percent, and the 99th percentile of its non-target cosines."""
        network.eval()
        windows = torch.cat([network(batch * QUANTIZATION_STEP)[0] for batch in self._batches])
        network.train()
        sums = windows.new_zeros(len(self._arrays["lengths"]), windows.shape[1])
        embeddings = functional.normalize(sums.index_add(0, self._utterances, windows[: len(self._utterances)]))
        embeddings, eers, percentiles = embeddings.cpu().numpy(), {}, {}
        for name in self._arrays["names"].tolist():
            enrollments, tests, is_target = self._arrays[f"trials.{name}"].T
            scores = (embeddings[enrollments] * embeddings[tests]).sum(1)
            labels = is_target[scores.argsort()]
            frr, far = labels.cumsum() / labels.sum(), 1 - (1 - labels).cumsum() / (1 - labels).sum()
            eers[name] = round(100 * float(np.interp(0, frr - far, frr)), 2)
            percentiles[name] = round(float(np.quantile(scores[is_target == 0], 0.99)), 3)
        return {"eer": eers, "nontarget_p99": percentiles}
