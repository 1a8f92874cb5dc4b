"""The `upgrade` command."""

from pathlib import Path

import click

from speakerver.cli import options
from speakerver.cli.enroll import collect_results, exit_with_results


@click.command()
@click.argument("directory", type=options.PATH)
@options.force_option
@options.add_model_options
@options.name_pattern_option
@options.channel_option
@options.store_option
@options.json_option
def upgrade(
    directory: Path,
    force: bool,
    model: str | None,
    encoder: str | None,
    name_pattern: str | None,
    channel: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Re-enroll speakers on another model.

    DIRECTORY has their recordings, as for 'enroll', which must verify against the old profiles. Ids, digits, locks
    and audit history are kept. The model is --model, or else the current version of the store's model ('large' if an
    earlier release created the store without --model). It also becomes the model of new enrollments. Run the command
    again to resume. Exit statuses are those of 'enroll'.
    """
    from speakerver.datasets.speakers import find_speakers
    from speakerver.operations.upgrade import upgrade_speakers
    from speakerver.verifier import Verifier

    speakers = find_speakers(directory, name_pattern=name_pattern)
    with Verifier(store) as verifier:
        pending_results = upgrade_speakers(verifier.store, speakers, model, encoder, force=force, channel=channel)
        results = collect_results(
            pending_results, len(speakers), quiet=as_json, skipped_message="already on this model"
        )
        if not as_json and (current := verifier.store.get_enrollment_model()):
            remaining_count = sum(info.model_hash != current.hash for info in verifier.speakers())
            click.echo(
                f"The store's model is {current}."
                + f" {remaining_count} still on another: see 'list'." * bool(remaining_count)
            )
    exit_with_results(results, as_json=as_json)
