"""The base class of front ends that run an ONNX network."""

import functools
import threading
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from speakerver.arrays import FloatArray, IntArray, normalize_l2
from speakerver.encoders.base import FrontEnd
from speakerver.errors import ModelError

VECTOR_NORM = 8.0  # equal in all groups, so that they can share a learning rate
WINDOW_AXIS = "windows"  # names the first axis of an optional output: the embeddings of consecutive equal windows

_session_lock = threading.Lock()


class OnnxEncoder(FrontEnd):
    """Splits the network's output at the columns `arrays["ends"]`, and centers, whitens and normalizes each group."""

    shrinkage = 0.1  # the fraction of the mean variance that is added to each eigenvalue before whitening

    @property
    def vector_norm(self) -> float:
        return self.arrays["pattern_length"].item()

    @functools.cached_property
    def session(self) -> Any:
        with _session_lock:  # threads that start together would each load the network
            return vars(self).get("session") or vars(self).setdefault("session", self._create_session())

    def _create_session(self) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        # Recordings and their segments are processed in parallel; intra-op threads would only add latency.
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # it would cache an allocation plan for every input length
        options.log_severity_level = 4
        try:
            return onnxruntime.InferenceSession(
                self.arrays["onnx"].tobytes(),
                options,
                ["CPUExecutionProvider"],
                disabled_optimizers=["ConstantSharing"],  # a quarter of CAM++'s loading time, for no faster inference
            )
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise ModelError(f"the encoder is not a usable ONNX model: {str(error).splitlines()[0]}") from error

    def get_group_indices(self, features: FloatArray) -> list[IntArray]:
        return [np.arange(len(features))] * len(self.arrays["ends"])

    def compute_groups(self, features: FloatArray) -> list[FloatArray]:
        groups = np.split(features - self.arrays["mean"], self.arrays["ends"], -1)[:-1]
        return [
            self.vector_norm * normalize_l2(group @ self.arrays[f"whitening.{index}"])
            for index, group in enumerate(groups)
        ]

    def fit(self, speakers: Sequence[FloatArray]) -> Self:
        features = np.concatenate(speakers)
        arrays = {"pattern_length": np.array(VECTOR_NORM), **self.arrays}
        arrays |= {"mean": features.mean(0, dtype=np.float64).astype(np.float32)}
        for index, group in enumerate(np.split(features, arrays["ends"], 1)[:-1]):
            variances, axes = np.linalg.eigh(np.cov(group.T))
            # With few speakers, small eigenvalues are underestimated, and whitening must not amplify their directions.
            floor = (self.shrinkage + len(variances) / len(speakers) / 10) * variances.mean()
            arrays[f"whitening.{index}"] = (axes / np.sqrt(variances + floor)).astype(np.float32)
        return type(self)(arrays)
