"""Checks and completes a build's options before any work starts."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from trtcmp._build.kept import (
    announce,
    is_named,
    keeps,
    kept_layout,
    kept_sampling,
    withheld_error,
)
from trtcmp._build.stages import CalibrationConfig, Prequantized, samples_of, seeded
from trtcmp._bundle.manifest import (
    REFERENCE,
    VARIANT_NAME,
    WITHHELD,
    Calibration,
    CalibrationOptions,
    ComponentInfo,
    Derivation,
    ExportConfig,
    Manifest,
    PromptFile,
    RecipeOptions,
    Variant,
)
from trtcmp._bundle.model_ref import ModelRef
from trtcmp._config.commands import RANGE_OPTIONS, RUNTIME_VARIABLE, BuildConfig
from trtcmp._config.precisions import FLOAT_DTYPES, PRECISIONS
from trtcmp._config.sampling import CALIBRATION_SEED, MAX_SEED, Sampling, flag, warn_of_large_seeds
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._core.inputs.prompt_fields import Prompt
from trtcmp._core.inputs.prompts import read_prompts
from trtcmp._core.quantization.recipes import Recipe
from trtcmp._runtime.backends import RUNTIMES, TENSORRT
from trtcmp._util import hardware
from trtcmp._util.console import warn
from trtcmp._util.errors import InputError, choose
from trtcmp._util.files import digest, versions

UNQUANTIZED = "none"
_PROMPTED_SIZE, _UNPROMPTED_SIZE = 32, 8
_UNPROMPTED = ("DDPMPipeline", "DDIMPipeline", "PNDMPipeline", "LDMPipeline")
_RESERVED = (REFERENCE, "controls", "pytorch", "source")
_FILE_ENDINGS = (".json", ".jsonl", ".xml", ".html", ".md", ".png")  # of the files beside a variant's folder
# Where a calibration may differ from the bundle's sampling, with the name in each one's option.
CALIBRATION_SAMPLING = {"height": "height", "width": "width", "num_inference_steps": "steps"}
CALIBRATION_OPTIONS = tuple(f"calibration_{field}" for field in CalibrationOptions.model_fields)
_SPARE_PROMPTS = 1000  # a bundle holds this many of a file's prompts even if it used fewer, for a rebuild


@dataclass(frozen=True)
class VariantConfig:
    """How one variant is built. A field that is None takes the build's own setting."""

    precision: str
    recipe: Recipe
    calibration: Calibration | None = None  # its sampling holds only what differs from the bundle's
    ranks: int = 1  # how many processes share a sample's tokens
    tensor_ranks: int = 1  # how many share the weights
    parent: str = REFERENCE
    derivation: Derivation | None = None  # what it changes in a parent other than the reference
    parent_key: str | None = None  # of that parent, once the derivation has been applied to it
    recipe_options: RecipeOptions | None = None  # those that gave `recipe`

    @classmethod
    def as_built(cls, name: str, variant: Variant, sampling: Sampling) -> Self:
        """Return the config that makes `variant` again from the reference. `sampling` is its bundle's."""
        if calibration := variant.calibration:
            if calibration.prompts == WITHHELD:
                raise InputError(
                    f"{name} was packed without its calibration prompts, so it cannot be made again. "
                    "Use the bundle that it was packed from."
                )
            calibration = calibration.with_(sampling=_own_sampling(_stored_options(calibration, sampling)))
        recipe = Recipe.parse(variant.recipe or {}, "The bundle's recipe")
        precision = variant.precision if variant.precision in PRECISIONS else UNQUANTIZED
        return cls(precision, recipe, calibration, variant.context_ranks, variant.tensor_ranks)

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
            tensor_ranks=self.derivation.tensor_ranks or base.tensor_ranks,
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


