"""Decode the output of build_corpus.py and the augmentation sources into the arrays that train_encoder.py maps.

python scripts/training/decode_corpus.py build/corpus SPEECH/augment build/encoder
"""

import argparse
from pathlib import Path

from encoder.corpus import decode_corpus


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus_directory", type=Path)
    parser.add_argument("augment_directory", type=Path, help="holds noise/, rooms/ and microphones/")
    parser.add_argument("output_directory", type=Path)
    args = parser.parse_args()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    decode_corpus(args.corpus_directory, args.augment_directory, args.output_directory)


if __name__ == "__main__":
    main()
