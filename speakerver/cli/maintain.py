"""Store maintenance commands: backup, restore, check, encrypt and prune."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import click

from speakerver.cli import EXIT_ERROR
from speakerver.cli.options import PATH, json_option, store_option
from speakerver.cli.outcome import report_outcome
from speakerver.errors import InputError

if TYPE_CHECKING:
    from speakerver.store.restore import RestoreReport

_DAY_COUNT = click.IntRange(1, 10**6)


@click.command("backup")
@click.option("--out", required=True, type=PATH, help="The new file to write.")
@store_option
@json_option
def back_up_store(out: Path, store: str | None, as_json: bool) -> None:
    """Copy profiles, models, keys and the audit log to a file.

    A service may be running. The file is itself a store.
    """
    from speakerver.store import transfer
    from speakerver.store.profiles import Store

    with Store(store, required=True) as open_store:
        count = transfer.create_backup(open_store, out)
    report_outcome({"out": str(out), "profiles": count}, f"backed up {_format_count(count)} to {out}", as_json)


@click.command("restore")
@click.argument("file", type=PATH)
@click.option("--replace", is_flag=True, help="Discard the store's profiles, keys and audit log.")
@click.option("--backup-key", type=PATH, help="The backup's key file, if it is not $SPEAKERVER_KEY_FILE.")
@store_option
@json_option
def restore_store(file: Path, replace: bool, backup_key: Path | None, store: str | None, as_json: bool) -> None:
    """Load a backup into an empty store, SQLite or PostgreSQL.

    Speakers that the store has deleted and keys that it has revoked are not restored.
    """
    from speakerver.store import transfer
    from speakerver.store.profiles import Store

    with Store(store) as open_store:
        report = transfer.restore_backup(open_store, file, replace=replace, backup_key_file=backup_key)
    lines = [
        *_describe_changes(report, list_added=replace),
        f"restored {_format_count(report.profiles)} to {open_store}",
    ]
    report_outcome({"store": str(open_store), **asdict(report)}, "\n".join(lines), as_json, faults=report.faults)


@click.command("check")
@store_option
@json_option
def check_store(store: str | None, as_json: bool) -> None:
    """Verify the checksums of all models and profiles."""
    from speakerver.store import maintenance
    from speakerver.store.profiles import Store

    with Store(store, required=True) as open_store:
        count, faults = maintenance.check_store(open_store)
    summary = f"{_format_count(count)}, {len(faults) or 'none'} damaged"
    report_outcome({"profiles": count, "faults": faults}, "\n".join([*faults, summary]), as_json)
    if faults:
        raise SystemExit(EXIT_ERROR)


@click.command("encrypt")
@click.option("--new-key", type=PATH, help="The new key file. Default: $SPEAKERVER_KEY_FILE.")
@store_option
@json_option
def encrypt_store(new_key: Path | None, store: str | None, as_json: bool) -> None:
    """Encrypt a store, or change its key.

    A key file contains 64 hexadecimal digits; generate one with 'openssl rand -hex 32'. The current key, if any,
    is read from $SPEAKERVER_KEY_FILE. Without its key, nothing in the store can be recovered.
    """
    from speakerver.store import maintenance
    from speakerver.store.codec import KEY_VARIABLE, get_default_key_file
    from speakerver.store.profiles import Store

    key_file = new_key or get_default_key_file()
    if key_file is None:
        raise InputError(f"set {KEY_VARIABLE} or --new-key to a key file; generate one with: openssl rand -hex 32")
    with Store(store, required=True, allow_unencrypted=True) as open_store:
        report = maintenance.encrypt_store(open_store, key_file)
    line = (
        f"{open_store} {'is now' if report.changed else 'was already'} encrypted; use it with {KEY_VARIABLE}={key_file}"
    )
    report_outcome(
        {"store": str(open_store), **asdict(report)}, line, as_json, faults=report.faults, warning=report.warning
    )


@click.command("prune")
@click.option("--unused-days", type=_DAY_COUNT, help="Select profiles not enrolled or accepted for this many days.")
@click.option("--audit-days", type=_DAY_COUNT, help="Select audit rows older than this many days.")
@click.option("--yes", is_flag=True, help="Remove the selection instead of listing it.")
@store_option
@json_option
def prune_store(unused_days: int | None, audit_days: int | None, yes: bool, store: str | None, as_json: bool) -> None:
    """List or remove unused profiles and old audit rows."""
    from speakerver.store import maintenance
    from speakerver.store.profiles import Store

    if unused_days is None and audit_days is None:
        raise InputError("give --unused-days, --audit-days or both")
    with Store(store, required=True) as open_store:
        report = maintenance.prune_store(open_store, unused_days=unused_days, audit_days=audit_days, remove=yes)
    summary = f"{_format_count(len(report.profiles))} and {_format_count(report.audit_rows, 'audit row')}"
    lines = [f"last used {profile.last_used}  {profile.name}" for profile in report.profiles]
    lines.append(f"removed {summary}" if yes else f"{summary} would be removed; add --yes to remove them")
    report_outcome(report, "\n".join(lines), as_json, faults=report.faults)


def _format_count(count: int, noun: str = "profile") -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _describe_changes(report: RestoreReport, *, list_added: bool) -> list[str]:
    groups = {
        "speaker added": report.added if list_added else [],
        "speaker removed": report.removed,
        "speaker reverted": report.reverted,
        "speaker stays deleted": report.still_deleted,
        "key added": report.keys.added,
        "key removed": report.keys.removed,
        "key stays revoked": report.keys.still_revoked,
    }
    return [f"{change}: {name}" for change, names in groups.items() for name in names]
