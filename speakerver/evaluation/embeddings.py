"""Compute the embeddings of many recordings, and write them in NumPy or Kaldi format."""

import os
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from speakerver import output, parallel
from speakerver.arrays import FloatArray
from speakerver.audio.clip import Clip
from speakerver.audio.waveform import DecodeOptions
from speakerver.datasets import kaldi
from speakerver.datasets.directories import find_recordings
from speakerver.datasets.manifest import read_manifest
from speakerver.errors import AudioError, InputError
from speakerver.models.model import Model
from speakerver.operations.embedding import check_has_embedding, embed_waveform

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".json", ".jsonl")
# By output suffix: the suffix of the index file, and the pattern that identifies an existing one as replaceable.
_INDEX_FORMATS = {
    ".npy": (".ids", output.TEXT),
    ".ark": (".scp", output.FileType("an archive's index", rb"\S+ [^\n]+\.ark:\d+\n")),
}


@dataclass
class EmbeddingFiles:
    """The result of `write_embeddings`. `left_out` gives the reason for each ID that has no embedding."""

    out: str
    index: str
    model: str
    model_hash: str
    embeddings: int = 0
    dimensions: int = 0
    left_out: dict[str, str] = field(default_factory=dict)


def write_embeddings(
    model: Model,
    sources: Sequence[Path],
    output_file: Path,
    *,
    channel: int | None = None,
    scheduler: str | None = None,
) -> EmbeddingFiles:
    """Write `output_file`: a .npy matrix with its row IDs in a .ids file, or a Kaldi .ark with its .scp."""
    check_has_embedding(model)
    if output_file.suffix not in _INDEX_FORMATS:
        raise InputError(f"{output_file} must end in .npy, or in .ark for a Kaldi archive")
    clips = _find_clips_by_id(sources)
    if invalid_id := next(filter(re.compile(r"\s" if output_file.suffix == ".ark" else r"[\r\n]").search, clips), None):
        raise InputError(
            f"an id in a {output_file.suffix} file cannot be {invalid_id!r}; rename it, or list it in a wav.scp"
        )
    index_suffix, index_kind = _INDEX_FORMATS[output_file.suffix]
    index = output_file.with_suffix(index_suffix)
    summary = EmbeddingFiles(str(output_file), str(index), model.name, model.hash)

    def generate_vectors() -> Iterator[tuple[str, FloatArray]]:
        results = parallel.map_items(
            _embed_clip, (model, DecodeOptions(channel=channel)), clips.values(), scheduler=scheduler
        )
        for name, result in zip(clips, results, strict=True):
            if isinstance(result, str):
                summary.left_out[name] = result
            else:
                summary.embeddings, summary.dimensions = summary.embeddings + 1, len(result)
                yield name, result.astype("<f4")
        if not summary.embeddings:
            raise AudioError("{}: {}".format(*next(iter(summary.left_out.items()))))

    with (
        output.write_atomically(index, index_kind, inputs=sources) as temporary_index,
        output.write_atomically(output_file, output.EMBEDDINGS, inputs=sources) as temporary_file,
    ):
        lines = (
            _write_archive(temporary_file, output_file, generate_vectors())
            if output_file.suffix == ".ark"
            else _write_matrix(temporary_file, generate_vectors())
        )
        temporary_index.write_text("\n".join([*lines, ""]), encoding="utf-8", errors="surrogateescape", newline="\n")
    return summary


def _find_clips_by_id(sources: Sequence[Path]) -> dict[str, Clip]:
    """Return clips by ID: a Kaldi utterance ID, a path relative to its manifest, or the path as given in `sources`."""
    clips: dict[str, Clip] = {}
    for source in sources:
        if kaldi.is_data_directory(source):
            source_clips = kaldi.read_utterances(source)
        elif source.suffix.lower() in _MANIFEST_SUFFIXES:
            manifest_clips = (entry.clip for entry in read_manifest(source))
            source_clips = {
                str(replace(clip, path=Path(os.path.relpath(clip.path, source.parent)))): clip
                for clip in manifest_clips
            }
        else:
            source_clips = {
                str(source / clip.path.relative_to(source.absolute())): clip for clip in find_recordings(source)
            }
        for name, clip in source_clips.items():
            if clips.setdefault(name, clip) != clip:
                raise InputError(f"two recordings have the id {name!r}")
    if not clips:
        raise InputError(f"no recordings in {sources[0]}")
    return clips


def _embed_clip(shared: tuple[Model, DecodeOptions], clip: Clip) -> FloatArray | str:
    model, options = shared
    return embed_waveform(model, options.load(clip))


def _write_matrix(file: Path, vectors: Iterable[tuple[str, FloatArray]]) -> list[str]:
    rows = dict(vectors)
    np.save(file, np.stack(list(rows.values())))
    return list(rows)


def _write_archive(file: Path, final_path: Path, vectors: Iterable[tuple[str, FloatArray]]) -> list[str]:
    """Write Kaldi binary float vectors. Returns the .scp lines, which give byte offsets into `final_path`."""
    lines = []
    with file.open("wb") as archive:
        for name, vector in vectors:
            archive.write(os.fsencode(name) + b" ")
            lines.append(f"{name} {final_path.absolute()}:{archive.tell()}")
            archive.write(b"\0BFV \4" + struct.pack("<i", len(vector)) + vector.tobytes())
    return lines
