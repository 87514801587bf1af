"""Checks and completes a build's options before any work starts."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trtcmp._build.stages import CalibrationConfig, Prequantized, samples_of, seeded
from trtcmp._bundle.bundle import open_bundle
from trtcmp._bundle.manifest import (
    REFERENCE,
    VARIANT_NAME,
    WITHHELD,
    Calibration,
    ComponentInfo,
    Derivation,
    ExportConfig,
    Manifest,
    Variant,
)
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import RUNTIME_VARIABLE, BuildConfig
from trtcmp._config.precisions import FLOAT_DTYPES, FP8, INT8, PRECISIONS
from trtcmp._config.sampling import CALIBRATION_SEED, MAX_SEED, Sampling, flag, warn_of_large_seeds
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.inputs.prompts import read_prompts
from trtcmp._core.quantization.recipes import Recipe, adapt_recipe, check_recipe, load_recipe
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


@dataclass(frozen=True)
class VariantConfig:
    """How one variant is built. A field that is None takes the build's own setting."""

    precision: str
    recipe: Recipe
    calibration: Calibration | None = None  # its sampling holds only what differs from the bundle's
    toolchain: Toolchain | None = None
    ranks: int = 1  # how many processes share a sample's tokens
    parent: str = REFERENCE
    derivation: Derivation | None = None  # what it changes in a parent other than the reference
    parent_key: str | None = None  # of that parent, once the derivation has been applied to it

    @classmethod
    def as_built(cls, name: str, variant: Variant, sampling: Sampling) -> Self:
        """Return the config that makes `variant` again from the reference. `sampling` is its bundle's."""
        if calibration := variant.calibration:
            if calibration.prompts == WITHHELD:
                raise InputError(
                    f"{name} was packed without its calibration prompts, so it cannot be made again. "
                    "Use the bundle that it was packed from."
                )
            sizes = {field: getattr(calibration.sampling, field) for field in CALIBRATION_SAMPLING}
            differing = {field: size for field, size in sizes.items() if size != getattr(sampling, field)}
            calibration = calibration.with_(sampling=Sampling(**differing))
        recipe = Recipe.parse(variant.recipe or {}, "The bundle's recipe")
        precision = variant.precision if variant.precision in PRECISIONS else UNQUANTIZED
        return cls(precision, recipe, calibration, ranks=variant.ranks)

    @classmethod
    def child_of(cls, manifest: Manifest, parent: str, derivation: Derivation) -> Self:
        """Return the config of a variant that is made from one of a bundle's others."""
        child = cls(UNQUANTIZED, Recipe(), parent=parent, derivation=derivation)
        return child.derived_from(manifest.variants[parent], manifest.sampling, manifest.recorded)

    def derived_from(self, parent: Variant, sampling: Sampling, recorded: dict[str, ComponentInfo]) -> Self:
        """Apply the derivation to the parent as it is now."""
        assert self.derivation is not None
        base = self.as_built(self.parent, parent, sampling)
        return replace(
            self,
            precision=base.precision,
            recipe=_derived_recipe(base.recipe, parent, self.derivation, recorded),
            calibration=base.calibration,
            ranks=self.derivation.ranks or base.ranks,
            parent_key=parent.key,
        )


def _derived_recipe(
    recipe: Recipe, parent: Variant, derivation: Derivation, recorded: dict[str, ComponentInfo]
) -> Recipe:
    """Add the derivation's layers to the parent's recipe, and keep exactly the speed-ups that the parent has.

    They get no new trial, since a variant with less error could fail one that its parent passed.
    """
    unquantized, in_fp8 = {}, {}
    for name, component in parent.components.items():
        if not component.precision:
            continue
        layers = recorded[name].layers
        kept = {*recipe.unquantized_layers.get(name, ()), *derivation.unquantized_layers.get(name, ())}
        if (trial := component.speedups.get("attention")) and not trial.kept:
            kept |= {layer for layer in layers if layers[layer].kind == "attention"}
        unquantized[name] = tuple(layer for layer in layers if layer in kept)
        if fp8_layers := {*recipe.fp8_layers.get(name, ()), *derivation.fp8_layers.get(name, ())} - kept:
            in_fp8[name] = tuple(layer for layer in layers if layer in fp8_layers)
    trials = [trial for component in parent.components.values() for trial in component.speedups.items()]
    failed = {name for name, trial in trials if not trial.kept and name != "attention"}
    return recipe.with_(
        ignored_layers=tuple(dict.fromkeys([*recipe.ignored_layers, *derivation.ignored_layers])),
        unquantized_layers=unquantized,
        fp8_layers=in_fp8,
        speedups=tuple(name for name in recipe.speedups if name not in failed),
        speedup_limit_db=None if trials else recipe.speedup_limit_db,
    )


