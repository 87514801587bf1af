"""The request for a model that ModelOpt has quantized already. Imports no torch."""

from collections.abc import Collection, Mapping
from typing import Any

from trtcmp._build.request import UNQUANTIZED, Options
from trtcmp._build.stages import CalibrationConfig
from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import ComponentInfo, ModelRef
from trtcmp._config.precisions import PRECISIONS
from trtcmp._core.loaders.modelopt_files import UNCALIBRATED, Found, by_denoiser, saved_files
from trtcmp._util import stages
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, some


def adopt(source: ModelRef, given: Any, options: Options) -> Options:
    """`options`, completed from ModelOpt's quantizers in the `given` object or in `source`'s files."""
    if given is None and not saved_files(source):
        return options
    if given is None:
        _refuse_idle(options)  # before seconds of imports
    host = stages.child if given is None else stages.in_process
    with host(_reader) as call:
        found: Found = call("Reading ModelOpt's quantizers", "survey", source, given)
    if not found:
        return options
    _refuse_idle(options)
    precision = narrowest({each for modules in found.values() for each in modules.values()})
    if precision is None:
        raise InputError(
            "ModelOpt left no layer of this model quantized and calibrated. Give mtq.quantize a forward "
            "loop, or build the original model."
        )
    asked = {each.lower() for each in options.precision or ()}
    if asked - {precision, UNQUANTIZED}:
        raise InputError(
            f"--precision is {','.join(sorted(asked))}, but ModelOpt quantized this model to {precision}. "
            "Leave it out, or build the original model."
        )
    say(f"ModelOpt quantized this model to {precision}: its ranges are kept, and nothing is calibrated")
    precision = UNQUANTIZED if asked == {UNQUANTIZED} else precision
    # Nothing is corrected, so no calls need keeping.
    return options.with_(precision=(precision,), prequantized=found, calibration_size=1, calibration_budget=0)


def narrowest(precisions: Collection[str]) -> str | None:
    """The one that needs the newest GPU, which names a mixture."""
    return max(PRECISIONS.keys() & precisions, key=lambda each: PRECISIONS[each].oldest_gpu, default=None)


def selection(found: Found, recorded: Mapping[str, ComponentInfo]) -> dict[str, tuple[str, list[str]]]:
    """The precision and the layers of each quantized component: those of its modules that really run."""
    selected = {}
    denoisers = [name for name, part in recorded.items() if part.role == "denoiser"]
    for part, modules in by_denoiser(found, denoisers).items():
        layers = [name for name in recorded[part].layers if name in modules]
        for name in (name for name in layers if modules[name] == UNCALIBRATED):
            raise InputError(
                f"ModelOpt has no range for {part}'s {name}, which its calibration never ran. Calibrate "
                "again, or turn it off with mtq.disable_quantizer."
            )
        if precision := narrowest({modules[name] for name in layers}):
            selected[part] = (precision, layers)
    if not selected:
        raise InputError("None of the layers that ModelOpt quantized is one that this model runs.")
    return selected


def warn_of_the_rest(found: Found, recorded: Mapping[str, ComponentInfo]) -> None:
    denoisers = [name for name, part in recorded.items() if part.role == "denoiser"]
    for part, modules in by_denoiser(found, denoisers).items():
        idle = (name for name in modules if name not in recorded[part].layers)
        if rest := [name for name in idle if modules[name] != UNCALIBRATED]:
            warn(
                f"{len(rest)} of ModelOpt's quantizers in {part} feed no Conv, Linear or attention that "
                f"runs, and are left out of the graph: {some(rest)}"
            )


def refuse_mixing(previous: Bundle | None, job: CalibrationConfig, wanted: Collection[str]) -> None:
    """A bundle's variants share one reference, and one of these kinds cannot be remade from the other's."""
    if previous is None or previous.manifest.source.digest == job.source.digest:
        return
    for name, variant in previous.manifest.variants.items():
        if variant.skipping and variant.skipping.source in previous.manifest.variants:
            continue  # it follows that one
        quantized = variant.precision in PRECISIONS
        if quantized and name not in wanted and (job.prequantized or variant.calibration is None):
            raise InputError(
                f"The bundle's variant {name} is of other weights, and a ModelOpt checkpoint shares a "
                "bundle with none. Choose another --out, and compare with --candidate BUNDLE:VARIANT."
            )


def _refuse_idle(options: Options) -> None:
    own = options.component_precision or {}
    idle = [
        each.flag
        for each in options.options()
        if each.name.startswith(("recipe", "ignored_layers", "calibration_"))
        and getattr(options, each.name) not in (each.default, "", ())
    ]
    idle += ["A quantized --component-precision"] * any(each.lower() in PRECISIONS for each in own.values())
    if idle:
        raise InputError(
            f"{', '.join(idle)} would have no effect: ModelOpt quantized this model already, so its layers "
            "and ranges are kept and nothing is calibrated. Leave that out, or build the original model."
        )


def _reader() -> Any:
    from trtcmp._core.quantization import modelopt_scales

    return modelopt_scales
