"""Loading the diffusers pipeline that hosts the engines, and checking that they can serve its calls."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from trtcmp._bundle.manifest import MAIN_DENOISERS, REFERENCE, Signature, TensorSpec
from trtcmp._config.sampling import Sample
from trtcmp._core.device import cuda, memory
from trtcmp._core.loaders.loading import load_pipeline
from trtcmp._core.loaders.modelopt_state import without_quantizers
from trtcmp._core.loaders.source import source_for
from trtcmp._core.pipelines.components import DENOISERS, PipelineComponent
from trtcmp._core.pipelines.generation import check_vae_options
from trtcmp._core.pipelines.offload import place
from trtcmp._core.pipelines.own_sampler import as_pipeline
from trtcmp._core.pipelines.probing import Stop, try_out
from trtcmp._core.pipelines.prompts import prepare_prompts
from trtcmp._core.pipelines.protocol import Pipeline, modules_of
from trtcmp._core.pipelines.tasks import for_task
from trtcmp._leaves.ranks.guidance import Branches, Outputs
from trtcmp._runtime.backends import runtime_device
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.patch_forward import patch_forward, prediction_shape
from trtcmp._runtime.skipping import settings_for, validate_schedule
from trtcmp._util.errors import InputError


def check_requests(pipeline: Pipeline, spec: RunConfig, sample: Sample) -> None:
    """The pipeline runs until it calls a denoiser, or until both guidance branches are at work."""
    branches, last = (Branches(spec.bundle), MAIN_DENOISERS) if spec.cfg_parallel else (None, DENOISERS)
    engines: Any = {
        name: _Blank(each.signature, denoises=name in DENOISERS, stops=name in last)
        for name, each in spec.variant.components.items()
    }
    with (
        patch_forward(pipeline, engines, branches=branches),
        branches.batch(spec.sampling.batch_size) if branches else nullcontext(),
    ):
        try_out(pipeline, spec.sampling, sample)


class _Blank:
    def __init__(self, signature: Signature, *, denoises: bool, stops: bool) -> None:
        self.signature, self._denoises, self._stops = signature, denoises, stops

    def run(self, inputs: Tensors) -> Outputs:
        if self._stops:
            raise Stop
        self.start(inputs)
        return self.finish()

    def start(self, inputs: Tensors) -> None:
        self._inputs = inputs

    def finish(self) -> Outputs:
        return {spec.name: torch.zeros(self._shape(spec)) for spec in self.signature.outputs}

    def _shape(self, output: TensorSpec) -> list[int]:
        """Where a text encoder's batch or length is free, it is that of its input."""
        if self._denoises:
            return prediction_shape(self.signature, output, self._inputs)
        tokens = next(iter(self._inputs.values()))
        ends = zip(output.min_shape or output.shape, output.max_shape or output.shape, strict=True)
        return [
            tokens.shape[min(axis, 1)] if least < most else least for axis, (least, most) in enumerate(ends)
        ]


class Pipelines:
    """Those of a command's specs. One is held at a time, so that two text encoders never share the device."""

    def __init__(self, specs: Sequence[RunConfig]) -> None:
        self._specs = specs
        self._held: dict[tuple[Path, bool], Any] = {}
        self._checked: set[Path] = set()  # for room on the GPU, before any engine took some

    def of(self, spec: RunConfig) -> Any:
        root = spec.bundle.root
        if (key := (root, spec.whole)) not in self._held:
            self.release()
            later = [each for each in self._specs if each.bundle.root == root and root not in self._checked]
            self._held[key] = host_pipeline(spec, later)
            self._checked.add(root)
        return self._held[key]

    def checked(self, samples: Sequence[Sample], *, prompts_given: bool) -> list[Sample]:
        """The samples as the model takes them. Refuses options that some bundle's engines cannot serve."""
        fitted = prepare_prompts(self.of(self._specs[0]), samples, given=prompts_given)
        for spec in {(spec.bundle.root, spec.cfg_parallel): spec for spec in reversed(self._specs)}.values():
            check_requests(self.of(spec), spec, fitted[0])
        for spec in (spec for spec in self._specs if spec.schedule):
            validate_schedule(spec, settings_for(self.of(spec), spec.sampling, fitted[0]))
        return fitted

    def release(self) -> None:
        self._held.clear()


def host_pipeline(spec: RunConfig, later: Sequence[RunConfig] = ()) -> Any:
    """Refuses now any of this bundle's `later` specs that the GPU will have no room for."""
    bundle, model, device = spec.bundle, spec.model, runtime_device(spec.runtime)
    components = bundle.manifest.variants[REFERENCE].components
    working = memory.working_bytes(bundle.manifest.served)

    def check_room(moving: Mapping[str, Any]) -> None:
        if cuda.on_gpu(device):
            whole, variants = any(s.whole for s in (spec, *later)), [s.name for s in later if not s.whole]
            memory.check_room(moving, working, whole=whole, bundle=bundle, variants=variants)

    def fitted(pipeline: Pipeline) -> Any:
        check_vae_options(pipeline, spec.sampling, bundle.manifest.served, components)
        return for_task(pipeline, spec.sampling)

    if model is not None and not isinstance(model, str | Path):
        if spec.offload:
            raise InputError(
                "--offload would have no effect: a model that is loaded already stays where it is."
            )
        check_room({})
        return fitted(as_pipeline(without_quantizers(model) if spec.whole else model))
    from_pack = model is None and bundle.manifest.packed.pipeline and not spec.whole
    source = bundle.host_source() if from_pack else source_for(bundle, model)
    # On a GPU the pipeline has the denoiser's type, as it would when deployed. A CPU is quickest in FP32.
    dtype = next(iter(components.values())).dtype if cuda.on_gpu(device) else "float32"
    pipeline = load_pipeline(
        source, getattr(torch, dtype), [] if spec.whole else [PipelineComponent(name) for name in components]
    )
    pipeline = fitted(pipeline)
    check_room({} if spec.offload else modules_of(pipeline))
    place(pipeline, device, working, offload=spec.offload)
    return pipeline
