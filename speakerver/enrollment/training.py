"""Train one speaker's MLPs against the background."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from speakerver import mlp
from speakerver.arrays import FloatArray, IntArray, normalize_l2
from speakerver.enrollment.augmentation import augment_segment
from speakerver.enrollment.sound_classes import create_sound_classes
from speakerver.features.vad import Segment
from speakerver.mlp.job import Job, Result
from speakerver.mlp.network import Network
from speakerver.models.model import Model
from speakerver.models.profile import RetainedGroup

type FeatureExtractor = Callable[[Segment], FloatArray]

_ORIGINAL_REPEAT_RATIO = 0.65  # repetitions of the unaugmented speech, per augmentation


class FeatureVectors(NamedTuple):
    """A speaker's feature vectors of one group."""

    rows: FloatArray
    sources: IntArray  # the recording index of each row

    def retain_rows(self, max_count: int) -> RetainedGroup:
        rows = self.rows[:max_count]
        return RetainedGroup(rows, np.ones(len(rows), int), self.sources[:max_count])


class TrainedGroup(NamedTuple):
    results: list[Result]  # one for each sound class
    retained: RetainedGroup  # for retraining when audio is added


def extract_training_features(
    extract: FeatureExtractor, segments: Sequence[Segment], augmentations: Sequence[str], rng: np.random.Generator
) -> FloatArray:
    """Return the concatenated features of `segments`, and of each segment under each of `augmentations`."""
    original = [extract(segment) for segment in segments] * max(1, round(_ORIGINAL_REPEAT_RATIO * len(augmentations)))
    augmented = [extract(augment_segment(segment, name, rng)) for name in augmentations for segment in segments]
    return np.concatenate(original + augmented)


def _create_job(model: Model, targets: FloatArray, background: FloatArray, seed: int) -> Job:
    """Return the training job of a group's single MLP. It presents `targets` and `background` rows alternately."""
    config = model.config
    network = Network.random(targets.shape[1], config.hidden_size, 1, np.random.default_rng(seed))
    if config.warm_start:
        # With few vectors, most weight directions keep their random initial values, which adds score noise.
        center = normalize_l2(targets.mean(0))
        weights = network.hidden_weights / 20 + config.warm_start * center[:, None] * np.sign(network.output_weights.T)
        network = replace(network, hidden_weights=weights)
    labels = np.repeat([1, 0], [len(targets), len(background)])
    return Job(network, np.concatenate([targets, background]), labels, seed, alternate=True)


def train_groups(
    model: Model, groups: Sequence[FeatureVectors], pseudo_impostors: Sequence[FloatArray], *, auto: bool = False
) -> list[TrainedGroup]:
    """Return the trained MLPs of each of `groups`, whose rows must be shuffled.

    `pseudo_impostors` has each group's vectors of the pitch-shifted speech, the only negatives certain to share
    the speaker's words and channel. A group without rows gets an MLP whose output is always 0.
    """
    config, trained, jobs = model.config, {}, {}
    for index, (targets, background, group) in enumerate(
        zip(groups, model.background_vectors, config.groups, strict=True)
    ):
        if group.pseudo_impostor_repeats:
            background = np.concatenate([background, *[pseudo_impostors[index]] * group.pseudo_impostor_repeats])
        if not len(targets.rows):
            zero_network = Network(np.zeros((background.shape[1], 1)), np.zeros(1), np.zeros((1, 1)), np.zeros(1))
            trained[index] = TrainedGroup([Result(zero_network, 0, 0.0, "objective")], targets.retain_rows(0))
        elif group.class_count:
            classes = create_sound_classes(
                targets.rows, background, group.class_count, config.sound_classes, model.front_end.vector_norm, index
            )
            results = mlp.train_many(classes.jobs, config.class_training, threads=1)
            trained[index] = TrainedGroup(results, classes.centroids)
        else:
            jobs[index] = _create_job(model, targets.rows, background, index)
    for index, result in zip(jobs, _train_single_mlps(model, jobs, groups, auto), strict=True):
        trained[index] = TrainedGroup([result], groups[index].retain_rows(config.retained_vectors))
    return [trained[index] for index in range(len(groups))]


def _train_single_mlps(
    model: Model, jobs: dict[int, Job], groups: Sequence[FeatureVectors], auto: bool
) -> list[Result]:
    if auto:
        from speakerver.enrollment.automlp import train_with_automlp

        return [train_with_automlp(job, groups[index].sources, model.config.training) for index, job in jobs.items()]
    return mlp.train_many(list(jobs.values()), model.config.training, threads=1)
