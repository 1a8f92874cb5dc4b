"""Export a checkpoint of train_encoder.py as 8-bit ONNX.

python scripts/training/export_encoder.py build/encoder final.pt build/encoder/encoder.onnx
"""

import argparse
import random
from pathlib import Path

import torch
from encoder.batches import BatchSampler
from encoder.corpus import Corpus
from encoder.export import export_encoder
from encoder.network import SIZES

from speakerver.encoders.builtin import FrameEncoder as FrontEnd

ROW_COUNT, BATCH_COUNT, AUGMENTATION_STRENGTH = 20, 16, 0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the output of decode_corpus.py")
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output_file", type=Path)
    args = parser.parse_args()
    torch.manual_seed(0)
    random.seed(0)
    saved = torch.load(args.checkpoint, "cpu")
    network = SIZES[saved["size"]]()
    network.load_state_dict(saved["network"])
    sampler = BatchSampler(Corpus.load(args.data_directory), FrontEnd.create_filters(), ROW_COUNT)
    batches = [sampler.draw_batch(AUGMENTATION_STRENGTH).bands for _ in range(BATCH_COUNT)]
    export_encoder(network, [bands[:ROW_COUNT].flatten(0, 1) for bands in batches], args.output_file)


if __name__ == "__main__":
    main()
