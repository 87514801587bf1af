"""Loading the diffusers pipeline that hosts the engines, and checking that they can serve its calls."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, REFERENCE
from trtcmp._bundle.signature import Signature, TensorSpec
from trtcmp._config.sampling import Sample, flag
from trtcmp._core.device import cuda, memory
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.modelopt_state import without_quantizers
from trtcmp._core.loaders.source import rebuild_advice, source_for
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent
from trtcmp._core.pipelines.generation import VAE_SWITCHES, check_options, check_vae_options
from trtcmp._core.pipelines.offload import place
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.probing import Stop, try_out
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._runtime.backends import runtime_device
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.passed_model import check_passed_model
from trtcmp._runtime.patch_forward import prediction_shape
from trtcmp._runtime.runner import Runner, guidance_branches
from trtcmp._runtime.skipping import settings_for, validate_schedule
from trtcmp._util.errors import InputError


def check_requests(pipeline: Pipeline, run_config: RunConfig, sample: Sample) -> None:
    """Refuse options under which the pipeline makes calls that the engines cannot serve, opening none.

    The pipeline runs until it calls a denoiser, or with --cfg-parallel until both branches have started.
    """
    last = MAIN_DENOISERS if run_config.cfg_parallel else DENOISERS
    engines: Any = {
        name: _BlankEngine(component.call_signature, denoises=name in DENOISERS, stops=name in last)
        for name, component in run_config.variant.components.items()
    }
    runner = Runner(pipeline, engines, run_config.sampling, branches=guidance_branches(run_config))
    with runner.on_engines(run_config.sampling.batch_size):
        try_out(pipeline, run_config.sampling, sample)


class _BlankEngine:
    """Answers with zeros of the right shapes, or stops the pipeline when it is run."""

    def __init__(self, signature: Signature, *, denoises: bool, stops: bool) -> None:
        self.signature, self._denoises, self._stops = signature, denoises, stops

    def run(self, inputs: Tensors) -> Tensors:
        if self._stops:
            raise Stop
        self.start(inputs)
        return self.finish()

    def start(self, inputs: Tensors) -> None:
        self._inputs = inputs

    def finish(self) -> Tensors:
        return {spec.name: torch.zeros(self._shape(spec)) for spec in self.signature.outputs}

    def _shape(self, output: TensorSpec) -> list[int]:
        """Work out an output's shape. A text encoder's dynamic batch or length is that of its input."""
        if self._denoises:
            return prediction_shape(self.signature, output, self._inputs)
        tokens = next(iter(self._inputs.values()))
        limits = output.limits
        return [
            tokens.shape[min(axis, 1)] if least < most else least for axis, (least, most) in enumerate(limits)
        ]


class Pipelines:
    """The pipelines of one command. Only one is held at a time, so two text encoders never share the GPU."""

    def __init__(self, run_configs: Sequence[RunConfig]) -> None:
        self._run_configs = run_configs
        self._loaded: dict[tuple[Path, bool], Pipeline] = {}
        self._checked: set[Path] = set()  # bundles found to fit on the GPU, before any engine took memory

    def of(self, run_config: RunConfig) -> Pipeline:
        """Return the pipeline for a variant, and load it in place of the last one if that is another."""
        root = run_config.bundle.root
        if (key := (root, run_config.eager)) not in self._loaded:
            self.release()
            same_bundle = [other for other in self._run_configs if other.bundle.root == root]
            self._loaded[key] = host_pipeline(run_config, () if root in self._checked else same_bundle)
            self._checked.add(root)
        return self._loaded[key]

    def checked(self, samples: Sequence[Sample], *, prompts_given: bool) -> list[Sample]:
        """Return the samples with their prompts prepared, and refuse options that an engine cannot serve."""
        first = self._run_configs[0]
        prepared = prepare_prompts(self.of(first), samples, first.sampling, from_user=prompts_given)
        distinct = {(other.bundle.root, other.cfg_parallel): other for other in reversed(self._run_configs)}
        for run_config in distinct.values():
            check_requests(self.of(run_config), run_config, prepared[0])
        for run_config in self._run_configs:
            if run_config.schedule:
                settings = settings_for(self.of(run_config), run_config.sampling, prepared[0])
                validate_schedule(run_config, settings)
        return prepared

    def release(self) -> None:
        self._loaded.clear()


def host_pipeline(run_config: RunConfig, later: Sequence[RunConfig] = ()) -> Pipeline:
    """Load the pipeline, without the weights that its engines replace, and put it on the device.

    `later` lists the variants of this bundle that will run on it. If the GPU will have no room for one of
    them, that is refused now.
    """
    bundle, model, eager = run_config.bundle, run_config.model, run_config.eager
    device = runtime_device(run_config.runtime)
    components = bundle.manifest.variants[REFERENCE].components
    working_bytes = memory.working_bytes(bundle.manifest.served)

    def check_room(to_move: Mapping[str, torch.nn.Module]) -> None:
        if cuda.on_gpu(device):
            any_eager = eager or any(other.eager for other in later)
            variants = [other.name for other in later if not other.eager]
            memory.check_room(to_move, working_bytes, eager=any_eager, bundle=bundle, variants=variants)

    def for_sampling(pipeline: Pipeline) -> Pipeline:
        if "vae_decoder" in components:
            _check_vae_as_built(run_config)
        else:
            check_vae_options(pipeline, run_config.sampling, bundle.manifest.served)
        pipeline = for_task(pipeline, run_config.sampling)
        check_options(pipeline, run_config.sampling, bundle.sampling)
        return pipeline

    if model is not None and not isinstance(model, str | Path):
        if run_config.offload:
            raise InputError(
                "--offload would have no effect: a model that is loaded already stays where it is."
            )
        check_room({})
        pipeline = for_sampling(as_pipeline(without_quantizers(model) if eager else model))
        if run_config.deployed:
            check_passed_model(pipeline, bundle)
        return pipeline
    from_pack = model is None and bundle.manifest.packed.pipeline and not eager
    source = bundle.host_source() if from_pack else source_for(bundle, model)
    # On a GPU the pipeline has the denoiser's dtype, as it would when deployed. A CPU is quickest in FP32.
    dtype = next(iter(components.values())).dtype if cuda.on_gpu(device) else "float32"
    weightless = [] if eager else [PipelineComponent(name) for name in components]
    pipeline = for_sampling(load_pipeline(source, getattr(torch, dtype), weightless))
    check_room({} if run_config.offload else modules_of(pipeline))
    place(pipeline, device, working_bytes, offload=run_config.offload)
    return pipeline


def _check_vae_as_built(run_config: RunConfig) -> None:
    """Refuse another choice of tiling or slicing than the one that the decoder's engine was built for."""
    for option in VAE_SWITCHES:
        if (wanted := getattr(run_config.sampling, option)) != getattr(run_config.bundle.sampling, option):
            raise InputError(
                f"The VAE's decoder is an engine, which was built {'without' if wanted else 'with'} "
                f"{flag(option)}. To change that: "
                f"{rebuild_advice(run_config.bundle, run_config.model, **{option: wanted})}",
                option=option,
            )
