"""Install trtcmp from this checkout into an image's Python, keeping the torch and TensorRT that it has.

`pip install .` would not keep them: NVIDIA's builds have versions such as 2.13.0a0+1234abc, which sort
below the release that pyproject.toml asks for, so pip would swap in PyPI's torch.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import tomllib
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
    command = [sys.executable, "-m", "pip", "install", "--no-cache-dir", *map(str, arguments)]
    if status := subprocess.run(command, env=environment).returncode:
        sys.exit(status)


def images_own() -> dict[str, str]:
    names = {name_of(each.name) for each in metadata.distributions() if each.name}
    return {name: metadata.version(name) for name in sorted(names) if THE_IMAGES_OWN.fullmatch(name)}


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
        pip_install("--no-deps", "--index-url", CPU_TORCH_INDEX, pins["torch"])
    kept = images_own()
    if options.image == "gpu" and (missing := {"torch", "tensorrt"} - kept.keys()):
        sys.exit(f"This image has no {' or '.join(sorted(missing))}. Build on NVIDIA's PyTorch image.")
    print("Keeping", ", ".join(f"{name} {version}" for name, version in kept.items()), flush=True)

    pins |= {name: f"{name}=={version}" for name, version in kept.items()}
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*pins.values(), sep="\n", file=constraints, flush=True)
        wanted = [each for each in requirements if name_of(each) not in kept]
        pip_install("--constraint", constraints.name, *wanted)
    pip_install("--no-deps", CHECKOUT)


if __name__ == "__main__":
    main()