def variant_name(text: str) -> str:
    """Check a variant's name, and return it in lower case.

    Names become folders, in bundles and in runs, on file systems that may ignore case.
    """
    name = text.lower()
    if not re.fullmatch(VARIANT_NAME, name) or name.endswith("."):
        raise InputError(f"{text!r} cannot name a variant: use up to 64 letters, digits, - and _.")
    if name in _RESERVED or name.endswith(_FILE_ENDINGS):
        raise InputError(
            f"{text!r} cannot name a variant, since trtcmp's own files and folders have such names. Choose "
            f"one that is not {', '.join(_RESERVED)}, and does not end in {', '.join(_FILE_ENDINGS)}."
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
    """Decide how the model is sampled. An option that is not named stays as the bundle has it."""
    bundle_sampling = kept_sampling(config, previous, source) if previous else Sampling()
    layout = kept_layout(config, previous) if previous else ExportConfig()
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
    stored = CalibrationOptions()
    if previous:
        calibrations = [previous.calibration, *(v.calibration for v in previous.variants.values())]
        stored = _stored_options(next(filter(None, calibrations), None), previous.sampling)
    options = _updated_options(stored, config, _named_options(config))
    calibration = _calibration(source, options, gpu.name if gpu else "cpu")
    warn_of_large_seeds(calibration.samples)
    return CalibrationConfig(
        source,
        sampling,
        layout,
        _completed(calibration, sampling),
        config.offload,
        toolchain.weight_streaming,
        prequantized,
    )


def requested_calibration(
    config: BuildConfig, build: CalibrationConfig, name: str, previous: Manifest | None
) -> Calibration:
    """Return a variant's calibration: the options that the build names, laid over those that it had."""
    old = previous.variants[name].calibration if previous and name in previous.variants else None
    if old and old.prompts == WITHHELD and keeps(config, "calibration_prompts"):
        raise withheld_error("calibration_prompts")
    stored = _stored_options(old, previous.sampling) if previous else CalibrationOptions()
    options = [f"calibration_{field}" for field in stored.model_dump(exclude_defaults=True)]
    announce(name, [option for option in options if keeps(config, option)])
    assert build.calibration.options is not None  # it has the named values, so no file is read twice
    updated = _updated_options(stored, config, build.calibration.options)
    return _calibration(build.source, updated, build.calibration.device)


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


def _named_options(config: BuildConfig) -> CalibrationOptions:
    """Return the calibration options as the config has them, with the prompts of its file."""
    values = {field: getattr(config, f"calibration_{field}") for field in CalibrationOptions.model_fields}
    if (file := config.calibration_prompts) is not None:
        prompts = read_prompts(file)
        count = max(config.calibration_size or len(prompts), _SPARE_PROMPTS)
        rows = tuple((prompt.text, prompt.negative, prompt.seed) for prompt in prompts[:count])
        values["prompts"] = PromptFile(name=Path(file).name, count=len(prompts), rows=rows)
    return CalibrationOptions(**values)


def _stored_options(calibration: Calibration | None, sampling: Sampling) -> CalibrationOptions:
    """Return the options that gave a calibration, or else ones that give it again with this `sampling`."""
    if calibration is None or calibration.options:
        return (calibration and calibration.options) or CalibrationOptions()
    samples, seed = calibration.samples, calibration.first_seed
    if seed > MAX_SEED - calibration.size:  # it is the first prompt's own
        seed = CALIBRATION_SEED
    rows = tuple(
        (sample.prompt or "", sample.negative_prompt, None if sample.seed == seed + index else sample.seed)
        for index, sample in enumerate(samples)
    )
    usual_size = len({row[0] for row in rows}) or _PROMPTED_SIZE
    sizes = {word: getattr(calibration.sampling, field) for field, word in CALIBRATION_SAMPLING.items()}
    return CalibrationOptions(
        prompts=PromptFile(name=str(calibration.prompts), count=len(rows), rows=rows) if rows else None,
        size=None if calibration.size == usual_size and calibration.prompts else calibration.size,
        seed=None if seed == CALIBRATION_SEED else seed,
        budget=calibration.budget_gib,
        **{
            word: sizes[word]
            for field, word in CALIBRATION_SAMPLING.items()
            if sizes[word] != getattr(sampling, field)
        },
    )


def _updated_options(
    stored: CalibrationOptions, config: BuildConfig, named: CalibrationOptions
) -> CalibrationOptions:
    """Take each option from `named` if the build names it, and otherwise from `stored` unless it is reset."""
    return CalibrationOptions(
        **{field: value for field, value in stored if keeps(config, f"calibration_{field}")},
        **{field: value for field, value in named if is_named(config, f"calibration_{field}")},
    )


def _own_sampling(options: CalibrationOptions) -> Sampling:
    """Return the sampling options in which a calibration differs from its bundle."""
    return Sampling().updated({field: getattr(options, word) for field, word in CALIBRATION_SAMPLING.items()})


def _calibration(source: ModelRef, options: CalibrationOptions, device: str) -> Calibration:
    """Return the calibration that the options ask for. `_completed` fills in the rest."""
    file, usual_size = options.prompts, _PROMPTED_SIZE
    if file or source.pipeline_class in _UNPROMPTED:
        usual_size = file.count if file else _UNPROMPTED_SIZE
    size = options.size or usual_size
    if file and len(file.rows) < min(size, file.count):
        raise InputError(
            f"The bundle holds only the first {len(file.rows)} of the {file.count} prompts in {file.name}. "
            f"To calibrate on {size}, give --calibration-prompts again."
        )
    first_seed = CALIBRATION_SEED if options.seed is None else options.seed
    if not 0 <= first_seed <= MAX_SEED - size:
        raise InputError(f"--calibration-seed is {first_seed}, but must be from 0 to {MAX_SEED - size}.")
    samples = seeded([Prompt(*row) for row in file.rows] if file else [], size, first_seed)
    return Calibration(
        prompts=file.name if file else "built-in",
        prompts_digest="",
        size=size,
        first_seed=samples[0].seed if samples else first_seed,
        samples=samples,
        budget_gib=options.budget,
        sampling=_own_sampling(options),
        device=device,
        options=options,
    )


def _export_config(layout: ExportConfig, config: BuildConfig, sampling: Sampling) -> ExportConfig:
    """Return the bundle's export config with the changes that the options ask for."""
    if config.components is not None:
        layout = layout.with_(components=tuple(sorted({name.lower() for name in config.components})))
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
    requested = {name: getattr(config, option) for name, option in RANGE_OPTIONS.items()}
    ranges = layout.ranges | {name: ends for name, ends in requested.items() if ends is not None}
    for name, (least, most) in ranges.items():
        if not least <= (getattr(sampling, name) or 0) <= most:
            raise InputError(
                f"The shape range of {name} is {least} to {most}, so give {flag(name)} a value within it. "
                "The model is calibrated at that value, and the engines are tuned for it."
            )
        sampling.updated({name: least}).updated({name: most})  # refuses an end that is not a valid size
    return layout.with_(ranges={name: ends for name, ends in ranges.items() if ends[0] != ends[1]})
