"""A build's options, checked and completed before any work starts."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from trtcmp._build.stages import CalibrationConfig, samples_of, seeded
from trtcmp._bundle.manifest import (
    REFERENCE,
    VARIANT_NAME,
    WITHHELD,
    Calibration,
    ExportConfig,
    Manifest,
    ModelRef,
)
from trtcmp._config.commands import RUNTIME_VARIABLE, BuildConfig
from trtcmp._config.precisions import FLOAT_DTYPES, FP8, INT8, PRECISIONS
from trtcmp._config.sampling import CALIBRATION_SEED, MAX_SEED, Sampling, flag, warn_of_large_seeds
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.inputs.prompts import read_prompts
from trtcmp._core.quantization.recipes import Recipe, check_recipe, load_recipe, recipe_for
from trtcmp._runtime.backends import RUNTIMES, TENSORRT
from trtcmp._util import hardware
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError, choose
from trtcmp._util.files import digest, versions

UNQUANTIZED = "none"
_PROMPTED_SIZE, _UNPROMPTED_SIZE = 32, 8
_UNPROMPTED = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline", "LDMPipeline")
_RESERVED = (REFERENCE, "controls", "pytorch", "source")
# Where a calibration may differ from the bundle's sampling, with the name in each one's option.
CALIBRATION_SAMPLING = {"height": "height", "width": "width", "num_inference_steps": "steps"}


class Options(BuildConfig):
    """The options of `build`, and these that no user gives."""

    prequantized: dict[str, dict[str, str]] | None = None  # found in the model
    keep_reference: bool = False  # even if it lacks today's rewrites
    stand_in: str = ""  # tells another model, given in the source's place, from the source


@dataclass(frozen=True)
class VariantConfig:
    """How a variant is built. What is None is as the build's options say."""

    precision: str
    recipe: Recipe
    calibration: Calibration | None = None  # its sampling holds only what differs from the bundle's
    toolchain: Toolchain | None = None
    ranks: int = 1  # that share a sample's tokens

    @classmethod
    def as_built(cls, manifest: Manifest, name: str, toolchain: Toolchain | None) -> "VariantConfig":
        """What a rebuild and `tune` start from. `toolchain` is that of one of the variant's plans."""
        variant = manifest.variants[name]
        if calibration := variant.calibration:
            if calibration.prompts == WITHHELD:
                raise InputError(
                    f"{name} was packed without its calibration prompts, so it cannot be made again. "
                    "Use the bundle that it was packed from."
                )
            sizes = {field: getattr(calibration.sampling, field) for field in CALIBRATION_SAMPLING}
            own = {field: size for field, size in sizes.items() if size != getattr(manifest.sampling, field)}
            calibration = calibration.with_(sampling=Sampling(**own))
        recipe = Recipe.parse(variant.recipe or {}, "The bundle's recipe")
        precision = variant.precision if variant.precision in PRECISIONS else UNQUANTIZED
        return cls(precision, recipe, calibration, toolchain, variant.ranks)


def variant_configs(options: Options, toolchain: Toolchain) -> dict[str, VariantConfig]:
    usual = filter(toolchain.supports, (FP8.name, INT8.name))
    given = usual if options.precision is None else options.precision
    precisions = list(dict.fromkeys(choose("precision", each, [*PRECISIONS, UNQUANTIZED]) for each in given))
    if not precisions:
        raise InputError("--precision is empty. Give fp8, int8, nvfp4, or none for the reference alone.")
    precisions = [precision for precision in precisions if precision != UNQUANTIZED]
    if not precisions and (options.recipe or options.ignored_layers):
        raise InputError("--recipe and --ignored-layers would have no effect with --precision none.")
    toolchain.require(precisions)
    recipe = load_recipe("default" if options.recipe is None else options.recipe)
    recipe = Recipe() if options.prequantized else recipe
    recipe = recipe.with_(
        ignored_layers=tuple(dict.fromkeys([*recipe.ignored_layers, *(options.ignored_layers or ())]))
    )
    for precision in precisions:
        check_recipe(recipe, precision)
    ranks = options.context_parallel or 1
    toolchain.require_ranks(ranks)
    wanted = {each: VariantConfig(each, recipe_for(recipe, each), ranks=ranks) for each in precisions}
    if ranks > 1 and not wanted:
        wanted = {"split": VariantConfig(UNQUANTIZED, Recipe(), ranks=ranks)}
    if options.name is None:
        return wanted
    if len(wanted) != 1:
        raise InputError(f"--name names one variant, but --precision gives {len(wanted)}.")
    return {variant_name(options.name): wanted.popitem()[1]}


