"""Runs the stages of a build that need the source model, which a worker loads once and holds."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import cast

import torch

from trtcmp._build.calibration import calibrate
from trtcmp._build.export import Export, check_split
from trtcmp._build.pace import guess_pace
from trtcmp._build.stages import (
    CalibrationConfig,
    CalibrationResult,
    ExportInput,
    GraphInfo,
    Pace,
    ShapeRanges,
    samples_of,
    statistics_file,
)
from trtcmp._bundle.calls import load_group
from trtcmp._bundle.manifest import MAIN_DENOISERS, ComponentInfo
from trtcmp._bundle.signature import Signature
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda, memory
from trtcmp._core.loaders.loading import check_files, load_pipeline, natural_dtype
from trtcmp._core.loaders.modelopt_files import by_denoiser
from trtcmp._core.loaders.modelopt_state import checkpoints, without_quantizers
from trtcmp._core.loaders.weightless import drop_weights
from trtcmp._core.pipelines.calls import Call, split_result
from trtcmp._core.pipelines.components import (
    PipelineComponent,
    find_components,
    run_call,
    unbuilt_denoisers,
    widen_components,
)
from trtcmp._core.pipelines.family import family_of, small_call
from trtcmp._core.pipelines.generation import (
    check_options,
    check_vae_options,
    configured,
    default_size,
    guided,
)
from trtcmp._core.pipelines.model import Model
from trtcmp._core.pipelines.modifications import refuse_altering_hooks, refuse_modifications
from trtcmp._core.pipelines.offload import enable_offload, place
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.probing import Probe, probe
from trtcmp._core.pipelines.prompts import (
    PromptLengths,
    prepare_prompts,
    prompt_lengths,
    silenced_library_logs,
)
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._core.quantization.corrections import Denoiser
from trtcmp._core.quantization.moments import Moments
from trtcmp._core.quantization.quantize import quantize
from trtcmp._core.quantization.recipes import QuantizeArgs
from trtcmp._core.quantization.statistics import CALLS, kept_calls
from trtcmp._util.console import format_bytes, say, warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest

_SMALL_CALL = {"height": 128, "width": 128, "num_frames": 9}
_USUAL_SIZE = 1024


def _working_bytes(pipeline: Pipeline, config: CalibrationConfig) -> int:
    """Estimate the memory that sampling needs beside the weights.

    The pipeline has not run yet, so a size that is left to it is a guess.
    """
    pixels = default_size(pipeline) or _USUAL_SIZE
    frames = getattr(inspect.signature(pipeline.__call__).parameters.get("num_frames"), "default", None)
    frames = frames if isinstance(frames, int) else 1
    sizes = {
        name: max(
            getattr(config.sampling, name) or usual, getattr(config.calibration.sampling, name) or usual
        )
        for name, usual in {"batch_size": 1, "height": pixels, "width": pixels, "num_frames": frames}.items()
    }
    return memory.working_bytes({name: (size, size) for name, size in sizes.items()} | config.layout.ranges)


def _check_room(
    pipeline: Pipeline, built: Sequence[str], working_bytes: int, config: CalibrationConfig
) -> None:
    """Refuse a pipeline that does not fit the GPU, and name the flags that its engines will need there."""
    memory.release_memory()
    weights = sum(memory.weight_bytes(PipelineComponent(name).module(pipeline)) for name in built)
    free = cuda.free_bytes()
    remedies = {"--no-swap-lora": config.layout.swap_lora, "--weight-streaming": not config.weight_streaming}
    flags = [flag for flag, helps in remedies.items() if helps]
    advice = ""
    if weights + working_bytes > free and flags:
        advice = (
            f"The {format_bytes(weights)} of {', '.join(built)} leave too little of the GPU's free "
            f"{format_bytes(free)} to work in. To run here, the reference needs {' '.join(flags)}."
        )
    modules = {} if config.offload else modules_of(pipeline)
    memory.check_room(modules, working_bytes, eager=True, advice=advice)
    if advice:
        say(advice)


class SourceModel:
    """Holds the loaded pipeline. A probe is one recorded call of a component, with its outputs and layers."""

    def __init__(self, config: CalibrationConfig, user_pipeline: object = None) -> None:
        """Load the model, unless the user's own pipeline is given. That is used as it is, and not changed."""
        self._config, self._user_pipeline = config, user_pipeline
        self._moments: dict[str, dict[str, Moments]] = {}  # by component, shared by all its precisions
        self._small_probes: dict[str, dict[str, Probe]] | None = None
        if user_pipeline is None:
            self._dtype = natural_dtype(config.source)
            # 16-bit convolutions on a CPU are many times slower than FP32 ones.
            on_gpu = cuda.available()
            dtype = config.layout.dtype or self._dtype if on_gpu else "float32"
            pipeline = for_task(load_pipeline(config.source, getattr(torch, dtype)), config.sampling)
            self._working_bytes = _working_bytes(pipeline, config)
            built = [component.name for component in find_components(pipeline, config.layout.components)]
            if on_gpu:
                widen_components(pipeline, built, config.layout.precisions)
            device = cuda.device() if on_gpu else torch.device("cpu")
            if cuda.on_gpu(device):
                _check_room(pipeline, built, self._working_bytes, config)
            place(pipeline, device, self._working_bytes, offload=config.offload)
        else:
            unquantized = without_quantizers(cast(Pipeline | Model, user_pipeline))
            pipeline = for_task(as_pipeline(unquantized), config.sampling)
            for component in find_components(pipeline, config.layout.components):
                refuse_modifications(pipeline, component)
            weight = next(find_components(pipeline)[0].module(pipeline).parameters())
            loaded_dtype = str(weight.dtype).removeprefix("torch.")
            self._dtype = (
                loaded_dtype if loaded_dtype in ("float16", "bfloat16") else family_of(pipeline).dtype
            )
        self._pipeline = pipeline
        self._components = {
            component.name: component for component in find_components(pipeline, config.layout.components)
        }
        check_vae_options(pipeline, config.sampling, config.layout.ranges)
        check_options(pipeline, config.sampling)
        self._samples = prepare_prompts(
            pipeline,
            samples_of(config.calibration),
            config.sampling,
            from_user=bool(config.calibration.samples),
        )

    def survey(self) -> dict[str, ComponentInfo]:
        """Return all that can be known before calibrating, so that mistakes are refused first."""
        recorded, any_length = {}, ["any prompt"] if self._lengths.ends else []
        for name, probed in self._probes.items():
            component, module = self._components[name], self._components[name].module(self._pipeline)
            refuse_altering_hooks(self._pipeline, component, partial(self._real_call, name))
            skip_list = family_of(self._pipeline).skip_list(module) if component.role == "denoiser" else ()
            recorded[name] = ComponentInfo(
                key=self._config.key,
                role=component.role,
                dtype=self._dtype,
                skip_list=tuple(skip_list),
                parameters=sum(parameter.numel() for parameter in module.parameters()),
                shapes=digest(probed.call.shapes(), probed.call.frozen(), *any_length),
                layers=probed.layers,
                controls=f"controls/{name}.safetensors",
                control_calls=(),
            )
        _ = self._range_probes  # refuses a shape range whose end the model cannot take
        self._check_calibration_steps()
        return recorded

    def calls(self) -> dict[str, Signature]:
        """Return the signature that each component's graph will have, without exporting any."""
        return {
            name: Export(
                self._pipeline,
                component,
                self._dtype,
                self._probes[name],
                {label: probes[name] for label, probes in self._range_probes.items()},
                {},
                Path(),
            ).signature
            for name, component in self._components.items()
        }

    def pace(self) -> Pace:
        """Guess how fast calibration and the corrections will go."""
        denoiser = next(name for name, component in self._components.items() if component.role == "denoiser")
        return guess_pace(
            self._pipeline, self._calibration_probes[denoiser], self._config.calibration.sampling
        )

    def _real_call(self, name: str) -> Call:
        return self._probe(self._config.sampling, for_shapes=False)[name].call

    def _check_calibration_steps(self) -> None:
        """Refuse too few calibration steps to reach each of the denoisers that take turns."""
        sampling, denoisers = self._config.calibration.sampling, find_components(self._pipeline)
        if len(denoisers) > 1 and sampling.num_inference_steps != self._config.sampling.num_inference_steps:
            first = self._samples[0]
            probe(
                self._pipeline, denoisers, sampling, first, for_shapes=True, steps_flag="--calibration-steps"
            )

    def calibrate(self, folder: Path) -> CalibrationResult:
        """Calibrate, and write the files that later stages read in `folder`."""
        config, surveyed = self._config, self.survey()
        for name in unbuilt_denoisers(self._pipeline):
            warn(f"{name} looks like another denoiser, but gets no engine: it stays in PyTorch, unquantized.")
        recording = calibrate(self._pipeline, surveyed, config, self._samples, folder)
        if config.source.loras and self._user_pipeline is None:
            recording = recording.with_(lora_matches=check_files(config.source))
        self._drop_other_components(recording.served)
        return recording

    def _drop_other_components(self, served: ShapeRanges) -> None:
        """Make the last calls that need the whole pipeline, then free the weights that no graph takes."""
        if self._user_pipeline is None and not cuda.available():  # a GPU holds them outside the host's memory
            _ = self._other_probes(served), self._calibration_probes
            needed = {component.attribute for component in self._components.values()}
            for name, module in modules_of(self._pipeline).items():
                if name not in needed:
                    drop_weights(module, torch.float32)

    def check_split(self, ranks: int, tensor_ranks: int) -> None:
        """Refuse a denoiser whose tokens or weights cannot be split over so many ranks."""
        for name in filter(self._components.get, MAIN_DENOISERS):
            check_split(self._pipeline, self._components[name], self._probes[name], ranks, tensor_ranks)

    def export(self, args: ExportInput, golden_calls: Path, served: ShapeRanges, folder: Path) -> GraphInfo:
        """Write a component's unquantized graph in `folder`."""
        name = args.component
        others = {label: probes[name] for label, probes in self._other_probes(served).items()}
        traced = replace(self._probes[name], call=self._lengths.traced[name].call)
        golden_call = load_group(golden_calls, "0")
        graph = Export(
            self._pipeline, self._components[name], args.dtype, traced, others, golden_call, folder
        )
        with configured(self._pipeline, self._config.sampling):  # which may have the VAE work in tiles
            return graph.split(args.ranks, args.tensor_ranks) if args.ranks > 1 else graph.unsharded()

    def vae(self) -> torch.nn.Module:
        return self._pipeline.vae

    def quantize(
        self, name: str, args: QuantizeArgs, unquantized: GraphInfo, calibration: Path, folder: Path
    ) -> GraphInfo:
        """Write a component's quantized graph in `folder`, from the files in a calibration's folder."""
        statistics = statistics_file(calibration, name)
        denoisers = [
            component.name for component in self._components.values() if component.role == "denoiser"
        ]
        checkpoint = by_denoiser(checkpoints(self._config.source, self._user_pipeline), denoisers).get(name)
        fields = quantize(self._replayable(name, calibration), statistics, args, checkpoint, folder)
        return GraphInfo(**dict(unquantized) | fields)

    def _replayable(self, name: str, calibration: Path) -> Denoiser:
        """Return a component with the means to run it again on the inputs that calibration kept."""
        module, first = self._components[name].module(self._pipeline), self._calibration_probes[name].call
        if self._user_pipeline is None and cuda.on_gpu(self._pipeline._execution_device):
            enable_offload(self._pipeline, self._working_bytes)  # the idle components make room

        def run(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            call = replace(first, tensors=inputs)
            return split_result(run_call(self._pipeline, self._components[name], call, module))[0]

        with_guidance = partial(guided, self._pipeline, self._config.calibration.sampling)
        calls = kept_calls(calibration / CALLS, name)
        moments = self._moments.setdefault(name, {})
        return Denoiser(module, run, calls, with_guidance, self._probes[name].shapes, moments)

    def _probe(
        self, sampling: Sampling, sample: Sample | None = None, *, for_shapes: bool
    ) -> dict[str, Probe]:
        components = list(self._components.values())
        return probe(self._pipeline, components, sampling, sample or self._samples[0], for_shapes=for_shapes)

    @cached_property
    def _lengths(self) -> PromptLengths:
        with_prompt = partial(self._probe, self._config.sampling, for_shapes=True)
        return prompt_lengths(self._pipeline, self._samples[0], self._probes, with_prompt)

    @cached_property
    def _probes(self) -> dict[str, Probe]:
        """Each component's probe at the bundle's sampling."""
        return self._probe(self._config.sampling, for_shapes=True)

    @cached_property
    def _calibration_probes(self) -> dict[str, Probe]:
        """The probes at calibration's sampling, whose constants differ if it has another size."""
        if self._config.calibration.sampling == self._config.sampling.with_(latents=None):
            return self._probes
        return self._probe(self._config.calibration.sampling, for_shapes=True)

    @cached_property
    def _range_probes(self) -> dict[str, dict[str, Probe]]:
        """The probes at the "least" and "most" ends of the shape ranges. Empty if the shapes are static."""
        sampling, ranges = self._config.sampling.with_(latents=None), self._config.layout.ranges
        cfg_parallel = self._config.layout.cfg_parallel
        if not (self._lengths.ends or ranges or cfg_parallel):
            return {}
        samples = self._lengths.ends or [self._samples[0], self._samples[0]]
        sizes = [{name: ends[end] for name, ends in ranges.items()} for end in (0, 1)]
        with silenced_library_logs():
            ends = {
                label: self._probe(sampling.with_(**size), sample, for_shapes=False)
                for label, size, sample in zip(("least", "most"), sizes, samples, strict=True)
            }
        for name in filter(self._components.get, MAIN_DENOISERS) if cfg_parallel else ():
            least = ends["least"][name]
            ends["least"][name] = least.of_one_branch(sampling.with_(**sizes[0]).batch_size)
            if ends["least"][name] is least:
                warn(f"The {name} has no batched guidance, so --cfg-parallel changes nothing in it.")
        return ends

    def _other_probes(self, served: ShapeRanges) -> dict[str, dict[str, Probe]]:
        """Return real calls at other shapes than the traced ones, to check a graph with.

        These are the ends of the shape ranges, or else one small call, if the model takes one.
        """
        if self._small_probes is None and not self._range_probes:
            sizes = {name: min(served[name][0], most) for name, most in _SMALL_CALL.items() if name in served}
            if all(size == served[name][0] for name, size in sizes.items()):
                sizes = {}  # small already, and the pipeline may take no size
            batch_size = 1 if self._config.sampling.batch_size > 1 else 2
            small = self._config.sampling.with_(latents=None, batch_size=batch_size, **sizes)
            small = small.updated({"pipeline_args": small_call(self._pipeline)})
            self._small_probes = {}
            with suppress(InputError):
                self._small_probes["small"] = self._probe(small, for_shapes=False)
        return self._small_probes or self._range_probes
