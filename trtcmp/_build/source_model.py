"""The stages of a build that need the source model. It is loaded once, in a child process."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from trtcmp._build.calibration import calibrate
from trtcmp._build.export import Export, check_split
from trtcmp._build.stages import (
    CalibrationConfig,
    CalibrationResult,
    ExportInput,
    GraphInfo,
    ShapeRanges,
    samples_of,
)
from trtcmp._bundle.calls import load_group
from trtcmp._bundle.manifest import MAIN_DENOISERS, ComponentInfo
from trtcmp._config.sampling import Sample, Sampling
from trtcmp._core.device import cuda, memory
from trtcmp._core.loaders.loading import check_files, load_pipeline, natural_dtype, weightless
from trtcmp._core.loaders.modelopt_files import by_denoiser
from trtcmp._core.loaders.modelopt_state import checkpoints, without_quantizers
from trtcmp._core.pipelines.calls import split_result
from trtcmp._core.pipelines.components import (
    PipelineComponent,
    find_components,
    run_call,
    unbuilt_denoisers,
    widen_components,
)
from trtcmp._core.pipelines.family import family_of, small_call
from trtcmp._core.pipelines.generation import check_vae_options, default_size, guided
from trtcmp._core.pipelines.offload import enable_offload, place
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.probing import Probe, probe
from trtcmp._core.pipelines.prompts import Lengths, prepare_prompts, prompt_lengths, quiet_libraries
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._core.quantization.corrections import Denoiser
from trtcmp._core.quantization.quantize import quantize
from trtcmp._core.quantization.recipes import QuantizeArgs
from trtcmp._core.quantization.statistics import CALLS, kept_calls
from trtcmp._util.console import say, warn
from trtcmp._util.errors import InputError
from trtcmp._util.files import digest

_SMALL_CALL = {"height": 128, "width": 128, "num_frames": 9}
_USUAL_SIDE = 1024


def _working_bytes(pipeline: Pipeline, job: CalibrationConfig) -> int:
    """Before the pipeline has run, so a size that is left to it is a guess."""
    side = default_size(pipeline) or _USUAL_SIDE
    frames = getattr(inspect.signature(pipeline.__call__).parameters.get("num_frames"), "default", None)
    frames = frames if isinstance(frames, int) else 1
    usual = {"batch_size": 1, "height": side, "width": side, "num_frames": frames}
    samplings = (job.sampling, job.calibration.sampling)
    sizes = {name: max(getattr(each, name) or size for each in samplings) for name, size in usual.items()}
    return memory.working_bytes({name: (size, size) for name, size in sizes.items()} | job.layout.ranges)


def _check_room(pipeline: Pipeline, built: Sequence[str], working_bytes: int, job: CalibrationConfig) -> None:
    memory.release_memory()
    weights, free = (
        sum(memory.weight_bytes(PipelineComponent(name).module(pipeline)) for name in built),
        cuda.free_bytes(),
    )
    flags = ["--no-swap-lora"] * job.layout.swap_lora + ["--weight-streaming"] * (not job.weight_streaming)
    advice = ""
    if weights + working_bytes > free and flags:
        advice = (
            f"The {memory.gib(weights)} of {', '.join(built)} leave too little of the GPU's free "
            f"{memory.gib(free)} to work in. To run here, the reference needs {' '.join(flags)}."
        )
    modules = {} if job.offload else modules_of(pipeline)
    memory.check_room(modules, working_bytes, whole=True, advice=advice)
    if advice:
        say(advice)


class SourceModel:
    def __init__(self, job: CalibrationConfig, pipeline: Any = None) -> None:
        """`pipeline` is the user's own object, which is used as it is and left as it was."""
        self._job, self._given = job, pipeline
        self._small: dict[str, dict[str, Probe]] | None = None
        if pipeline is None:
            self._dtype = natural_dtype(job.source)
            # 16-bit convolutions on a CPU are many times slower than FP32 ones.
            on_gpu = cuda.available()
            dtype = job.layout.dtype or self._dtype if on_gpu else "float32"
            pipeline = for_task(load_pipeline(job.source, getattr(torch, dtype)), job.sampling)
            self._working_bytes = _working_bytes(pipeline, job)
            built = [part.name for part in find_components(pipeline, job.layout.components)]
            if on_gpu:
                widen_components(pipeline, built, job.layout.precisions)
            device = cuda.device() if on_gpu else torch.device("cpu")
            if cuda.on_gpu(device):
                _check_room(pipeline, built, self._working_bytes, job)
            place(pipeline, device, self._working_bytes, offload=job.offload)
        else:
            pipeline = for_task(as_pipeline(without_quantizers(pipeline)), job.sampling)
            weight = next(find_components(pipeline)[0].module(pipeline).parameters())
            own = str(weight.dtype).removeprefix("torch.")
            self._dtype = own if own in ("float16", "bfloat16") else family_of(pipeline).dtype
        self._pipeline = pipeline
        self._parts = {part.name: part for part in find_components(pipeline, job.layout.components)}
        check_vae_options(pipeline, job.sampling, job.layout.ranges, self._parts)
        self._samples = prepare_prompts(
            pipeline, samples_of(job.calibration), given=bool(job.calibration.samples)
        )

    def survey(self) -> dict[str, ComponentInfo]:
        """All that can be known before calibrating, so that mistakes are refused first."""
        recorded = {}
        for name, found in self._own_probes.items():
            part, module = self._parts[name], self._parts[name].module(self._pipeline)
            skip_list = family_of(self._pipeline).skip_list(module) if part.role == "denoiser" else ()
            recorded[name] = ComponentInfo(
                key=self._job.key,
                role=part.role,
                dtype=self._dtype,
                skip_list=tuple(skip_list),
                parameters=sum(parameter.numel() for parameter in module.parameters()),
                shapes=digest(
                    found.call.shapes(), found.call.frozen(), *["any prompt"] * bool(self._lengths.ends)
                ),
                layers=found.layers,
                controls=f"controls/{name}.safetensors",
                control_calls=(),
            )
        _ = self._range_probes  # an end that the model cannot take is a mistake too
        self._check_calibration_steps()
        return recorded

    def _check_calibration_steps(self) -> None:
        """Where denoisers take turns, too few steps would leave one of them uncalibrated."""
        sampling, denoisers = self._job.calibration.sampling, find_components(self._pipeline)
        if len(denoisers) > 1 and sampling.num_inference_steps != self._job.sampling.num_inference_steps:
            first = self._samples[0]
            probe(
                self._pipeline, denoisers, sampling, first, for_shapes=True, steps_flag="--calibration-steps"
            )

    def calibrate(self, folder: Path) -> CalibrationResult:
        job, surveyed = self._job, self.survey()
        for name in unbuilt_denoisers(self._pipeline):
            warn(f"{name} looks like another denoiser, but gets no engine: it stays in PyTorch, unquantized.")
        recording = calibrate(self._pipeline, surveyed, job, self._samples, folder)
        if job.source.loras and self._given is None:
            recording = recording.with_(lora_matches=check_files(job.source))
        self._drop_other_components(recording.served)
        return recording

    def _drop_other_components(self, served: ShapeRanges) -> None:
        """Make the last calls that need the whole pipeline, then free the weights that no graph takes."""
        if self._given is None and not cuda.available():  # a GPU holds them outside the host's memory
            _ = self._other_probes(served), self._calibration_probes
            needed = {part.attribute for part in self._parts.values()}
            for name, component in self._pipeline.components.items():
                if name not in needed and isinstance(component, torch.nn.Module):
                    weightless(component, torch.float32)

    def check_split(self, ranks: int) -> None:
        for name in filter(self._parts.get, MAIN_DENOISERS):
            check_split(self._pipeline, self._parts[name], self._own_probes[name], ranks)

    def export(self, args: ExportInput, golden_calls: Path, served: ShapeRanges, folder: Path) -> GraphInfo:
        """Write a component's unquantized graph in `folder`."""
        name = args.component
        others = {label: probes[name] for label, probes in self._other_probes(served).items()}
        own = replace(self._own_probes[name], call=self._lengths.traced[name].call)
        golden_call = load_group(golden_calls, "0")
        graph = Export(self._pipeline, self._parts[name], args.dtype, own, others, golden_call, folder)
        return graph.split(args.ranks) if args.ranks > 1 else graph.whole()

    def quantize(
        self, name: str, args: QuantizeArgs, unquantized: GraphInfo, calibration: Path, folder: Path
    ) -> GraphInfo:
        """Write a component's quantized graph in `folder`, from the files in a calibration's folder."""
        statistics = calibration / f"{name}.statistics.safetensors"
        denoisers = [part.name for part in self._parts.values() if part.role == "denoiser"]
        checkpoint = by_denoiser(checkpoints(self._job.source, self._given), denoisers).get(name)
        fields = quantize(self._replayable(name, calibration), statistics, args, checkpoint, folder)
        return GraphInfo(**dict(unquantized) | fields)

    def _replayable(self, name: str, calibration: Path) -> Denoiser:
        module, first = self._parts[name].module(self._pipeline), self._calibration_probes[name].call
        if self._given is None and cuda.on_gpu(self._pipeline._execution_device):
            enable_offload(self._pipeline, self._working_bytes)  # the idle components make room

        def run(inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
            call = replace(first, tensors=inputs)
            return split_result(run_call(self._pipeline, self._parts[name], call, module))[0]

        with_guidance = partial(guided, self._pipeline, self._job.calibration.sampling)
        kept = kept_calls(calibration / CALLS, name)
        return Denoiser(module, run, kept, guided=with_guidance, shapes=self._own_probes[name].shapes)

    def _probe(
        self, sampling: Sampling, sample: Sample | None = None, *, for_shapes: bool
    ) -> dict[str, Probe]:
        parts = list(self._parts.values())
        return probe(self._pipeline, parts, sampling, sample or self._samples[0], for_shapes=for_shapes)

    @cached_property
    def _lengths(self) -> Lengths:
        with_prompt = partial(self._probe, self._job.sampling, for_shapes=True)
        return prompt_lengths(self._pipeline, self._samples[0], self._own_probes, with_prompt)

    @cached_property
    def _own_probes(self) -> dict[str, Probe]:
        return self._probe(self._job.sampling, for_shapes=True)

    @cached_property
    def _calibration_probes(self) -> dict[str, Probe]:
        """For calibration's own constants, where it ran at another size."""
        if self._job.calibration.sampling == self._job.sampling.with_(latents=None):
            return self._own_probes
        return self._probe(self._job.calibration.sampling, for_shapes=True)

    @cached_property
    def _range_probes(self) -> dict[str, dict[str, Probe]]:
        sampling, ranges = self._job.sampling.with_(latents=None), self._job.layout.ranges
        halving = self._job.layout.cfg_parallel
        samples = self._lengths.ends or [self._samples[0]] * 2 * bool(ranges or halving)
        sizes = [{name: ends[end] for name, ends in ranges.items()} for end in (0, 1)]
        with quiet_libraries():
            ends = {
                label: self._probe(sampling.with_(**size), sample, for_shapes=False)
                for label, size, sample in zip(("least", "most"), sizes, samples, strict=False)
            }
        for name in filter(self._parts.get, MAIN_DENOISERS) if halving else ():
            least = ends["least"][name]
            ends["least"][name] = least.of_one_branch(sampling.with_(**sizes[0]).batch_size)
            if ends["least"][name] is least:
                warn(f"The {name} has no batched guidance, so --cfg-parallel changes nothing in it.")
        return ends

    def _other_probes(self, served: ShapeRanges) -> dict[str, dict[str, Probe]]:
        """The ranges' ends, or else a cheap real call at untraced shapes, if the model takes one."""
        if self._small is None and not self._range_probes:
            sizes = {name: min(served[name][0], most) for name, most in _SMALL_CALL.items() if name in served}
            if all(size == served[name][0] for name, size in sizes.items()):
                sizes = {}  # small already, and the pipeline may take no size
            batch_size = 1 if self._job.sampling.batch_size > 1 else 2
            small = self._job.sampling.with_(latents=None, batch_size=batch_size, **sizes)
            small = small.updated({"pipeline_args": small_call(self._pipeline)})
            self._small = {}
            with suppress(InputError):
                self._small["small"] = self._probe(small, for_shapes=False)
        return self._small or self._range_probes
