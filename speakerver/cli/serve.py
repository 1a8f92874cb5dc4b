"""The `serve` and `keys` commands."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from speakerver.cli.options import PATH, add_model_options, far_option, json_option, print_json, store_option
from speakerver.errors import InputError, SpeakerverError, StoreError
from speakerver.service.policy import Policy

if TYPE_CHECKING:
    from speakerver.store.keys import Role
    from speakerver.store.profiles import Store

create_option = click.option("--create", is_flag=True, help="Create the specified store if it does not exist.")


@click.command(context_settings={"show_default": True})
@click.option("--host", default="127.0.0.1", help="The address to listen on; 0.0.0.0 in a container.")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, help="0 selects a free port.")
@click.option("--root-path", default="", metavar="/PREFIX", help="The path prefix that a reverse proxy strips.")
@click.option(
    "--workers", type=click.IntRange(1, 64), default=min(os.cpu_count() or 1, 4), help="Number of scoring processes."
)
@far_option
@click.option(
    "--challenge-digits", type=click.IntRange(4, 12), default=Policy.challenge_digits, help="Digits in a challenge."
)
@click.option(
    "--challenge-seconds",
    type=click.IntRange(1, 3600),
    default=Policy.challenge_seconds,
    help="Lifetime of a challenge.",
)
@click.option("--require-challenge", is_flag=True, help="Refuse every verification without a challenge.")
@click.option(
    "--allow-replay", is_flag=True, help="Accept recordings that were enrolled or accepted before; for tests."
)
@click.option(
    "--max-failures", type=click.IntRange(1, 10**9), default=Policy.max_failures, help="Rejections that lock a speaker."
)
@click.option(
    "--lock-seconds",
    type=click.IntRange(1, 10**9),
    default=Policy.lock_seconds,
    help="Duration of the first lockout; each later one doubles.",
)
@click.option(
    "--max-key-failures",
    type=click.IntRange(1, 10**9),
    help="Failures, or unknown names, that suspend a verify key. Default: enough to lock 10 speakers, or 2% of them.",
)
@click.option(
    "--audiosocket-port",
    type=click.IntRange(0, 65535),
    help="Accept Asterisk AudioSocket calls on this port of --host. They are unencrypted: use a private network.",
)
@click.option("--twilio-url", metavar="wss://HOST/twilio", help="Accept Twilio Media Streams at this public URL.")
@click.option("--twilio-token-file", type=PATH, help="Contains Twilio's auth token. Default: $TWILIO_AUTH_TOKEN.")
@click.option("--callback-url", metavar="URL", help="Post the signed result of every call to this URL.")
@click.option(
    "--callback-secret-file", type=PATH, help="Contains the signing secret. Default: $SPEAKERVER_CALLBACK_SECRET."
)
@click.option(
    "--new-keys", is_flag=True, help="Revoke all keys, also for a running service, print two new ones and exit."
)
@create_option
@add_model_options
@store_option
@json_option
def serve(
    host: str,
    port: int,
    root_path: str,
    workers: int,
    audiosocket_port: int | None,
    twilio_url: str | None,
    twilio_token_file: Path | None,
    callback_url: str | None,
    callback_secret_file: Path | None,
    new_keys: bool,
    create: bool,
    model: str | None,
    encoder: str | None,
    store: str | None,
    as_json: bool,
    **policy_options: Any,
) -> None:
    """Run the HTTP service and its browser page.

    Each option can also come from the environment: --root-path is SPEAKERVER_SERVE_ROOT_PATH, and so on.
    """
    if new_keys:
        with _open_store(store, create) as opened_store:
            _print_fields(_to_key_fields(opened_store.keys.create_role_keys(replace=True)), as_json)
        return

    try:
        from speakerver.service.app import create_app, create_listener, create_server
        from speakerver.service.connections import ConnectionLimits
        from speakerver.service.runtime import VerificationService
        from speakerver.service.telephony.config import TelephonyConfig, read_callback_config, read_twilio_config
    except ModuleNotFoundError as error:
        message = f"the service needs {error.name}: install speakerver with its extra, as in pip install '.[serve]'"
        raise SpeakerverError(message) from error

    from speakerver.operations.model_selection import find_model

    twilio = read_twilio_config(twilio_url, twilio_token_file)
    callback = read_callback_config(callback_url, callback_secret_file)
    with ExitStack() as stack:
        listener, audiosocket_listener = stack.enter_context(create_listener(host, port)), None
        if audiosocket_port is not None:
            audiosocket_listener = stack.enter_context(create_listener(host, audiosocket_port, "audiosocket_port"))
        opened_store = stack.enter_context(_open_store(store, create))
        service = VerificationService(
            store, find_model(opened_store, model, encoder), Policy(**policy_options), workers
        )
        opened_store.state.ensure_database()
        url_host = f"[{host}]" if ":" in host else host
        url = f"http://{url_host}:{listener.getsockname()[1]}"
        is_terminal = sys.stdout.isatty()
        keys_file = None if is_terminal else _create_keys_file(opened_store)

        def print_startup_info() -> None:
            # The keys are created only after a successful start, because they cannot be shown later.
            created_keys = opened_store.keys.create_role_keys() if is_terminal else {}
            opened_store.close()
            fields = {"url": url, "openapi": f"{url}/docs"}
            if audiosocket_listener:
                fields["audiosocket"] = f"{url_host}:{audiosocket_listener.getsockname()[1]}"
            if twilio:
                fields["twilio"] = twilio.url
            fields |= _to_key_fields(created_keys)
            hint = (
                "The keys are shown only this once." if created_keys else "'speakerver keys add' creates another key."
            )
            if keys_file:
                fields["keys_file"], hint = keys_file, "Copy the keys from the keys file, then delete it."
            _print_fields(fields, as_json)
            if not as_json:
                click.echo(f"Serving; Ctrl-C stops. {hint}")

        limits = ConnectionLimits.from_policy(service.policy, workers)
        root_path = f"/{root_path.strip('/')}".rstrip("/")
        app = create_app(service, print_startup_info, TelephonyConfig(audiosocket_listener, twilio, callback))
        create_server(app, root_path, limits=limits, on_shutdown=service.begin_shutdown).run([listener])


# Not SPEAKERVER_PORT, which Kubernetes sets for a service of that name.
for _option in serve.params:
    if _option.name != "new_keys":
        _option.envvar = "SPEAKERVER_SERVE" + _option.opts[0][1:].replace("-", "_").upper()


@click.group()
def keys() -> None:
    """Manage the service's API keys. Changes apply to running services immediately."""


