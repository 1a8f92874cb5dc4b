"""Write the log-mel features and trials of the benchmark sets, which train_encoder.py scores as it trains.

python scripts/training/prepare_validation.py SPEECH build/encoder/validation.npz
"""

import argparse
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import soxr
from encoder.corpus import read_audio, remove_pauses
from encoder.validation import QUANTIZATION_STEP

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.encoders.builtin import FrameEncoder
from speakerver.features.spectrum import compute_log_mel, compute_power_spectrum

# (set, simulated channel on both sides)
CONDITIONS = (
    *((name, None) for name in ("digits", "digits-room", "an4", "fsdd", "audiobooks", "months", "telephone")),
    ("months", "landline"),
)
MAX_ENROLLMENT_SECONDS = 14


def compute_features(files: list[Path], channel: Callable | None, filters: FloatArray) -> np.ndarray:
    waveforms = list(map(read_audio, files))
    if channel:
        outputs = (channel(waveform, SAMPLE_RATE, np.random.default_rng(0)) for waveform in waveforms)
        waveforms = [soxr.resample(*output, SAMPLE_RATE).astype(np.float32) for output in outputs]
    speech = np.concatenate(list(map(remove_pauses, waveforms)))[: MAX_ENROLLMENT_SECONDS * SAMPLE_RATE]
    return np.rint(compute_log_mel(compute_power_spectrum(speech), filters) / QUANTIZATION_STEP).astype(np.int8)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=Path)
    parser.add_argument("output_file", type=Path)
    args = parser.parse_args()
    sys.path.append(str(args.speech_directory.parent / "bench"))
    from channels import CHANNELS

    filters, utterances, trials = FrameEncoder.create_filters(), {}, {}
    for name, channel in CONDITIONS:
        rows = []
        for speaker, test, label in map(str.split, (args.speech_directory / name / "trials").read_text().splitlines()):
            paths = (
                args.speech_directory / name.removesuffix("-room") / "enroll" / speaker,
                args.speech_directory / name / test,
            )
            rows.append(
                [*(utterances.setdefault((path, channel), len(utterances)) for path in paths), label == "target"]
            )
        trials[f"{name}-{channel}" if channel else name] = np.array(rows)
    features = [
        compute_features(sorted(path.iterdir()) if path.is_dir() else [path], CHANNELS.get(channel), filters)
        for path, channel in utterances
    ]
    args.output_file.parent.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(
        args.output_file,
        filters=filters,
        bands=np.concatenate(features),
        lengths=[len(bands) for bands in features],
        names=list(trials),
        **{f"trials.{name}": rows for name, rows in trials.items()},
    )


if __name__ == "__main__":
    main()
