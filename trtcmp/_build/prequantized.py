"""Adapts a build to a model that ModelOpt has quantized already. Imports no torch."""

from collections.abc import Collection, Mapping
from importlib import import_module
from typing import TYPE_CHECKING

from trtcmp._build.request import UNQUANTIZED
from trtcmp._build.stages import CalibrationConfig, Prequantized
from trtcmp._bundle.manifest import ComponentInfo, Manifest
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import BuildConfig
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.loaders.modelopt_files import UNCALIBRATED, by_denoiser, saved_files
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, some
from trtcmp._util.worker import Worker, in_worker

if TYPE_CHECKING:
    from trtcmp._core.quantization import modelopt_scales
else:
    modelopt_scales = in_worker(import_module, "trtcmp._core.quantization.modelopt_scales")


def adopt(source: ModelRef, config: BuildConfig) -> tuple[BuildConfig, Prequantized | None]:
    """Read ModelOpt's quantizers from the model, and return them with the config that builds them."""
    pipeline = config.model if source.kind == "object" else None
    if pipeline is None:
        if not saved_files(source):
            return config, None
        _refuse_unused_options(config)  # before seconds of imports
    with Worker(in_process=pipeline is not None) as worker:
        quantizers = worker.call("Reading ModelOpt's quantizers", modelopt_scales.survey, source, pipeline)
    if not quantizers:
        return config, None
    _refuse_unused_options(config)
    precision = _narrowest({name for modules in quantizers.values() for name in modules.values()})
    if precision is None:
        raise InputError(
            "ModelOpt left no layer of this model quantized and calibrated. Give mtq.quantize a forward "
            "loop, or build the original model."
        )
    requested = {name.lower() for name in config.precision or ()}
    if requested - {precision, UNQUANTIZED}:
        raise InputError(
            f"--precision is {','.join(sorted(requested))}, but ModelOpt quantized this model to "
            f"{precision}. Leave it out, or build the original model."
        )
    say(f"ModelOpt quantized this model to {precision}: its scales are kept, and nothing is calibrated")
    precision = UNQUANTIZED if requested == {UNQUANTIZED} else precision
    # One sample records the model's calls. Nothing is corrected, so none of them needs keeping.
    return config.with_(precision=(precision,), calibration_size=1, calibration_budget=0), quantizers


def _narrowest(precisions: Collection[str]) -> str | None:
    """Return the precision that needs the newest GPU. A model with several is named after that one."""
    return max(PRECISIONS.keys() & precisions, key=lambda name: PRECISIONS[name].oldest_gpu, default=None)


def selection(
    quantizers: Prequantized, recorded: Mapping[str, ComponentInfo]
) -> dict[str, tuple[str, list[str]]]:
    """Return the precision and the layers of each quantized component, without modules that never run."""
    selected = {}
    for component, modules in by_denoiser(quantizers, _denoisers(recorded)).items():
        layers = [name for name in recorded[component].layers if name in modules]
        if uncalibrated := [name for name in layers if modules[name] == UNCALIBRATED]:
            raise InputError(
                f"ModelOpt has no activation range for {component}'s {uncalibrated[0]}, which its "
                "calibration never ran. Calibrate again, or turn it off with mtq.disable_quantizer."
            )
        if precision := _narrowest({modules[name] for name in layers}):
            selected[component] = (precision, layers)
    if not selected:
        raise InputError("None of the layers that ModelOpt quantized is one that this model runs.")
    return selected


def warn_of_unused_quantizers(quantizers: Prequantized, recorded: Mapping[str, ComponentInfo]) -> None:
    for component, modules in by_denoiser(quantizers, _denoisers(recorded)).items():
        layers = recorded[component].layers
        if unused := [name for name in modules if name not in layers and modules[name] != UNCALIBRATED]:
            warn(
                f"{len(unused)} of ModelOpt's quantizers in {component} feed no Conv, Linear or attention "
                f"that runs, and are left out of the graph: {some(unused)}"
            )


def _denoisers(recorded: Mapping[str, ComponentInfo]) -> list[str]:
    return [name for name, info in recorded.items() if info.role == "denoiser"]


def refuse_mixing(previous: Manifest | None, config: CalibrationConfig, requested: Collection[str]) -> None:
    """Refuse to keep a variant that could not be made again from the new model.

    A bundle's variants share one reference. ModelOpt's variant needs its checkpoint, and trtcmp's own need an
    unquantized model.
    """
    if previous is None or previous.source.digest == config.source.digest:
        return
    for name, variant in previous.variants.items():
        if variant.borrows_engines(name) and variant.parent in previous.variants:
            continue  # it follows its parent
        quantized = variant.precision in PRECISIONS
        if quantized and name not in requested and (config.prequantized or variant.calibration is None):
            raise InputError(
                f"The bundle's variant {name} was built from other weights, so it cannot share a bundle "
                "with a ModelOpt checkpoint. Choose another --out, and compare with "
                "--candidate BUNDLE:VARIANT."
            )


def _refuse_unused_options(config: BuildConfig) -> None:
    unused = config.flags_given("recipe", "ignored_layers", "parent", "calibration_")
    if any(name.lower() in PRECISIONS for name in (config.component_precision or {}).values()):
        unused.append("A quantized --component-precision")
    if unused:
        raise InputError(
            f"{', '.join(unused)} would have no effect: ModelOpt quantized this model already, so its layers "
            "and activation ranges are kept and nothing is calibrated. Leave that out, or build the original "
            "model."
        )
