"""The pipelines that engines go into: without the weights that they replace, unless a spec is `whole`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from trtcmp._bundle.manifest import REFERENCE
from trtcmp._core.errors import InputError
from trtcmp._engines import cuda, memory
from trtcmp._engines.runtimes import runtime_device
from trtcmp._inputs.sampling import Sample
from trtcmp._pipelines.own_sampler import as_pipeline
from trtcmp._pipelines.parts import Part
from trtcmp._pipelines.placement import check_vae_options
from trtcmp._pipelines.prompting import fitted_samples
from trtcmp._pipelines.tasks import for_task
from trtcmp._runner.fitted import check_fitted, settings_for
from trtcmp._runner.offload import place
from trtcmp._runner.preflight import check_requests
from trtcmp._runner.spec import Spec
from trtcmp._sources.loading import load_pipeline
from trtcmp._sources.modelopt_state import without_quantizers
from trtcmp._sources.source import source_for


class Pipelines:
    """Those of a command's specs. One is held at a time, so that two text encoders never share the device."""

    def __init__(self, specs: Sequence[Spec]) -> None:
        self._specs = specs
        self._held: dict[tuple[Path, bool], Any] = {}
        self._checked: set[Path] = set()  # for room on the GPU, before any engine took some

    def of(self, spec: Spec) -> Any:
        root = spec.bundle.root
        if (key := (root, spec.whole)) not in self._held:
            self.release()
            later = [each for each in self._specs if each.bundle.root == root and root not in self._checked]
            self._held[key] = host_pipeline(spec, later)
            self._checked.add(root)
        return self._held[key]

    def checked(self, samples: Sequence[Sample], *, prompts_given: bool) -> list[Sample]:
        """The samples as the model takes them. Refuses options that some bundle's engines cannot serve."""
        fitted = fitted_samples(self.of(self._specs[0]), samples, given=prompts_given)
        for spec in {(spec.bundle.root, spec.cfg_parallel): spec for spec in reversed(self._specs)}.values():
            check_requests(self.of(spec), spec, fitted[0])
        for spec in (spec for spec in self._specs if spec.schedule):
            check_fitted(spec, settings_for(self.of(spec), spec.sampling, fitted[0]))
        return fitted

    def release(self) -> None:
        self._held.clear()


def host_pipeline(spec: Spec, later: Sequence[Spec] = ()) -> Any:
    """Refuses now any of this bundle's `later` specs that the GPU will have no room for."""
    bundle, model, device = spec.bundle, spec.model, runtime_device(spec.runtime)
    components = bundle.manifest.variants[REFERENCE].components
    working = memory.working_bytes(bundle.manifest.served)

    def check_room(moving: Mapping[str, Any]) -> None:
        if cuda.on_gpu(device):
            whole, variants = any(s.whole for s in (spec, *later)), [s.name for s in later if not s.whole]
            memory.check_room(moving, working, whole=whole, bundle=bundle, variants=variants)

    def fitted(pipeline: Any) -> Any:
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
        source, getattr(torch, dtype), [] if spec.whole else [Part(name) for name in components]
    )
    pipeline = fitted(pipeline)
    check_room({} if spec.offload else memory.modules_of(pipeline))
    place(pipeline, device, working, offload=spec.offload)
    return pipeline
