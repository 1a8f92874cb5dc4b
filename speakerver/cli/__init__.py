"""The command line: parse, call the API, print."""

import atexit
import gc
import os
import sys
from importlib import import_module
from typing import Any

import click

from speakerver.cli.options import format_flags
from speakerver.errors import SpeakerverError

EXIT_ERROR = 2
EXIT_INTERRUPTED = 130

# Each command's module is imported only when it is used.
_COMMANDS = {
    "demo": "demo:run_demo",
    "enroll": "enroll:enroll",
    "upgrade": "upgrade:upgrade",
    "verify": "verify:verify",
    "identify": "verify:identify",
    "list": "speakers:list_speakers",
    "show": "speakers:show_speaker",
    "delete": "speakers:delete_speaker",
    "opt-out": "speakers:opt_out_speaker",
    "watchlist": "watchlist:watchlist",
    "export": "speakers:export_profiles",
    "import": "speakers:import_profiles",
    "backup": "maintain:back_up_store",
    "restore": "maintain:restore_store",
    "check": "maintain:check_store",
    "encrypt": "maintain:encrypt_store",
    "prune": "maintain:prune_store",
    "score": "score:score",
    "eer": "eer:eer",
    "evaluate": "evaluate:evaluate",
    "embed": "embed:embed",
    "fetch": "fetch:fetch",
    "calibrate": "calibrate:calibrate",
    "adapt": "adapt:adapt",
    "serve": "serve:serve",
    "audit": "audit:print_audit_log",
    "keys": "serve:keys",
    "experiments": "experiments:experiments",
}


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        module, command = _COMMANDS[cmd_name].split(":")
        return getattr(import_module(f"{__name__}.{module}"), command)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command. Errors exit with `EXIT_ERROR`, since exit status 1 means "reject"."""
        try:
            return super().invoke(ctx)
        except click.ClickException, click.exceptions.Exit, click.Abort, BrokenPipeError:
            raise
        except KeyboardInterrupt:
            ctx.exit(EXIT_INTERRUPTED)
        except SpeakerverError as error:
            message = format_flags(str(error))
        except OSError as error:
            message = f"{error.filename}: {error.strerror}" if error.filename else str(error)
        except MemoryError:
            message = "out of memory"
        except Exception:
            sys.excepthook(*sys.exc_info())
            message = "internal error; this is a bug in speakerver"
        click.echo(f"error: {message}", err=True)
        raise SystemExit(EXIT_ERROR)


@click.group("speakerver", cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="speakerver")
def cli() -> None:
    """Offline speaker verification for spoken digits. Start with: speakerver demo"""


def main() -> None:
    # Recordings and speakers are already processed in parallel; a BLAS thread pool would only slow startup.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Garbage collection during imports and at exit frees nothing useful, but took 20% of the time of `verify`.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    cli(prog_name="speakerver")
