"""Compare the built-in encoder's speech output with Silero VAD, and write reports/speech-detection.md.

pip install --no-deps silero-vad
python scripts/training/compare_speech_detectors.py SPEECH
"""

import argparse
import importlib.metadata
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from encoder.corpus import HELD_OUT_NOISES
from grid.sets import ROOT, SETS

from speakerver.arrays import FloatArray
from speakerver.audio import SAMPLE_RATE
from speakerver.audio.waveform import DecodeOptions
from speakerver.evaluation.report.markdown import format_table, write_page
from speakerver.features import vad
from speakerver.models.model import SMALL, Model
from speakerver.models.speech_detector import remove_non_speech

# Silero's defaults: the threshold, and 0.25 s of speech in windows of 512 samples with 64 of context.
THRESHOLD, MIN_WINDOWS, WINDOW_LENGTH, CONTEXT_LENGTH = 0.5, 8, 512, 64


def load_silero() -> Callable[[FloatArray], bool]:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    file = importlib.metadata.distribution("silero-vad").locate_file("silero_vad/data/silero_vad.onnx")
    session = onnxruntime.InferenceSession(str(file), options)

    def has_speech(samples: FloatArray) -> bool:
        padded = np.pad(0.5 * samples / (np.abs(samples).max() + 1e-9), (CONTEXT_LENGTH, WINDOW_LENGTH))
        state, speech_count = np.zeros((2, 1, 128), np.float32), 0
        for start in range(0, len(samples), WINDOW_LENGTH):
            window = padded[None, start : start + CONTEXT_LENGTH + WINDOW_LENGTH].astype(np.float32)
            probability, state = session.run(None, {"input": window, "state": state, "sr": np.array(SAMPLE_RATE)})
            speech_count += probability.item() >= THRESHOLD
        return speech_count >= MIN_WINDOWS

    return has_speech


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("speech_directory", type=Path)
    speech_directory, model, load = parser.parse_args().speech_directory, Model.load(SMALL), DecodeOptions().load
    sys.path.append(str(ROOT / "scripts/benchmarks"))
    from hold_sounds import SOUND_KINDS, synthesize_hold_sound

    detectors = {
        "Built-in encoder": lambda samples: bool(remove_non_speech(model, vad.detect_speech(samples)).segments),
        f"Silero VAD {importlib.metadata.version('silero-vad')}": load_silero(),
    }
    noises = list(map(load, sorted(speech_directory.glob("augment/noise/*"))))
    inputs = {f"Speech missed: `{name}`": list(map(load, speech_directory.glob(f"{name}/test/*/*"))) for name in SETS}
    inputs |= {
        "False alarms: recorded noises, not trained on": noises[HELD_OUT_NOISES],
        "False alarms: all recorded noises": noises,
        "False alarms: synthetic hold music and tones": [
            DecodeOptions(SAMPLE_RATE).load(synthesize_hold_sound(kind, 4, seed))
            for kind in SOUND_KINDS
            for seed in range(5)
        ],
    }
    columns = []
    for detect in detectors.values():
        start_time = time.thread_time()
        errors = [sum(detect(samples) != label.startswith("Speech") for samples in inputs[label]) for label in inputs]
        seconds = sum(len(samples) for waveforms in inputs.values() for samples in waveforms) / SAMPLE_RATE
        columns.append([*errors, f"{1000 * (time.thread_time() - start_time) / seconds:.1f}"])
    labels = [*(f"{label}, of {len(waveforms)}" for label, waveforms in inputs.items()), "CPU ms for 1 s of audio"]
    write_page(
        ROOT / "reports/speech-detection.md",
        "# Speech detection",
        "Written by `scripts/training/compare_speech_detectors.py`. Counts of whole recordings. Silero VAD runs at\n"
        "its default threshold, on audio at one peak level. A verification needs the encoder's pass anyway.",
        format_table(["", *detectors], zip(labels, *columns, strict=True)),
    )


if __name__ == "__main__":
    main()
