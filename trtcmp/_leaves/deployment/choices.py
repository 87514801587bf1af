"""Options that the deployment commands share, checked before any model is loaded."""

from dataclasses import replace

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.commands import LoadConfig, RankOptions, SampleOptions
from trtcmp._config.precisions import FP8
from trtcmp._runtime.backends import is_emulated, why_unrunnable
from trtcmp._runtime.config import RunConfig, check_ranks, reference_config
from trtcmp._util import hardware
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError


def choose_variant(bundle: Bundle, given: str | None, runtime: str | None = None) -> str:
    """By default fp8, or else the only quantized variant, or else the reference.

    With a `runtime`, those that it cannot run here, or only emulates, come last.
    """
    if given is not None:
        return bundle.variant(given)[0]
    variants = bundle.manifest.variants
    quantized = [name for name in variants if name != REFERENCE]
    if runtime:
        last = {
            n for n, each in variants.items() if why_unrunnable(each, runtime) or is_emulated(each, runtime)
        }
        quantized = [name for name in quantized if name not in last] or quantized
    if FP8.name in quantized:
        return FP8.name
    if len(quantized) > 1:
        raise InputError(f"{bundle.root} has the variants {', '.join(quantized)}. Choose one with --variant.")
    return quantized[0] if quantized else REFERENCE


def serving_config(config: LoadConfig) -> RunConfig:
    spec = reference_config(config)
    name = choose_variant(spec.bundle, config.variant, spec.runtime)
    spec = replace(spec, name=name)
    if not isinstance(config, RankOptions) and spec.ranks > 1:
        raise InputError(
            f"{name} is split over {spec.ranks} ranks, and a loaded pipeline has one. Under torchrun, use "
            "trtcmp.generate or `trtcmp serve`."
        )
    check_ranks([spec])
    spec.check(pictures_later=not isinstance(config, SampleOptions))  # each call or request brings its own
    if hardware.find_gpu() is None:
        warn(f"No GPU was found, so {name} runs as ONNX graphs on the CPU with ONNX Runtime, not as plans.")
    for note in spec.notes:
        warn(note)
    return spec
