"""Checking the reference against PyTorch's stored outputs, so that a wrong one cannot pass a candidate."""

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

from trtcmp._bundle.calls import eager_frames, golden_calls
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.precisions import QUANTIZED_TOLERANCE, TOLERANCES
from trtcmp._core.inputs.media import key_frames
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.schema import EndToEnd, GoldenCallCheck
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engines, relative_l2
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import open_runner
from trtcmp._util.files import digest, sha256
from trtcmp._util.store import Stage, Store

_END_TO_END: Stage[str, EndToEnd] = Stage("end-to-end", EndToEnd)


def replay_golden_calls(reference: RunConfig, engines: Engines) -> tuple[GoldenCallCheck, ...]:
    """Run each golden call on the engines, and measure its distance from PyTorch's output."""
    results = []
    for name, component in reference.variant.components.items():
        tolerance = QUANTIZED_TOLERANCE if component.precision else TOLERANCES[component.dtype]
        for call in golden_calls(reference.bundle, name):
            error = relative_l2(engines[name].run(call.inputs), call.outputs)
            measured = error if math.isfinite(error) else None
            results.append(
                GoldenCallCheck(component=name, call=call.index, relative_l2=measured, tolerance=tolerance)
            )
    return tuple(results)


def end_to_end(reference: RunConfig, pipelines: Pipelines, origin: Mapping[str, object]) -> EndToEnd:
    """Make the sample that the build made in eager PyTorch, and return the PSNR between the two.

    The result is cached under `origin`, the reference's provenance.
    """
    if reason := _why_unmeasurable(reference):
        return EndToEnd(reason=reason)
    eager_sample = reference.bundle.manifest.stock_sample
    assert eager_sample is not None
    sampling = reference.bundle.sampling.with_(
        num_inference_steps=eager_sample.num_inference_steps, latents=None
    )
    sampling = sampling.with_files(reference.sampling.with_(latents=None).files())
    key = digest(origin, eager_sample, sampling, reference.bundle.manifest.files)
    if entry := Store().find(_END_TO_END, key):
        return entry.result
    as_built = replace(reference, sampling=sampling, loras=())
    with open_runner(as_built, pipelines.of(reference), [eager_sample.sample]) as runner:
        (generated,) = runner.generate([eager_sample.sample])
    if generated.failure or generated.blanked:
        return EndToEnd(reason=generated.failure or "the safety checker blanked the sample")
    result = EndToEnd(
        psnr_db=measure(eager_frames(reference.bundle), key_frames(generated.frames))[0]["psnr_db"]
    )
    with suppress(OSError):
        Store().add(_END_TO_END, key, lambda folder: result)
    return result


def _why_unmeasurable(reference: RunConfig) -> str | None:
    """Return why the reference cannot be held to the build's PyTorch sample, or None if it can."""
    manifest = reference.bundle.manifest
    if reference.name != REFERENCE:
        return f"{reference.name} is quantized"
    if manifest.packed.withheld_calls:
        return "the pack was made without its build's inputs"
    if manifest.stock_sample is None and manifest.is_pack:
        return "the pack holds no sample from PyTorch. Compare the bundle that it was packed from"
    if manifest.stock_sample is None:
        return "the bundle holds no sample from PyTorch, which `trtcmp build --force` would make"
    images = reference.sampling.with_(latents=None).files()
    if {name: sha256(path) for name, path in images.items()} != manifest.stock_sample.inputs:
        return "this run's input pictures are not the build's"
    if fingerprint(reference.bundle, reference.model).differences(manifest.source.fingerprint) != "":
        return "the model is not known to be the build's"
    return None