def variant_configs(
    config: BuildConfig, toolchain: Toolchain, *, prequantized: bool = False
) -> dict[str, VariantConfig]:
    """Return the variants that a build asks for, by name."""
    if config.parent is not None:
        return _child_config(config, config.parent, toolchain)
    supported = filter(toolchain.supports, (FP8.name, INT8.name))
    names = supported if config.precision is None else config.precision
    precisions = list(dict.fromkeys(choose("precision", name, [*PRECISIONS, UNQUANTIZED]) for name in names))
    if not precisions:
        raise InputError("--precision is empty. Give fp8, int8, nvfp4, or none for the reference alone.")
    precisions = [precision for precision in precisions if precision != UNQUANTIZED]
    if not precisions and (config.recipe or config.ignored_layers):
        raise InputError("--recipe and --ignored-layers would have no effect with --precision none.")
    toolchain.require(precisions)
    recipe = Recipe() if prequantized else load_recipe("default" if config.recipe is None else config.recipe)
    recipe = recipe.with_(
        ignored_layers=tuple(dict.fromkeys([*recipe.ignored_layers, *(config.ignored_layers or ())]))
    )
    for precision in precisions:
        check_recipe(recipe, precision)
    ranks = config.context_parallel or 1
    toolchain.require_ranks(ranks)
    variants = {name: VariantConfig(name, adapt_recipe(recipe, name), ranks=ranks) for name in precisions}
    if ranks > 1 and not variants:
        variants = {"split": VariantConfig(UNQUANTIZED, Recipe(), ranks=ranks)}
    if config.name is None:
        return variants
    if len(variants) != 1:
        raise InputError(f"--name names one variant, but --precision gives {len(variants)}.")
    return {variant_name(config.name): variants.popitem()[1]}


def _child_config(config: BuildConfig, parent: str, toolchain: Toolchain) -> dict[str, VariantConfig]:
    """Return the one variant that --parent asks for."""
    if config.name is None or config.out is None:
        raise InputError("--parent needs the bundle as --out, and the new variant's --name.")
    if inherited := config.flags_given("precision", "recipe", "calibration_"):
        raise InputError(f"{', '.join(inherited)} cannot be given with --parent, whose own setting is used.")
    bundle, name = open_bundle(config.out), variant_name(config.name)
    parent, variant = bundle.variant(parent)
    if variant.skipping:
        raise InputError(
            f"{parent} skips steps. Give --parent {variant.parent}, whose engines it runs, and then skip the "
            "new variant's steps with `trtcmp tune`."
        )
    if variant.recipe is None:
        raise InputError(
            f"{parent} is not a variant that trtcmp quantized. Give --parent an fp8 or int8 one."
        )
    if name in (parent, *bundle.manifest.ancestors(parent)):
        raise InputError(f"{name} cannot be derived from itself. Give --name another name.")
    derivation = Derivation(ignored_layers=config.ignored_layers or (), ranks=config.context_parallel)
    child = VariantConfig.child_of(bundle.manifest, parent, derivation)
    toolchain.require([child.precision])
    toolchain.require_ranks(child.ranks)
    return {name: child}


