"""The CI examples' scripts in a real shell, night after night, with a stand-in for trtcmp."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest
import typer
import yaml

from trtcmp._cli.main import app

DOCKER = Path(__file__).parents[2] / "docker"
STAND_IN = """
trtcmp() {
    echo "$*" >> calls
    if [ "$1" = compare ]; then mkdir -p run; echo "$NIGHT" > run/report.json; return "$STATUS"; fi
}
"""


def script_of(example):
    """Its commands as one script, and its variables."""
    document = yaml.safe_load((DOCKER / example).read_text())
    if "jobs" not in document:
        return "\n".join(document["gate"]["script"]), document["gate"]["variables"]
    job = document["jobs"]["gate"]
    return "\n".join(step.get("run", "") for step in job["steps"]), job["env"]


@pytest.mark.parametrize("example", ["github-actions.yml", "gitlab-ci.yml"])
def test_the_first_night_that_passes_becomes_the_baseline(example, tmp_path):
    script, variables = script_of(example)
    baseline = tmp_path / Path(variables["BASELINE"]).name

    def night(number, status):
        """The options that `compare` was given. Every call must parse."""
        (tmp_path / "calls").write_text("")
        changes = {"BASELINE": str(baseline), "NIGHT": str(number), "STATUS": str(status)}
        environment = os.environ | variables | changes
        done = subprocess.run(["sh", "-ec", STAND_IN + script], cwd=tmp_path, env=environment)
        assert done.returncode == status
        commands = typer.main.get_command(app).commands
        calls = map(shlex.split, (tmp_path / "calls").read_text().splitlines())
        options = {name: commands[name].make_context(name, words).params for name, *words in calls}
        assert list(options) == ["build", "compare", "pack", "verify"][: 2 if status else 4]
        return options["compare"]

    assert night(1, status=1)["baseline"] is None and not baseline.exists()
    assert night(2, status=0)["baseline"] is None
    assert night(3, status=0)["baseline"] == str(baseline)
    assert baseline.read_text() == "2\n"
