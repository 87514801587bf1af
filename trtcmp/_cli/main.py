"""The `trtcmp` command: its subcommands, and how failures become exit statuses."""

import os
import sys
import traceback

import typer

from trtcmp import __version__
from trtcmp._cli import commands
from trtcmp._cli.flags import with_flags
from trtcmp._core.console import quiet_libraries
from trtcmp._core.errors import UNWRITABLE, InputError, StageError, TrtcmpError
from trtcmp._inputs.commands import OPTIONS

app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name in OPTIONS:
    app.command(name)(with_flags(name, getattr(commands, name.replace("-", "_"))))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"trtcmp {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Build FP8 and INT8 TensorRT engines from a diffusion model, and judge them."""
    quiet_libraries()


def main() -> None:
    try:
        app()
    except Exception as error:  # an uncaught one would exit with 1, which means that a gate failed
        if os.environ.get("TRTCMP_DEBUG"):
            traceback.print_exc()
        failure = _explain(error)
        print(f"error: {failure}", file=sys.stderr)
        sys.exit(failure.exit_status)


def _explain(error: Exception) -> TrtcmpError:
    if isinstance(error, TrtcmpError):
        return error
    if isinstance(error, OSError) and error.errno in UNWRITABLE:
        return InputError(str(error))
    return StageError(f"{type(error).__name__}: {error}\nSet TRTCMP_DEBUG=1 for the traceback.")
