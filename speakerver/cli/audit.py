"""The command that prints the service's audit log."""

from typing import TYPE_CHECKING, Any

import click

from speakerver.cli.options import json_option, print_json, store_option

if TYPE_CHECKING:
    from speakerver.operations.audit import AuditEntry

_HEADER = ("number", "time (UTC)", "speaker", "action", "outcome", "key", "reason")


@click.command("audit")
@click.argument("name", required=False)
@click.option("--outcome", help="accept, reject, no-decision, refused, repeated or done.")
@click.option("--action", help="Such as verify, challenge, identify, enroll, unlock or delete.")
@click.option("--code", help="Such as voice-mismatch, wrong-digits, watchlist-match or locked.")
@click.option("--key-name", metavar="NAME", help="Only requests with this API key.")
@click.option("--since", metavar="TIME", help="Only from this time on. ISO 8601; UTC if it has no offset.")
@click.option("--until", metavar="TIME", help="Only before this time.")
@click.option("--limit", default=100, show_default=True, help="The maximum number of entries.")
@click.option("--before", type=int, metavar="NUMBER", help="Only entries with a lower number: the next page.")
@store_option
@json_option
def print_audit_log(name: str | None, limit: int, store: str | None, as_json: bool, **filters: Any) -> None:
    """Print the service's decisions and changes, newest first.

    With NAME, only that speaker's. The log has the requests to 'speakerver serve', not local commands such as 'verify'.
    """
    from speakerver.operations.audit import list_audit_entries
    from speakerver.store.profiles import Store

    with Store(store, required=True) as open_store:
        entries = list_audit_entries(open_store, name, limit=limit, **filters)
    if as_json:
        print_json(entries)
    elif not entries:
        click.echo(f"No audit entry matches in {open_store}")
    else:
        rows = [_HEADER, *map(_format_entry, entries)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        click.echo("\n".join("  ".join(map(str.ljust, row, widths, strict=True)).rstrip() for row in rows))
    if len(entries) == limit:
        click.echo(f"there may be older entries: add --before {entries[-1].number}", err=True)


def _format_entry(entry: AuditEntry) -> tuple[str, ...]:
    reason = entry.description or ""
    if entry.score is not None and entry.threshold is not None:
        reason += f" (score {entry.score:.2f}, threshold {entry.threshold:.2f})"
    speaker = entry.speaker or ("(deleted)" if entry.speaker_id else "-")
    time = entry.time[:19].replace("T", " ")
    return str(entry.number), time, speaker, entry.action, entry.outcome, entry.key_name or entry.role, reason
