"""Train a speaker's MLPs, and compute the enrollment statistics that scoring needs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from speakerver.arrays import FloatArray, IntArray, QuantizedMatrix, normalize_l2
from speakerver.backends.mlp import compute_group_scores
from speakerver.enrollment.augmentation import assign_augmentations, generate_pseudo_impostors
from speakerver.enrollment.embeddings import compute_enrollment_embeddings
from speakerver.enrollment.sound_classes import measure_recurrence, sample_from_centroids
from speakerver.enrollment.training import FeatureVectors, TrainedGroup, extract_training_features, train_groups
from speakerver.features.quality import QualityMeasures, compute_inverse_duration, measure_quality
from speakerver.features.vad import Segment, Speech, select_evenly_spaced
from speakerver.models.config import EnrollmentConfig
from speakerver.models.ensemble import MLPEnsemble
from speakerver.models.model import Model
from speakerver.models.profile import Embeddings, Profile, SpeakerModel

MAX_SEGMENTS = 30  # about two minutes of speech; it bounds the training time per speaker

_SAMPLE_ROWS = 16


def train_speaker_model(
    model: Model, recordings: Sequence[Speech], previous: Profile | None = None, *, auto: bool = False
) -> tuple[SpeakerModel, list[TrainedGroup]]:
    """Train on `recordings` and the retained features of `previous`. Return the model and each group's training."""
    rng, config, front_end = np.random.default_rng(0), model.config, model.front_end
    first_index = previous.info.recordings if previous else 0
    indexed = [(index, segment) for index, speech in enumerate(recordings, first_index) for segment in speech.segments]
    indexed = [indexed[index] for index in select_evenly_spaced(len(indexed), MAX_SEGMENTS)]
    segments, seconds = [segment for _, segment in indexed], [speech.seconds for speech in recordings]
    previous_seconds = previous.info.speech_seconds if previous else 0.0
    previous_fraction = previous_seconds / (previous_seconds + sum(seconds)) if previous else 0.0

    groups = targets = _extract_target_vectors(model, indexed, first_index, rng)
    originals = list(map(front_end.extract, segments))
    shifted = [segments[i] for i in select_evenly_spaced(len(segments), config.max_shifted_segments or MAX_SEGMENTS)]
    pseudo_impostors = list(map(front_end.extract, generate_pseudo_impostors(shifted, config.voice_shifts)))
    impostor_groups = front_end.compute_groups(np.concatenate(pseudo_impostors)) if pseudo_impostors else []
    if previous:
        pairs = zip(_restore_retained_vectors(model, previous, rng), targets, strict=True)
        groups = [_mix_vectors(old, new, previous_fraction, config, rng) for old, new in pairs]
    trained = train_groups(model, groups, impostor_groups, auto=auto)

    ensembles = tuple(MLPEnsemble.from_networks([result.network for result in group.results]) for group in trained)
    samples = (np.resize(group.rows, (_SAMPLE_ROWS, group.rows.shape[1])) for group in groups)
    impostor_scores, pretrained_embeddings = np.zeros(0), None
    if impostor_groups:
        impostor_scores = compute_group_scores(config, [ensembles], impostor_groups)[0]
    if model.encoder:
        pretrained_embeddings = compute_enrollment_embeddings(model.encoder, segments, augment=model.is_outdated)
    speaker_model = SpeakerModel(
        ensembles=ensembles,
        sample_vectors=tuple(map(QuantizedMatrix.quantize, samples)),
        quality=QualityMeasures(*np.average(list(map(measure_quality, recordings)), 0, seconds)),
        phonetic_diversity=_measure_phonetic_diversity(model, np.concatenate(originals), previous),
        pseudo_impostor_scores=impostor_scores,
        pitch=_measure_pitch(recordings) if model.is_outdated else 0.0,
        pretrained_embeddings=pretrained_embeddings,
        front_end_embeddings=_average_embeddings(model, originals, targets, pseudo_impostors),
    )
    if previous:
        speaker_model = _merge_statistics(previous.speaker_model, speaker_model, previous_fraction)
    quality = speaker_model.quality._replace(inverse_duration=compute_inverse_duration(sum(seconds) + previous_seconds))
    return replace(speaker_model, quality=quality), trained


def _measure_pitch(recordings: Sequence[Speech]) -> float:
    from speakerver.released.pitch import estimate_median_pitch

    indices = select_evenly_spaced(len(recordings), MAX_SEGMENTS)
    return float(np.median([estimate_median_pitch(recordings[index]) for index in indices]))


