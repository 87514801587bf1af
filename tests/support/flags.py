"""What the command line makes of its words."""

from unittest import mock

from typer.testing import CliRunner

from trtcmp._cli.commands import COMMANDS
from trtcmp._cli.main import app


def config_of(command, *words):
    """The config that the command would run with."""
    with mock.patch.dict(COMMANDS, {command: (run := mock.Mock())}):
        result = CliRunner().invoke(app, [command, *map(str, words)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return run.call_args.args[0]
