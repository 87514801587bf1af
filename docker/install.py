"""Install trtcmp from this checkout into an image's Python, keeping the torch and TensorRT that it has.

`pip install .` would not keep them: NVIDIA's builds have versions such as 2.13.0a0+1234abc, which sort
below the release that pyproject.toml asks for, so pip would swap in PyPI's torch.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import tomllib
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent
CPU_TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
# Built for each other and for the image's CUDA. TensorRT-RTX is a package apart, and is ours to install.
THE_IMAGES_OWN = re.compile(r"(py)?torch.*|triton(-.*)?|tensorrt(?!-rtx).*")


def name_of(requirement: str) -> str:
    return re.sub(r"[_.]", "-", re.split(r"[^\w.-]", requirement.strip(), maxsplit=1)[0].lower())


def pip_install(*arguments: str | Path) -> None:
    # NVIDIA's images pin all that they ship through PIP_CONSTRAINT, ModelOpt and ONNX included.
    environment = os.environ | {"PIP_CONSTRAINT": os.devnull}
    command = [sys.executable, "-m", "pip", "install", *map(str, arguments)]
    if status := subprocess.run(command, env=environment).returncode:
        sys.exit(status)


def images_own() -> dict[str, str]:
    names = {name_of(distribution.name) for distribution in metadata.distributions() if distribution.name}
    return {name: metadata.version(name) for name in sorted(names) if THE_IMAGES_OWN.fullmatch(name)}


def check_base(kept: dict[str, str], requirements: list[str]) -> None:
    """Refuse a base whose torch or TensorRT is missing, or is of a release that trtcmp does not take."""
    if missing := {"torch", "tensorrt"} - kept.keys():
        sys.exit(f"This image has no {' or '.join(sorted(missing))}. Build on NVIDIA's PyTorch image.")
    from packaging.requirements import Requirement  # NVIDIA's image has these, and Python's own does not
    from packaging.version import Version

    for requirement in (Requirement(line) for line in requirements if name_of(line) in kept):
        if Version(version := kept[requirement.name]).base_version not in requirement.specifier:
            sys.exit(
                f"This image has {requirement.name} {version}, and trtcmp needs {requirement}. "
                "Choose another base with --build-arg NGC_TAG=..."
            )


def install_pinned(requirements: list[str], pins: Iterable[str]) -> None:
    """Install them with their dependencies, also over a package that the distribution installed.

    Such a package, as Debian's PyYAML is, has no RECORD of its files, so pip refuses to uninstall it. A copy
    that is installed beside it comes first on Python's path.
    """
    with tempfile.TemporaryDirectory() as scratch:
        constraints, report = Path(scratch, "constraints.txt"), Path(scratch, "report.json")
        constraints.write_text("\n".join(pins))
        cache = ("--cache-dir", scratch)  # so that nothing is fetched twice, or left in the image
        pip_install(*cache, "--dry-run", "--report", report, "--constraint", constraints, *requirements)
        chosen = [item["metadata"] for item in json.loads(report.read_text())["install"]]
        versions = {name_of(package["name"]): package["version"] for package in chosen}
        unremovable = {
            name_of(package.name)
            for package in metadata.distributions()
            if package.name and package.read_text("RECORD") is None
        }
        for names, flags in (
            (versions.keys() & unremovable, ["--ignore-installed"]),
            (versions.keys() - unremovable, []),
        ):
            if names:
                pip_install(
                    *cache, "--no-deps", *flags, *(f"{name}=={versions[name]}" for name in sorted(names))
                )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", choices=["gpu", "cpu"])
    parser.add_argument("--extras", default="", help="such as video,ray")
    options = parser.parse_args()

    project = tomllib.loads((CHECKOUT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in filter(None, options.extras.split(",")):
        if extra in ("dev", "tensorrt") or extra not in project["optional-dependencies"]:
            parser.error(f"{extra!r} is not an extra that an image can take")
        requirements += project["optional-dependencies"][extra]
    lines = (CHECKOUT / "constraints.txt").read_text().splitlines()
    pins = {name_of(line): line for line in lines if name_of(line)}

    if options.image == "cpu" and "torch" not in images_own():  # PyPI's comes with gigabytes of CUDA
        pip_install("--no-cache-dir", "--no-deps", "--index-url", CPU_TORCH_INDEX, pins["torch"])
    kept = images_own()
    if options.image == "gpu":
        check_base(kept, requirements + project["optional-dependencies"]["tensorrt"])
    print("Keeping", ", ".join(f"{name} {version}" for name, version in kept.items()), flush=True)

    pins |= {name: f"{name}=={version}" for name, version in kept.items()}
    install_pinned(
        [requirement for requirement in requirements if name_of(requirement) not in kept], pins.values()
    )
    pip_install("--no-cache-dir", "--no-deps", CHECKOUT)


if __name__ == "__main__":
    main()