@keys.command("add")
@click.argument("name")
@click.option("--role", type=click.Choice(["verify", "admin"]), default="verify", show_default=True)
@create_option
@store_option
@json_option
def add_key(name: str, role: Role, create: bool, store: str | None, as_json: bool) -> None:
    """Create a key and print it. It cannot be shown again."""
    with _open_store(store, create) as opened_store:
        key = opened_store.keys.create_key(name, role)
    if as_json:
        print_json({"name": name, "role": role, "key": key})
    else:
        click.echo(key)


@keys.command("list")
@store_option
@json_option
def list_keys(store: str | None, as_json: bool) -> None:
    """List the keys' names and roles."""
    from speakerver.store.profiles import Store

    with Store(store) as opened_store:
        all_keys = opened_store.keys.list_keys()
    if as_json:
        print_json(all_keys)
    else:
        click.echo(
            "\n".join(f"{key.role:6}  {key.created[:10]}  {key.name}" for key in all_keys)
            or f"No keys in {opened_store}"
        )


@keys.command("revoke")
@click.argument("name")
@store_option
@json_option
def revoke_key(name: str, store: str | None, as_json: bool) -> None:
    """Revoke a key."""
    from speakerver.store.profiles import Store

    with Store(store) as opened_store:
        opened_store.keys.revoke_key(name)
    if as_json:
        print_json({"revoked": name})
    else:
        click.echo(f"revoked {name}")


@contextmanager
def _open_store(address: str | None, create: bool) -> Iterator[Store]:
    """Yield the store. An explicit `address` is created only with `create`, so that a typo starts no empty service."""
    from speakerver.store.profiles import Store

    with Store(address) as store:
        if not (create or store.read_header()) and (address or os.environ.get("SPEAKERVER_STORE")):
            raise StoreError(f"{store}: there is no such store; use `create` to create it")
        store.ensure_tables()
        yield store


def _create_keys_file(store: Store) -> str | None:
    """If `store` has no keys, create two, write them to a new owner-only file, and log and return its path.

    The keys are committed only after the file is on disk.
    """
    import platformdirs

    from speakerver.service.telemetry import log_event

    directory = store.path.parent if store.path else platformdirs.user_data_path("speakerver")
    with store.state.database.open_transaction():
        if not (created_keys := store.keys.create_role_keys()):
            return None
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, path = tempfile.mkstemp(prefix="speakerver-keys-", suffix=".json", dir=directory)
            with os.fdopen(descriptor, "w") as file:
                print(json.dumps(_to_key_fields(created_keys)), file=file, flush=True)
                os.fsync(descriptor)
        except OSError as error:
            raise InputError(
                f"cannot write the first keys into {directory}: {error.strerror}; "
                "create one with: speakerver keys add NAME --role admin"
            ) from error
    log_event("keys-created", keys_file=path)
    return path


def _to_key_fields(created_keys: dict[Role, str]) -> dict[str, str]:
    return {f"{role}_key": key for role, key in created_keys.items()}


def _print_fields(fields: dict[str, str], as_json: bool) -> None:
    if as_json:
        print_json(fields)
    else:
        click.echo("\n".join(f"{name.replace('_', ' '):<11} {value}" for name, value in fields.items()))
