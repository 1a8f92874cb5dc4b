"""Save and resume an AutoMLP search. The file is safetensors with JSON state, and contains no pickle."""

import hashlib
import json
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError

from speakerver.arrays import NamedArrays, deserialize_arrays, serialize_arrays
from speakerver.errors import InputError
from speakerver.mlp.automlp import AutoMLP, Hyperparameters, Member, Record
from speakerver.mlp.dataset import Dataset
from speakerver.mlp.network import Network
from speakerver.mlp.sampling import sample_row_indices
from speakerver.mlp.settings import Training
from speakerver.mlp.table import Table
from speakerver.output import FileType, check_output, write_atomically

_FILE_TYPE = FileType("an AutoMLP checkpoint", rb'.{8}\{".*"automlp-search"')
_FINGERPRINT_ROWS = 256


class Checkpoint:
    """The checkpoint file of one search. A file saved with other settings or data is rejected and not overwritten."""

    def __init__(self, file: Path, settings: dict[str, Any], data: Dataset, groups: Any, validation: Table | None):
        check_output(file, _FILE_TYPE)
        self._file, self._fingerprint = file, _compute_fingerprint(settings, data, groups, validation)
        self._arrays: NamedArrays = {}
        self._state: dict[str, Any] = {}
        if not file.is_file() or not file.stat().st_size:
            return
        try:
            self._arrays = deserialize_arrays(file.read_bytes())
            self._state = json.loads(self._arrays["automlp-search"].tobytes())
        except (SafetensorError, KeyError, ValueError) as error:
            raise InputError(f"the checkpoint {file} is damaged; delete it to restart the search") from error
        if self._state["fingerprint"] != self._fingerprint:
            raise InputError(f"the checkpoint {file} has other data or settings; use another `checkpoint`")

    def get_seed(self, default: int) -> int:
        """Return the saved search's seed, which also selected its validation rows, or `default` if nothing is saved."""
        return self._state.get("seed", default)

    def restore(self, search: AutoMLP) -> bool:
        """Load the saved state into a new `search`. Return False if nothing is saved."""
        if not self._state:
            return False
        members, rectified = [], self._state["rectified"]
        for member_index, member in enumerate(self._state["members"]):
            arrays = [self._arrays[f"{member_index}.{index}"] for index in range(8)]
            network, initial_network = (Network(*arrays[start : start + 4], rectified=rectified) for start in (0, 4))
            schedule = tuple(
                Hyperparameters(**step | {"training": Training(**step["training"])}) for step in member["lessons"]
            )
            members.append(Member(network, initial_network, schedule, *member["rank"]))
        search.best, *search.members = members
        search.history = [Record(*record) for record in self._state["history"]]
        return True

    def save(self, search: AutoMLP) -> None:
        members = [search.best, *search.members]
        state = {
            "fingerprint": self._fingerprint,
            "seed": search.seed,
            "rectified": search.best.network.rectified,
            "members": [{"lessons": list(map(asdict, member.schedule)), "rank": member.metrics} for member in members],
            "history": list(map(astuple, search.history)),
        }
        arrays: NamedArrays = {"automlp-search": np.frombuffer(json.dumps(state).encode(), np.uint8)}
        for member_index, member in enumerate(members):
            weights = member.network.arrays + member.initial_network.arrays
            arrays |= {f"{member_index}.{index}": array for index, array in enumerate(weights)}
        with write_atomically(self._file, _FILE_TYPE) as temporary_file:
            temporary_file.write_bytes(serialize_arrays(arrays))


def _compute_fingerprint(settings: dict[str, Any], data: Dataset, groups: Any, validation: Table | None) -> str:
    """Hash the settings and a sample of the rows. Reading all rows could take minutes."""
    rows = sample_row_indices(len(data.values), _FINGERPRINT_ROWS, np.random.default_rng(0))
    columns = data.values, data.labels, data.weights, groups
    description = [settings, data.values.shape, data.classes.tolist()]
    description += [None if column is None else np.asarray(column)[rows].tolist() for column in columns]
    description.append(validation and [validation.labels.tolist(), validation.values[0].tolist()])
    return hashlib.sha256(json.dumps(description, sort_keys=True, default=str).encode()).hexdigest()
