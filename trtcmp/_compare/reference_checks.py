"""Checking the reference against PyTorch's stored outputs, so that a wrong one cannot pass a candidate."""

import math
from contextlib import suppress
from dataclasses import replace
from typing import Any

from trtcmp._bundle.calls import control_calls, stock_frames
from trtcmp._bundle.manifest import REFERENCE
from trtcmp._config.precisions import QUANTIZED_TOLERANCE, TOLERANCES
from trtcmp._core.inputs.media import key_frames
from trtcmp._core.loaders.identity import fingerprint
from trtcmp._core.metrics.pixels import measure
from trtcmp._core.metrics.schema import Control, EndToEnd
from trtcmp._runtime.config import RunConfig
from trtcmp._runtime.engine import Engines, relative_l2
from trtcmp._runtime.host_pipeline import Pipelines
from trtcmp._runtime.runner import open_runner
from trtcmp._util.files import digest, sha256
from trtcmp._util.store import Stage, Store

_END_TO_END: Stage[str, EndToEnd] = Stage("end-to-end", EndToEnd)


def replay_golden_calls(side: RunConfig, engines: Engines) -> tuple[Control, ...]:
    controls = []
    for name, component in side.variant.components.items():
        tolerance = QUANTIZED_TOLERANCE if component.precision else TOLERANCES[component.dtype]
        for call in control_calls(side.bundle, name):
            error = relative_l2(engines[name].run(call.inputs), call.outputs)
            measured = error if math.isfinite(error) else None
            controls.append(
                Control(component=name, call=call.index, relative_l2=measured, tolerance=tolerance)
            )
    return tuple(controls)


def end_to_end(side: RunConfig, pipelines: Pipelines, origin: Any) -> EndToEnd:
    """`origin` is all that the side's outputs depend on, under which the figure is remembered."""
    if reason := _why_not(side):
        return EndToEnd(reason=reason)
    stock = side.bundle.manifest.stock_sample
    assert stock is not None
    sampling = side.bundle.sampling.with_(num_inference_steps=stock.num_inference_steps, latents=None)
    sampling = sampling.with_files(side.sampling.with_(latents=None).files())
    key = digest(origin, stock, sampling, side.bundle.manifest.files)
    if entry := Store().find(_END_TO_END, key):
        return entry.result
    as_built = replace(side, sampling=sampling, loras=())
    with open_runner(as_built, pipelines.of(side), [stock.sample]) as runner:
        (made,) = runner.generate([stock.sample])
    if made.failure or made.blanked:
        return EndToEnd(reason=made.failure or "the safety checker blanked the sample")
    found = EndToEnd(psnr_db=measure(stock_frames(side.bundle), key_frames(made.frames))[0]["psnr_db"])
    with suppress(OSError):
        Store().add(_END_TO_END, key, lambda folder: found)
    return found


def _why_not(side: RunConfig) -> str | None:
    manifest = side.bundle.manifest
    if side.name != REFERENCE:
        return f"{side.name} is quantized"
    if manifest.packed.withheld_calls:
        return "the pack was made without its build's inputs"
    if manifest.stock_sample is None:
        return "the bundle holds no sample from PyTorch, which `trtcmp build --force` would make"
    pictures = side.sampling.with_(latents=None).files()
    if {name: sha256(path) for name, path in pictures.items()} != manifest.stock_sample.inputs:
        return "this run's input pictures are not the build's"
    if fingerprint(side.bundle, side.model).differences(manifest.source.fingerprint) != "":
        return "the model is not known to be the build's"
    return None
