"""Train the built-in encoder, on a GPU if there is one. docs/development.md has the full procedure.

    python scripts/training/train_encoder.py build/encoder encoder.pt --examples 15e6

The learning rate is constant until the last --decay-fraction of the run, so a checkpoint from before it can be
extended with --resume. Each report writes the checkpoint, and prints one JSON line.
"""

import argparse
import itertools
import json
import math
import random
import time
from pathlib import Path

import torch
from encoder.batches import Batch, BatchSampler
from encoder.corpus import Corpus
from encoder.network import SIZES
from encoder.trainer import METRIC_NAMES, Objective, Trainer
from encoder.validation import ValidationSets

WARMUP_STEPS = 50  # of each run, since a checkpoint holds no optimizer state
MARGIN_WARMUP_EXAMPLES = 9e5
CENTERS_SUFFIX = ".centers"  # of the classifier next to a checkpoint; if it is missing, it is estimated again


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data_directory", type=Path, help="the output of decode_corpus.py, and validation.npz")
    parser.add_argument("checkpoint", type=Path, help="the file to write")
    budget = parser.add_mutually_exclusive_group(required=True)
    budget.add_argument("--examples", type=float, default=math.inf, help="to train on in this run")
    budget.add_argument("--seconds", type=float, default=math.inf, help="to train for in this run")
    parser.add_argument("--resume", type=Path, help="the checkpoint to start from")
    parser.add_argument("--decay-fraction", type=float, default=0.5, help="over which the learning rate falls to 0")
    parser.add_argument("--size", choices=SIZES, help="default: the checkpoint's, or narrow; shallow can be grown")
    parser.add_argument("--rows", type=int, default=128, help="channels in a shard, each with nine speakers")
    parser.add_argument("--shards", type=int, default=1, help="in a step, with a thread each; on a CPU, one per core")
    parser.add_argument("--learning-rate", type=float, default=3e-3)
    parser.add_argument("--weight-decay", type=float, default=0.12)
    parser.add_argument("--margin", type=float, default=0.2)
    parser.add_argument("--augmentation-strength", type=float, default=0.85)
    parser.add_argument("--channel-penalty", type=float, default=2.0)
    parser.add_argument("--report-examples", type=float, default=1e6)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=torch.cuda.is_available())
    return parser.parse_args()


def save_atomically(value: object, file: Path) -> None:
    torch.save(value, partial_file := file.with_suffix(".partial"))
    partial_file.replace(file)


def main() -> None:
    args = parse_arguments()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.set_flush_denormal(True)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    saved = torch.load(args.resume, device) if args.resume else {"size": "narrow", "examples": 0, "history": []}
    size = args.size or saved["size"]
    example_count, history = saved["examples"], saved["history"]
    torch.manual_seed(example_count)
    random.seed(example_count)
    with device:
        validation = ValidationSets(args.data_directory / "validation.npz")
        sampler = BatchSampler(Corpus.load(args.data_directory), validation.filters, args.rows)
        objective = Objective(SIZES[size](), sampler.class_count)
        if args.resume:
            objective.network.load_state_dict(saved["network"], strict=size == saved["size"])
            if (centers_file := args.resume.with_suffix(CENTERS_SUFFIX)).exists():
                objective.centers.data.copy_(torch.load(centers_file, device))
            else:
                objective.initialize_centers(sampler.iterate_classes())

    def draw_batch() -> Batch:
        with device:
            return sampler.draw_batch(args.augmentation_strength)

    if args.shards > 1:
        torch.set_num_threads(1)
    trainer = Trainer(objective, draw_batch, args.weight_decay, shard_count=args.shards, compiled=args.compile)
    step_size = args.shards * sampler.batch_size
    report_steps = round(args.report_examples / step_size)
    start_time, metrics = time.monotonic(), []
    for step in itertools.count(1):
        progress = max(step * step_size / args.examples, (time.monotonic() - start_time) / args.seconds)
        learning_rate = args.learning_rate * min(step / WARMUP_STEPS, 1, max(1 - progress, 0) / args.decay_fraction)
        margin = args.margin * min(1, example_count / MARGIN_WARMUP_EXAMPLES)
        metrics.append(trainer.run_step(learning_rate, margin, args.channel_penalty))
        example_count += step_size
        if step % report_steps == 0 or progress >= 1:
            means = (round(mean, 4) for mean in torch.stack(metrics).mean(0).tolist())
            report = {"examples": example_count, "seconds": round(time.monotonic() - start_time, 1)}
            history.append(
                report | dict(zip(METRIC_NAMES, means, strict=True)) | validation.evaluate_network(objective.network)
            )
            print(json.dumps(history[-1]), flush=True)
            weights = {name: tensor.half() for name, tensor in objective.network.state_dict().items()}
            save_atomically(objective.centers.data.half(), args.checkpoint.with_suffix(CENTERS_SUFFIX))
            save_atomically(saved | {"size": size, "examples": example_count, "network": weights}, args.checkpoint)
            metrics = []
        if progress >= 1:
            break


if __name__ == "__main__":
    main()
