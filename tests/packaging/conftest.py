import os
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


class Environment:
    """A virtual environment that borrows the installed packages, but not trtcmp, and can download nothing."""

    def __init__(self, root, without=()):
        self.root = root
        venv.create(root)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(root)}))
        borrowed = root / "borrowed"
        borrowed.mkdir()
        for path in Path(sysconfig.get_path("purelib")).iterdir():
            if not path.name.startswith(("trtcmp", *without)):
                (borrowed / path.name).symlink_to(path)
        (self.site / "borrowed.pth").write_text(f"{borrowed}\n")  # .pth files inside it are not read
        (root / "work").mkdir()

    def run(self, program, *arguments, status=0, **variables):
        """From a folder outside the checkout. Returns stdout and stderr together."""
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        # pip reads its negative options backwards: this 0 turns isolation off, so that hatchling is borrowed.
        offline = {"PIP_NO_INDEX": "1", "PIP_NO_BUILD_ISOLATION": "0", "PIP_CONFIG_FILE": os.devnull}
        done = subprocess.run(
            [self.root / "bin" / program, *map(str, arguments)],
            cwd=self.root / "work",
            env=inherited | offline | {"PIP_FIND_LINKS": "", "PIP_CONSTRAINT": ""} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout
        return done.stdout

    def pip(self, *arguments):
        return self.run("python", "-m", "pip", *arguments)


@pytest.fixture
def environment(tmp_path):
    return lambda **options: Environment(tmp_path / "environment", **options)


@pytest.fixture(scope="session")
def snapshot(tmp_path_factory):
    """The checkout as it is now, without what git ignores, as a repository of one commit."""
    root = tmp_path_factory.mktemp("snapshot")
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listing, cwd=CHECKOUT, text=True).split("\0"):
        if (CHECKOUT / name).is_file():
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(CHECKOUT / name, root / name)
    git = [
        "git",
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for words in (["init"], ["add", "."], ["commit", "--message", "Snapshot"]):
        subprocess.run(git + words, cwd=root, check=True, capture_output=True)
    return root