def variant_name(text: str) -> str:
    """Check a variant's name, and return it in lower case.

    Names become folders, in bundles and in runs, on file systems that may ignore case.
    """
    name = text.lower()
    if not re.fullmatch(VARIANT_NAME, name) or name in _RESERVED:
        raise InputError(
            f"{text!r} cannot name a variant: use letters, digits, - and _, and no reserved word."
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


def _calibration_gpu(pipeline: object) -> hardware.Gpu | None:
    """Return the GPU that calibration runs on, or None for the CPU.

    `pipeline` is the user's own object, which stays on its device, or None.
    """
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


def configure_calibration(
    config: BuildConfig,
    source: ModelRef,
    previous: Manifest | None,
    toolchain: Toolchain,
    prequantized: Prequantized | None = None,
) -> CalibrationConfig:
    """Decide how the model is sampled. For the same model, what is not given stays as the bundle has it."""
    bundle_sampling, layout = Sampling(), ExportConfig()
    if previous and (previous.source.model == source.model or previous.source.digest == source.digest):
        bundle_sampling, layout = previous.sampling, previous.layout
        if previous.source.controlnets and not source.controlnets:
            bundle_sampling = bundle_sampling.with_(control_image=None)
        if previous.source.ip_adapter and not source.ip_adapter:
            bundle_sampling = bundle_sampling.with_(ip_adapter_image=None, ip_adapter_scale=None)
        kept = bundle_sampling.model_dump(exclude_defaults=True)
        if unset := [flag(name) for name in kept if config.sampling.get(name) is None]:
            say(f"Keeping the bundle's {', '.join(unset)}")
    sampling = bundle_sampling.updated(config.sampling)
    layout = _export_config(layout, config, sampling)
    loaded = not isinstance(config.model, str | Path | None)
    gpu = _calibration_gpu(config.model if loaded else None)
    if config.offload and (gpu is None or loaded):
        reason = "a model that is loaded already stays put" if loaded else "there is no GPU to calibrate on"
        raise InputError(f"--offload would have no effect: {reason}. Leave it out.")
    if source.controlnets and not sampling.control_image:
        raise InputError("--controlnet needs --control-image.")
    if source.ip_adapter and not sampling.ip_adapter_image:
        raise InputError("--ip-adapter needs --ip-adapter-image.")
    calibration = _calibration(source, config, gpu.name if gpu else "cpu")
    return CalibrationConfig(
        source,
        sampling,
        layout,
        _completed(calibration, sampling),
        config.offload,
        toolchain.weight_streaming,
        prequantized,
    )


def calibration_for(config: CalibrationConfig, variant: VariantConfig) -> CalibrationConfig:
    """Return `config` with the variant's own calibration, if it has one."""
    if variant.calibration is None:
        return config
    calibration = variant.calibration.with_(device=config.calibration.device)
    return replace(config, calibration=_completed(calibration, config.sampling))


def _completed(calibration: Calibration, sampling: Sampling) -> Calibration:
    """Fill in a calibration's sampling from the bundle's, and the digest of its samples as they are now."""
    overrides = calibration.sampling.model_dump(exclude_defaults=True)
    rows = [(sample.seed, sample.prompt, sample.negative_prompt) for sample in samples_of(calibration)]
    sampling = sampling.with_(latents=None).updated(overrides)
    return calibration.with_(sampling=sampling, prompts_digest=digest(rows))


def _calibration(source: ModelRef, config: BuildConfig, device: str) -> Calibration:
    """Return the calibration that the options ask for. `_completed` fills in the rest."""
    file, size, first_seed = config.calibration_prompts, config.calibration_size, config.calibration_seed
    prompts = [] if file is None else read_prompts(file)
    if size is None:
        size = len(prompts) or (_UNPROMPTED_SIZE if source.pipeline_class in _UNPROMPTED else _PROMPTED_SIZE)
    first_seed = CALIBRATION_SEED if first_seed is None else first_seed
    if not 0 <= first_seed <= MAX_SEED - size:
        raise InputError(f"--calibration-seed is {first_seed}, but must be from 0 to {MAX_SEED - size}.")
    samples = seeded(prompts, size, first_seed)
    overrides = {name: getattr(config, f"calibration_{word}") for name, word in CALIBRATION_SAMPLING.items()}
    warn_of_large_seeds(samples)
    return Calibration(
        prompts=Path(file).name if file else "built-in",
        prompts_digest="",
        size=size,
        first_seed=samples[0].seed if samples else first_seed,
        samples=samples,
        budget_gib=config.calibration_budget,
        sampling=Sampling().updated(overrides),
        device=device,
    )


def _export_config(layout: ExportConfig, config: BuildConfig, sampling: Sampling) -> ExportConfig:
    """Return the bundle's export config with the changes that the options ask for."""
    if config.components is not None:
        layout = layout.with_(
            components=tuple(sorted({name.lower() for name in config.components})), precisions={}
        )
    precisions = {
        name.lower(): choose("precision", value, [*FLOAT_DTYPES, *PRECISIONS])
        for name, value in (config.component_precision or {}).items()
    }
    layout = layout.with_(precisions=layout.precisions | precisions)
    if config.dtype is not None:
        layout = layout.with_(dtype=FLOAT_DTYPES.get(choose("dtype", config.dtype, ["auto", *FLOAT_DTYPES])))
    if config.swap_lora is not None:
        layout = layout.with_(swap_lora=config.swap_lora)
    if config.cfg_parallel is not None:
        layout = layout.with_(cfg_parallel=config.cfg_parallel)
    requested = {"batch_size": config.batch_range, "height": config.height_range, "width": config.width_range}
    ranges = layout.ranges | {name: ends for name, ends in requested.items() if ends is not None}
    for name, (least, most) in ranges.items():
        if not least <= (getattr(sampling, name) or 0) <= most:
            raise InputError(
                f"The shape range of {name} is {least} to {most}, so give {flag(name)} a value within it. "
                "The model is calibrated at that value, and the engines are tuned for it."
            )
        sampling.updated({name: least}).updated({name: most})  # refuses an end that is not a valid size
    return layout.with_(ranges={name: ends for name, ends in ranges.items() if ends[0] != ends[1]})