def _average_embeddings(
    model: Model,
    originals: Sequence[FloatArray],
    targets: Sequence[FeatureVectors],
    pseudo_impostors: Sequence[FloatArray],
) -> Embeddings | None:
    """Return the means of the front end's embedding group. `pseudo_impostors` are alternately lower and higher."""
    if (index := model.config.embedding_group) is None or model.is_outdated:
        return None
    plain, lower, higher = (
        normalize_l2(model.front_end.compute_groups(np.concatenate(features))[index]).mean(0)
        for features in (originals, pseudo_impostors[::2], pseudo_impostors[1::2])
    )
    return Embeddings(plain, normalize_l2(targets[index].rows).mean(0), lower, higher)


def _merge_statistics(old: SpeakerModel, new: SpeakerModel, old_fraction: float) -> SpeakerModel:
    """Return `new` with each statistic replaced by its weighted mean with `old`, which has weight `old_fraction`."""

    def average_field(name: str) -> FloatArray:
        return old_fraction * np.array(getattr(old, name)) + (1 - old_fraction) * np.array(getattr(new, name))

    return replace(
        new,
        quality=QualityMeasures(*average_field("quality")),
        pseudo_impostor_scores=average_field("pseudo_impostor_scores"),
        pitch=float(average_field("pitch")),
        pretrained_embeddings=new.pretrained_embeddings and Embeddings(*average_field("pretrained_embeddings")),
        front_end_embeddings=new.front_end_embeddings and Embeddings(*average_field("front_end_embeddings")),
    )


def _measure_phonetic_diversity(model: Model, features: FloatArray, previous: Profile | None) -> float:
    """Return a value from 0 (one repeated word) to 1. It is 0 if `model` has no sound classes."""
    index = next((index for index, group in enumerate(model.config.groups) if group.class_count), None)
    if index is None:
        return 0.0
    frames, config = model.front_end.compute_groups(features)[index], model.config.sound_classes
    recurrence = measure_recurrence(frames, previous.retained.groups[index].means if previous else frames[:0], config)
    diversity = float(np.interp(recurrence, [config.varied_recurrence, config.monotonous_recurrence], [1, 0]))
    # Added speech cannot reduce the recurrence, and a lower diversity gives stricter scores.
    return min(diversity, previous.speaker_model.phonetic_diversity) if previous else diversity


def _extract_target_vectors(
    model: Model, segments: Sequence[tuple[int, Segment]], previous_count: int, rng: np.random.Generator
) -> list[FeatureVectors]:
    """Return each group's augmented and shuffled vectors. `segments` are (recording index, segment) pairs.

    The `previous_count` recordings in the profile count toward the limit on augmentations, so that speech is
    augmented alike whether it is added or enrolled at once.
    """
    config, total_count = model.config, previous_count + len(segments)
    augmentations = assign_augmentations(config.augmentations, total_count, config.max_augmented_segments)
    rows = [
        extract_training_features(model.front_end.extract, [segment], names, rng)
        for (_, segment), names in zip(segments, augmentations[previous_count:], strict=True)
    ]
    sources = np.repeat([recording_index for recording_index, _ in segments], [len(part) for part in rows])
    indices = rng.permutation(len(sources))[: config.max_vectors]
    features, sources = np.concatenate(rows)[indices], sources[indices]
    groups = zip(model.front_end.compute_groups(features), model.front_end.get_group_indices(features), strict=True)
    return [FeatureVectors(vectors, sources[members]) for vectors, members in groups]


def _restore_retained_vectors(model: Model, previous: Profile, rng: np.random.Generator) -> Iterator[FeatureVectors]:
    for group, retained in zip(model.config.groups, previous.retained.groups, strict=True):
        rows = (
            sample_from_centroids(retained, model.front_end.vector_norm, rng) if group.class_count else retained.means
        )
        yield FeatureVectors(rows, np.repeat(retained.sources, retained.counts))


def _mix_vectors(
    old: FeatureVectors, new: FeatureVectors, old_fraction: float, config: EnrollmentConfig, rng: np.random.Generator
) -> FeatureVectors:
    """Return vectors of which `old_fraction` are from `old`, oversampled if necessary.

    The count is what one enrollment of all the speech would give, since more vectors raise impostors' scores too.
    """
    old_count, new_count = len(old.rows), len(new.rows)
    total = np.clip(new_count / (1 - old_fraction), min(old_count, config.retained_vectors), config.max_vectors)
    old_indices = _draw_indices(old_count, old_fraction * total, rng)
    new_indices = _draw_indices(new_count, (1 - old_fraction) * total, rng)
    indices = rng.permutation(np.append(old_indices, old_count + new_indices))
    return FeatureVectors(
        np.concatenate([old.rows, new.rows])[indices], np.concatenate([old.sources, new.sources])[indices]
    )


def _draw_indices(count: int, size: float, rng: np.random.Generator) -> IntArray:
    """Return `int(size) + 1` random indices below `count`, repeating none until all have been used."""
    return np.resize(rng.permutation(count), int(size) + 1) if count else np.zeros(0, int)