def variant_name(given: str) -> str:
    """Names become folders, in bundles and in runs, on file systems that may ignore case."""
    name = given.lower()
    if not re.fullmatch(VARIANT_NAME, name) or name in _RESERVED:
        raise InputError(
            f"{given!r} cannot name a variant: use letters, digits, - and _, and no reserved word."
        )
    return name


def check_gpu() -> None:
    """Refuse a GPU that PyTorch cannot use, and the lack of one that the environment expects."""
    runtime = choose(RUNTIME_VARIABLE, os.environ.get(RUNTIME_VARIABLE) or "auto", RUNTIMES)
    if _calibration_gpu(None) is None and runtime == TENSORRT:
        raise InputError(
            "TRTCMP_RUNTIME=tensorrt needs an NVIDIA GPU, and none was found. Check the driver (and "
            "`--gpus all` under Docker), or set TRTCMP_RUNTIME=auto to calibrate on the CPU."
        )


def _calibration_gpu(pipeline: Any) -> hardware.Gpu | None:
    """None for the CPU. `pipeline` is the user's own object, which stays where it is, or None."""
    if (gpu := hardware.find_gpu()) is None:
        return None
    from trtcmp._core.device import cuda
    from trtcmp._core.pipelines.own_sampler import as_pipeline

    if not cuda.available():
        driver = f" with driver {gpu.driver}" if gpu.driver else ""
        raise InputError(
            f"torch {versions('torch')['torch']} cannot use the {gpu.name}{driver}, and a CPU can take days "
            "to calibrate a large model. Install a CUDA build of torch that suits the driver, or update the "
            "driver; `trtcmp doctor` checks both. To calibrate on the CPU all the same, hide the GPU with "
            'CUDA_VISIBLE_DEVICES="", and afterwards run `trtcmp compile` for it.'
        )
    if pipeline is not None and not cuda.on_gpu(as_pipeline(pipeline)._execution_device):
        warn(f'The model is on the CPU and is calibrated there. To use the {gpu.name}, move it to "cuda".')
        return None
    return gpu


def plan_job(
    source: ModelRef, options: Options, previous: Manifest | None, pipeline: Any, toolchain: Toolchain
) -> CalibrationConfig:
    """Sampling and layout that are not given stay as the bundle has them, if it is of the same model."""
    stored, layout = Sampling(), ExportConfig()
    if previous and (previous.source.model == source.model or previous.source.digest == source.digest):
        stored, layout = previous.sampling, previous.layout
        if previous.source.controlnet and not source.controlnet:
            stored = stored.with_(control_image=None)
        if previous.source.ip_adapter and not source.ip_adapter:
            stored = stored.with_(ip_adapter_image=None, ip_adapter_scale=None)
        kept = stored.model_dump(exclude_defaults=True)
        if unset := [flag(name) for name in kept if options.sampling.get(name) is None]:
            say(f"Keeping the bundle's {', '.join(unset)}")
    sampling = stored.updated(options.sampling)
    layout = _layout(layout, options, sampling)
    gpu, loaded = _calibration_gpu(pipeline), source.kind == "object"
    if options.offload and (gpu is None or loaded):
        reason = "a model that is loaded already stays put" if loaded else "there is no GPU to calibrate on"
        raise InputError(f"--offload would have no effect: {reason}. Leave it out.")
    if source.controlnet and not sampling.control_image:
        raise InputError("--controlnet needs --control-image.")
    if source.ip_adapter and not sampling.ip_adapter_image:
        raise InputError("--ip-adapter needs --ip-adapter-image.")
    calibration = _calibration(source, options, gpu.name if gpu else "cpu")
    how = (options.offload, toolchain.weight_streaming, options.prequantized, options.stand_in)
    return CalibrationConfig(source, sampling, layout, _fitted(calibration, sampling), *how)


