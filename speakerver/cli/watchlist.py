"""The `watchlist` commands."""

from pathlib import Path

import click

import speakerver
from speakerver.cli import options
from speakerver.cli.enroll import collect_results, exit_with_results
from speakerver.cli.outcome import report_outcome


@click.group()
def watchlist() -> None:
    """Manage the voices of known fraudsters.

    A voice that matches an entry is rejected, whichever speaker it claims to be. Add entries with:

    \b
      speakerver enroll --watchlist LIST --speaker NAME RECORDING...
    """


@watchlist.command("list")
@click.argument("watchlist_name", metavar="[LIST]", required=False)
@options.store_option
@options.json_option
def list_entries(watchlist_name: str | None, store: str | None, as_json: bool) -> None:
    """List the entries of one watchlist, or of all."""
    from speakerver.operations.model_selection import find_outdated_models

    with speakerver.Verifier(store) as verifier:
        infos, outdated = verifier.list_watchlist_entries(watchlist_name), find_outdated_models(verifier.store)
    if as_json:
        options.print_json([vars(info) | {"needs_upgrade": info.model_hash in outdated} for info in infos])
        return
    rows = []
    for info in infos:
        model = info.model + ", outdated: see 'speakerver watchlist upgrade'" * (info.model_hash in outdated)
        rows.append([info.watchlist or "", info.name, f"{info.speech_seconds:.1f} s", info.updated[:10], model])
    _print_table(["watchlist", "entry", "speech", "updated", "model"], rows, f"No such entry is in {verifier.store}")


@watchlist.command("delete")
@click.argument("watchlist_name", metavar="LIST")
@click.argument("name")
@options.store_option
@options.json_option
def delete_entry(watchlist_name: str, name: str, store: str | None, as_json: bool) -> None:
    """Erase the entry NAME of a watchlist."""
    with speakerver.Verifier(store) as verifier:
        verifier.delete(name, watchlist=watchlist_name)
    text = f"deleted {name} from the watchlist {watchlist_name}"
    report_outcome({"watchlist": watchlist_name, "deleted": [name]}, text, as_json)


@watchlist.command("hits")
@click.option("--limit", type=click.IntRange(1, 1 << 31), default=100, show_default=True, help="The number of hits.")
@options.store_option
@options.json_option
def list_hits(limit: int, store: str | None, as_json: bool) -> None:
    """List the service's requests that matched an entry, newest first."""
    from speakerver.store import watchlist_hits
    from speakerver.store.profiles import Store

    with Store(store, required=True) as open_store:
        hits = watchlist_hits.list_hits(open_store, limit)
    if as_json:
        options.print_json(hits)
        return
    rows = []
    for hit in hits:
        speaker = hit.speaker or ("(deleted)" if hit.speaker_id else "(identification)")
        entry = hit.watchlist or "", hit.entry or "(deleted)"
        rows.append([hit.time, *entry, speaker, f"{hit.score:.2f}", f"{hit.threshold:.2f}", hit.key_name or ""])
    columns = ["time", "watchlist", "entry", "claimed speaker", "score", "threshold", "key"]
    _print_table(columns, rows, f"The audit log of {open_store} has no watchlist hit")


@watchlist.command("upgrade")
@click.argument("watchlist_name", metavar="LIST")
@click.argument("directory", type=options.PATH)
@options.force_option
@options.add_model_options
@options.channel_option
@options.store_option
@options.json_option
def upgrade_entries(
    watchlist_name: str,
    directory: Path,
    force: bool,
    model: str | None,
    encoder: str | None,
    channel: int | None,
    store: str | None,
    as_json: bool,
) -> None:
    """Re-enroll a watchlist's entries on another model, as 'upgrade' does for speakers."""
    from speakerver.datasets.speakers import find_speakers
    from speakerver.operations.upgrade import upgrade_speakers

    entries = find_speakers(directory)
    with speakerver.Verifier(store) as verifier:
        pending_results = upgrade_speakers(
            verifier.store, entries, model, encoder, force=force, channel=channel, watchlist=watchlist_name
        )
        results = collect_results(pending_results, len(entries), quiet=as_json, skipped_message="already on this model")
    exit_with_results(results, as_json=as_json)


def _print_table(columns: list[str], rows: list[list[str]], empty_message: str) -> None:
    if not rows:
        click.echo(empty_message)
        return
    widths = [max(map(len, cells)) for cells in zip(columns, *rows, strict=True)]
    for row in [columns, *rows]:
        click.echo("  ".join(map(str.ljust, row, widths, strict=True)).rstrip())
