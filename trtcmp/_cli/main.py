"""The `trtcmp` command: its subcommands, and how failures become exit statuses."""

import inspect
import os
import sys
import traceback
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import typer
from typer.core import TyperCommand

from trtcmp import __version__
from trtcmp._cli.commands import COMMANDS
from trtcmp._util.console import print_error, printable, quiet_libraries
from trtcmp._util.errors import UNWRITABLE, InputError, StageError, TrtcmpError
from trtcmp._util.process import tune_process


class _Command(TyperCommand):
    """A command that makes its flags only when it is used, so that listing commands needs no pydantic."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        del self.params  # so that the property below is used

    @cached_property
    def params(self) -> list[Any]:  # type: ignore[override]
        from trtcmp._cli.flags import parameters_of
        from trtcmp._config.commands import CONFIGS

        return parameters_of(CONFIGS[str(self.name)])

    def invoke(self, ctx: Any) -> None:
        from trtcmp._cli.flags import read_flags
        from trtcmp._config.commands import CONFIGS

        typed = {
            name: value
            for name, value in ctx.params.items()
            if ctx.get_parameter_source(name).name == "COMMANDLINE"
        }
        COMMANDS[str(self.name)](read_flags(CONFIGS[str(self.name)], typed))


app = typer.Typer(no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for name, run in COMMANDS.items():
    app.command(name, cls=_Command, help=inspect.getdoc(run))(lambda: None)


def _print_version(requested: bool) -> None:
    if requested:
        print(f"trtcmp {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: bool = typer.Option(False, "--version", callback=_print_version, help="Print the version."),
) -> None:
    """Build FP8 and INT8 TensorRT engines from a diffusion model, and judge them."""
    quiet_libraries()


def main() -> None:
    """Run the command line, and turn any failure into one message and an exit status."""
    tune_process()
    try:
        app()
    except SystemExit as stopped:
        if stopped.code == InputError.exit_status:  # Typer could not read the flags
            _withdraw_verdict()
        raise
    except Exception as error:  # an uncaught one would exit with 1, which means that a gate failed
        _withdraw_verdict()
        if os.environ.get("TRTCMP_DEBUG"):
            print(printable(traceback.format_exc()), end="", file=sys.stderr)
        failure = _explain(error)
        print_error(str(failure))
        sys.exit(failure.exit_status)


def _withdraw_verdict() -> None:
    """Mark the run of a failed `compare` as unfinished, so that CI cannot publish an older verdict.

    The command may have been refused before it found its folder, so the flags are read again, leniently.
    """
    if sys.argv[1:2] != ["compare"]:
        return
    from trtcmp._cli.project_file import read_project
    from trtcmp._compare.run_folder import run_folder, withdraw_verdict

    group: Any = typer.main.get_command(app)
    lenient = {"resilient_parsing": True, "ignore_unknown_options": True}
    flags = group.commands["compare"].make_context("compare", sys.argv[2:], **lenient).params
    project: dict[str, Any] = {}
    with suppress(InputError):
        project = read_project(Path(flags["config"]))["compare"] if flags.get("config") else {}
    bundle, out = (flags.get(name) or project.get(name) for name in ("bundle", "out"))
    if bundle or out:
        withdraw_verdict(run_folder(bundle or "", out))


def _explain(error: Exception) -> TrtcmpError:
    """Word any exception for the user, with the exit status that it deserves."""
    if isinstance(error, TrtcmpError):
        return error
    if isinstance(error, OSError) and error.errno in UNWRITABLE:
        return InputError(str(error))
    return StageError(f"{type(error).__name__}: {error}\nSet TRTCMP_DEBUG=1 for the traceback.")
