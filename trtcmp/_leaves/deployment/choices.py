"""Choosing the variant to deploy, and checking that it can run here before any model is loaded."""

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


def choose_variant(bundle: Bundle, requested: str | None, runtime: str | None = None) -> str:
    """Return the requested variant, or else the best one that has not failed a comparison or a tuning.

    That is the one that `tune` found, or else fp8, or else the only quantized one, or else the reference.
    With a `runtime`, variants that it cannot run here, or only emulates, are chosen only if there is no
    other.
    """
    manifest = bundle.manifest
    failures = {name: reason for name in manifest.variants if (reason := manifest.why_failed(name))}
    if requested is not None:
        name = bundle.variant(requested)[0]
        if name in failures:
            warn(f"{name} is used only because it was named. {failures[name]}")
        return name
    name = _preferred(bundle, [name for name in manifest.variants if name not in failures], runtime)
    if name != (default := manifest.default_variant):
        chosen = "the unquantized reference" if name == REFERENCE else name
        if default in manifest.variants and default not in failures:
            warn(
                f"Using {chosen}, since {default}, which `tune` found, has a precision that is lacking here."
            )
        for failed, reason in failures.items():
            warn(f"Using {chosen}, and not {failed}. {reason} To use it anyway, give --variant {failed}.")
    return name


def _preferred(bundle: Bundle, names: list[str], runtime: str | None) -> str:
    """Choose among the variants of these names, and refuse to guess between several that are equally fit."""
    variants, default = bundle.manifest.variants, bundle.manifest.default_variant
    quantized = [name for name in names if name != REFERENCE]
    if runtime:
        unsuitable = {
            name
            for name, variant in variants.items()
            if why_unrunnable(variant, runtime) or is_emulated(variant, runtime)
        }
        quantized = [name for name in quantized if name not in unsuitable] or quantized
    if default and default in (*quantized, REFERENCE):
        return default
    if FP8.name in quantized:
        return FP8.name
    if len(quantized) > 1:
        raise InputError(f"{bundle.root} has the variants {', '.join(quantized)}. Choose one with --variant.")
    return quantized[0] if quantized else REFERENCE


def serving_config(config: LoadConfig) -> RunConfig:
    """Return the checked RunConfig with which `load`, `generate` or `serve` opens its variant."""
    run_config = reference_config(config)
    name = choose_variant(run_config.bundle, config.variant, run_config.runtime)
    run_config = replace(run_config, name=name)
    if not isinstance(config, RankOptions) and run_config.ranks > 1:
        raise InputError(
            f"{name} is split over {run_config.ranks} ranks, and a loaded pipeline has one. Under torchrun, "
            "use trtcmp.generate or `trtcmp serve`."
        )
    check_ranks([run_config])
    # Except in `generate`, each call or request brings its own input images.
    run_config.check(pictures_later=not isinstance(config, SampleOptions))
    if hardware.find_gpu() is None:
        warn(f"No GPU was found, so {name} runs as ONNX graphs on the CPU with ONNX Runtime, not as plans.")
    for note in run_config.notes:
        warn(note)
    return run_config
