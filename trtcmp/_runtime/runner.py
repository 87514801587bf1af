"""Making samples with one variant of a bundle."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from trtcmp._bundle.manifest import REFERENCE, Source
from trtcmp._bundle.store import Bundle
from trtcmp._errors import InputError
from trtcmp._models.loading import load_pipeline
from trtcmp._models.parts import Part
from trtcmp._models.placement import place
from trtcmp._models.running import Generated, generate
from trtcmp._models.source import resolve
from trtcmp._runtime import cuda
from trtcmp._runtime.runtimes import open_engines
from trtcmp._runtime.swap import Engines, FaultWatch, swapped_in
from trtcmp._sampling import Sample, Sampling


@dataclass(frozen=True)
class Runner:
    pipeline: Any
    variant: Engines
    sampling: Sampling

    def generate(self, samples: Sequence[Sample]) -> tuple[list[Generated], str | None]:
        """One batch, and where it first went to NaN or infinity, if it did."""
        watch = FaultWatch()
        with swapped_in(self.pipeline, self.variant, watch):
            outputs = generate(self.pipeline, self.sampling, samples)
        return outputs, watch.fault()


@contextmanager
def open_runner(
    pipeline: Any, bundle: Bundle, variant: str, runtime: str, sampling: Sampling
) -> Iterator[Runner]:
    components = bundle.manifest.variants[variant].components
    with open_engines(bundle, variant, runtime) as engines:
        yield Runner(
            pipeline, Engines(engines, {name: c.signature for name, c in components.items()}), sampling
        )


def host_pipeline(
    bundle: Bundle, device: torch.device, model: Any = None, *, offload: bool = False, whole: bool = False
) -> Any:
    """The pipeline that the bundle's engines go into: without the weights that they replace, unless `whole`.

    `model` overrides the bundle's source: a Hub id, a path, or a pipeline, which is used as it is.
    """
    source: Source = bundle.manifest.source
    components = bundle.manifest.variants[REFERENCE].components
    if model is not None and not isinstance(model, str | Path):
        return model
    if model is not None:
        moved = resolve(model, weight_variant=source.weight_variant, allow_pickle=source.allow_pickle)
        if moved.pipeline_class != source.pipeline_class:
            raise InputError(
                f"{model} is a {moved.pipeline_class}, but {bundle.root} is of a {source.pipeline_class}."
            )
        source = source.with_(model=moved.model, kind=moved.kind, revision=moved.revision)
    elif source.model is None:
        raise InputError(
            f"{bundle.root} was built from a pipeline in Python. Pass that as model=, or its folder as --model."
        )
    # On a GPU the pipeline has the denoiser's type, as it would when deployed. A CPU is quickest in FP32.
    dtype = next(iter(components.values())).dtype if cuda.on_gpu(device) else "float32"
    pipeline = load_pipeline(
        source, getattr(torch, dtype), [] if whole else [Part(name) for name in components]
    )
    place(pipeline, device, offload=offload)
    return pipeline
