"""The `embed` command."""

from pathlib import Path

import click

from speakerver.cli import options


@click.command()
@click.argument("paths", nargs=-1, required=True, type=options.PATH)
@click.option(
    "--out",
    "output_file",
    type=options.PATH,
    required=True,
    help="FILE.npy, with ids in FILE.ids; or FILE.ark, with .scp.",
)
@options.add_model_options
@options.channel_option
@options.scheduler_option
@options.store_option
@options.json_option
def embed(
    paths: tuple[Path, ...],
    output_file: Path,
    model: str | None,
    encoder: str | None,
    channel: int | None,
    scheduler: str | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Write a speaker embedding for each recording.

    PATHS are recordings, directories, Kaldi data directories or manifests. The model is --model, or else the
    store's, or else the default model.
    """
    from speakerver.evaluation.embeddings import write_embeddings
    from speakerver.operations.model_selection import find_model
    from speakerver.verifier import Verifier

    with Verifier(store) as verifier:
        selected_model = find_model(verifier.store, model, encoder) or verifier.model
    written = write_embeddings(selected_model, paths, output_file, channel=channel, scheduler=scheduler)
    for name, reason in written.left_out.items():
        click.echo(f"left out {name}: {reason}", err=True)
    if as_json:
        options.print_json(written)
    else:
        size = f"{written.embeddings:,} × {written.dimensions}"
        click.echo(
            f"Wrote {size} embeddings by the model {selected_model} to {output_file}, and their ids to {written.index}",
            err=True,
        )
