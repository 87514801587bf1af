"""Everything that a variant's outputs depend on, besides the samples. Reuse needs all of it to match."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._bundle.model_ref import Lora
from trtcmp._compare.request import Comparison
from trtcmp._config.sampling import FILE_FIELDS
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._runtime.backends import TENSORRT, files_to_run
from trtcmp._runtime.config import RunConfig
from trtcmp._util import hardware
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest, sha256, versions

_LIBRARIES = ("torch", "diffusers", "transformers", "tokenizers", "accelerate", "peft", "numpy", "pillow")


def provenance(comparison: Comparison, run_config: RunConfig, *, eager: bool = False) -> dict[str, object]:
    """Describe the variant, the machine and the libraries.

    Files count by content and not by path, so that a bundle, a model or an input image may move. With
    `eager`, it describes the source model in PyTorch in place of the variant's engines.
    """
    on_gpu, manifest = comparison.runtime == TENSORRT, run_config.bundle.manifest
    reference = manifest.variants[REFERENCE].components
    return {
        "device": _gpu_kind()
        if on_gpu
        else f"{_cpu_kind()}, {comparison.threads or _torch_threads()} threads",
        **versions(*_LIBRARIES),
        "runtime": hardware.installed_compilers() if on_gpu else versions("onnxruntime")["onnxruntime"],
        "loop": run_config.loop,
        "offload": run_config.offload,
        "engine files": files_to_run(run_config.bundle, run_config.name, comparison.runtime),
        "signatures": {
            name: digest(component.call_signature, reference[name].dtype)
            for name, component in run_config.variant.components.items()
        },
        "sampling": run_config.sampling.model_dump(exclude=set(FILE_FIELDS)),
        **{name: sha256(path) for name, path in comparison.sampling.files().items()},
        "model": digest(
            manifest.source.digest, fingerprint(run_config.bundle, run_config.model, eager=eager)
        ),
        "whole": eager,
        **_loras(run_config),
        **({"ranks": run_config.ranks} if run_config.ranks > 1 else {}),
    }


def report_inputs(comparison: Comparison) -> dict[str, str]:
    """Return the hashes that a later run must share with this one to take it as a baseline."""
    files = {name: sha256(path) for name, path in comparison.sampling.files().items()}
    return {
        "model": comparison.variants[0].bundle.manifest.source.digest,
        **files,
        **_loras(comparison.variants[0]),
    }


def loras_digest(loras: Sequence[Lora]) -> str | None:
    """Hash these LoRAs' contents and strengths, but not their paths. Return None if there are none."""
    return digest([lora.model_dump(exclude={"path", "revision"}) for lora in loras]) if loras else None


def _loras(run_config: RunConfig) -> dict[str, str]:
    return {"lora": by_content} if (by_content := loras_digest(run_config.loras)) else {}


def _torch_threads() -> int:
    import torch

    return torch.get_num_threads()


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