def job_for(job: CalibrationConfig, wanted: VariantConfig) -> CalibrationConfig:
    """`job`, with the variant's own calibration if it has one."""
    if wanted.calibration is None:
        return job
    own = wanted.calibration.with_(device=job.calibration.device)
    return replace(job, calibration=_fitted(own, job.sampling))


def _fitted(calibration: Calibration, sampling: Sampling) -> Calibration:
    """With the bundle's `sampling` under its own, and with the digest of its samples as they are now."""
    own = calibration.sampling.model_dump(exclude_defaults=True)
    rows = [(each.seed, each.prompt, each.negative_prompt) for each in samples_of(calibration)]
    return calibration.with_(sampling=sampling.with_(latents=None).updated(own), prompts_digest=digest(rows))


def _calibration(source: ModelRef, options: Options, device: str) -> Calibration:
    file, size, first = options.calibration_prompts, options.calibration_size, options.calibration_seed
    prompts = [] if file is None else read_prompts(file)
    if size is None:
        size = len(prompts) or (_UNPROMPTED_SIZE if source.pipeline_class in _UNPROMPTED else _PROMPTED_SIZE)
    first = CALIBRATION_SEED if first is None else first
    if not 0 <= first <= MAX_SEED - size:
        raise InputError(f"--calibration-seed is {first}, but must be from 0 to {MAX_SEED - size}.")
    samples = seeded(prompts, size, first)
    own = {name: getattr(options, f"calibration_{word}") for name, word in CALIBRATION_SAMPLING.items()}
    warn_of_large_seeds(samples)
    return Calibration(
        prompts=Path(file).name if file else "built-in",
        prompts_digest="",
        size=size,
        first_seed=samples[0].seed if samples else first,
        samples=samples,
        budget_gib=options.calibration_budget,
        sampling=Sampling().updated(own),
        device=device,
    )


def _layout(layout: ExportConfig, options: Options, sampling: Sampling) -> ExportConfig:
    if options.components is not None:
        layout = layout.with_(
            components=tuple(sorted({name.lower() for name in options.components})), precisions={}
        )
    chosen = {
        name.lower(): choose("precision", value, [*FLOAT_DTYPES, *PRECISIONS])
        for name, value in (options.component_precision or {}).items()
    }
    layout = layout.with_(precisions=layout.precisions | chosen)
    if options.dtype is not None:
        layout = layout.with_(dtype=FLOAT_DTYPES.get(choose("dtype", options.dtype, ["auto", *FLOAT_DTYPES])))
    if options.swap_lora is not None:
        layout = layout.with_(swap_lora=options.swap_lora)
    if options.cfg_parallel is not None:
        layout = layout.with_(cfg_parallel=options.cfg_parallel)
    asked = {"batch_size": options.batch_range, "height": options.height_range, "width": options.width_range}
    ranges = layout.ranges | {name: ends for name, ends in asked.items() if ends is not None}
    for name, (least, most) in ranges.items():
        if not least <= (getattr(sampling, name) or 0) <= most:
            raise InputError(
                f"The range of {name} is {least} to {most}, so give {flag(name)} a value within it: "
                "the one that is calibrated, and that the engines are tuned for."
            )
        sampling.updated({name: least}).updated({name: most})
    return layout.with_(ranges={name: ends for name, ends in ranges.items() if ends[0] != ends[1]})
