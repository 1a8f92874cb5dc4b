"""Commands that manage the enrolled speakers."""

import dataclasses
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import click

import speakerver
from speakerver.cli.options import PATH, allow_voice_only_option, json_option, print_json, store_option
from speakerver.cli.outcome import report_outcome
from speakerver.errors import InputError, PartialTransferError, UnknownSpeakerError

if TYPE_CHECKING:
    from speakerver.models.profile import SpeakerInfo
    from speakerver.verifier import Verifier


@click.command("list")
@store_option
@json_option
def list_speakers(store: str | None, as_json: bool) -> None:
    """List the enrolled speakers."""
    with speakerver.Verifier(store) as verifier:
        speakers = verifier.speakers()
        outdated = _find_outdated_models(verifier)
    if as_json:
        print_json([_build_json_fields(info, outdated) for info in speakers])
    elif not speakers:
        click.echo(f"No speaker is enrolled in {verifier.store}")
    else:
        width = max(len(info.name) for info in speakers)
        for info in speakers:
            speech, model = _describe_speech(info), _describe_model(info, outdated)
            click.echo(f"{info.name:{width}}  {speech:34}  {info.updated[:10]}  {model}")


@click.command("show")
@click.argument("name")
@store_option
@json_option
def show_speaker(name: str, store: str | None, as_json: bool) -> None:
    """Describe one speaker's profile."""
    with speakerver.Verifier(store) as verifier:
        if opt_out_time := verifier.find_opt_out(name):
            raise UnknownSpeakerError(f"{name!r} opted out on {opt_out_time[:10]}, and has no profile")
        info, outdated = verifier.show(name), _find_outdated_models(verifier)
    if as_json:
        print_json(_build_json_fields(info, outdated))
        return
    digits = f"lacks {' '.join(info.missing_digits)}" if info.missing_digits else "all ten digits"
    click.echo(f"name:        {info.name}\nspeech:      {_describe_speech(info)}\nrecordings:  {info.recordings}")
    click.echo(f"prompts:     {digits if info.prompted else 'not enrolled'}")
    click.echo(f"consent:     {f'{info.consent.time}, {info.consent.reference}' if info.consent else 'not recorded'}")
    click.echo(f"updated:     {info.updated}\nmodel:       {_describe_model(info, outdated)}")
    for shape, epochs, stop_reason in zip(info.networks, info.epochs, info.stopped, strict=True):
        click.echo(f"MLP:         {shape}, stopped at the {stop_reason.replace('-', ' ')} after {epochs} epochs")


@click.command("delete")
@click.argument("name")
@store_option
@json_option
def delete_speaker(name: str, store: str | None, as_json: bool) -> None:
    """Erase a speaker's profile."""
    with speakerver.Verifier(store) as verifier:
        verifier.delete(name)
    _report_speakers("deleted", [name], as_json)


@click.command("opt-out")
@click.argument("name")
@click.option("--lift", is_flag=True, help="Allow NAME to be enrolled again.")
@store_option
@json_option
def opt_out_speaker(name: str, lift: bool, store: str | None, as_json: bool) -> None:
    """Erase a speaker's profile, and block enrollment under NAME.

    Imports and restores also leave NAME out. Only a keyed hash of NAME is stored, so opt-outs cannot be listed.
    """
    with speakerver.Verifier(store) as verifier:
        if lift and not verifier.lift_opt_out(name):
            raise InputError(f"{name!r} has not opted out in {verifier.store}")
        is_erased = not lift and verifier.opt_out(name)
    effect = "the profile is erased" if is_erased else "no profile had this name"
    text = f"{name} can be enrolled again" if lift else f"{name} has opted out: {effect}, and enrollment is blocked"
    report_outcome({"speaker": name, "opted_out": not lift, "erased": is_erased}, text, as_json)


@click.command("export")
@click.argument("names", nargs=-1)
@click.option("--out", required=True, type=PATH, help="The new file to write.")
@store_option
@json_option
def export_profiles(names: tuple[str, ...], out: Path, store: str | None, as_json: bool) -> None:
    """Write the named profiles, or all, to a file."""
    with speakerver.Verifier(store) as verifier:
        _run_transfer("exported", lambda: verifier.export_profiles(out, names or None), as_json)


@click.command("import")
@click.argument("file", type=PATH)
@click.option("--replace", is_flag=True, help="Replace speakers who are already enrolled.")
@allow_voice_only_option
@store_option
@json_option
def import_profiles(file: Path, replace: bool, allow_voice_only: bool, store: str | None, as_json: bool) -> None:
    """Import the profiles of an exported file."""
    with speakerver.Verifier(store) as verifier:
        _run_transfer(
            "imported",
            lambda: verifier.import_profiles(file, replace=replace, allow_voice_only=allow_voice_only),
            as_json,
        )


def _build_json_fields(info: SpeakerInfo, outdated: set[str]) -> dict[str, object]:
    return {**dataclasses.asdict(info), "enough": info.enough, "needs_upgrade": info.model_hash in outdated}


def _find_outdated_models(verifier: Verifier) -> set[str]:
    from speakerver.operations.model_selection import find_outdated_models

    return find_outdated_models(verifier.store)


def _describe_model(info: SpeakerInfo, outdated: set[str]) -> str:
    advice = ", outdated: 'speakerver upgrade' gives fewer errors" if info.model_hash in outdated else ""
    return f"{info.model} ({info.model_hash[:12]}){advice}"


def _describe_speech(info: SpeakerInfo) -> str:
    return f"{info.speech_seconds:.1f} s of speech, {'enough' if info.enough else 'not enough'}"


def _run_transfer(action: str, transfer: Callable[[], list[str]], as_json: bool) -> None:
    try:
        _report_speakers(action, transfer(), as_json)
    except PartialTransferError as error:
        _report_speakers(action, error.names, as_json, error.faults)


def _report_speakers(action: str, names: list[str], as_json: bool, faults: Sequence[str] = ()) -> None:
    text = f"{action} {names[0] if len(names) == 1 else f'{len(names)} speakers'}"
    report_outcome({action: names} | ({"faults": list(faults)} if faults else {}), text, as_json, faults=faults)
