"""Everything that a side's outputs depend on, besides the samples. Only under the same is one reused."""

import platform
from contextlib import suppress
from pathlib import Path
from typing import Any

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._compare.request import Comparison
from trtcmp._config.sampling import FILE_FIELDS
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._runtime.backends import TENSORRT, files_to_run
from trtcmp._runtime.config import RunConfig
from trtcmp._util import hardware
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, sha256, versions

_LIBRARIES = ("torch", "diffusers", "transformers", "tokenizers", "accelerate", "peft", "numpy", "pillow")


def provenance(asked: Comparison, side: RunConfig, *, whole: bool = False) -> dict[str, Any]:
    """By content and not by path, so that a bundle, a model or an input image may move.

    `whole` is for the stock pipeline in PyTorch, in place of the side's engines.
    """
    import torch

    on_gpu, manifest = asked.runtime == TENSORRT, side.bundle.manifest
    own = manifest.variants[REFERENCE].components
    return {
        "device": _gpu_kind() if on_gpu else f"{_cpu_kind()}, {torch.get_num_threads()} threads",
        **versions(*_LIBRARIES),
        "runtime": hardware.installed_compilers() if on_gpu else versions("onnxruntime")["onnxruntime"],
        "loop": side.loop,
        "offload": side.offload,
        "engine files": files_to_run(side.bundle, side.name, asked.runtime),
        "signatures": {
            name: digest(c.signature, own[name].dtype) for name, c in side.variant.components.items()
        },
        "sampling": side.sampling.model_dump(exclude=set(FILE_FIELDS)),
        **{name: sha256(path) for name, path in asked.sampling.files().items()},
        "model": digest(manifest.source.digest, fingerprint(side.bundle, side.model, whole=whole)),
        "whole": whole,
        **_loras(side),
        **({"ranks": side.ranks} if side.ranks > 1 else {}),
    }


def report_inputs(asked: Comparison) -> dict[str, str]:
    """What a later run must have in common with this one to take it as a baseline."""
    files = {name: sha256(path) for name, path in asked.sampling.files().items()}
    return {"model": asked.sides[0].bundle.manifest.source.digest, **files, **_loras(asked.sides[0])}


def _loras(side: RunConfig) -> dict[str, str]:
    by_content = [lora.model_dump(exclude={"path", "revision"}) for lora in side.loras]
    return {"lora": digest(by_content)} if by_content else {}


def _gpu_kind() -> str:
    gpu = hardware.find_gpu()
    if gpu is None:
        raise InputError("The plans need a GPU, and none was found.")
    return f"{gpu.name} ({gpu.target}, driver {gpu.driver})"


def _cpu_kind() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open() as lines:
        for line in lines:
            if line.startswith(("model name", "CPU part")):
                return line.partition(":")[2].strip()
    return f"{platform.machine()} {platform.processor()}"
