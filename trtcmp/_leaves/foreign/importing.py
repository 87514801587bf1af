"""Taking in one file that another tool built: converting it, and holding it to PyTorch's stored calls."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import torch

from trtcmp._bundle.calls import GoldenCall, read_golden_calls
from trtcmp._bundle.manifest import Component, ComponentInfo
from trtcmp._bundle.signature import Foreign, Signature
from trtcmp._config.precisions import NAMES, QUANTIZED_TOLERANCE, TOLERANCES
from trtcmp._core.graph.files import load_graph, save_graph
from trtcmp._core.graph.tidy import declare_signature
from trtcmp._core.pipelines.calls import TIMESTEP
from trtcmp._leaves.foreign.files import ForeignFile
from trtcmp._leaves.foreign.module_tags import tag_modules
from trtcmp._leaves.foreign.onnx_file import (
    main_dtype,
    narrowest,
    quantized_layers,
    read_onnx,
    refuse_mixed_types,
    standardized,
)
from trtcmp._leaves.foreign.plan_file import plan_signature
from trtcmp._leaves.foreign.wrapping import wrap
from trtcmp._runtime.bound_engine import BoundEngine
from trtcmp._runtime.engine import Engine, Tensors, relative_l2
from trtcmp._runtime.onnx_engine import OnnxEngine
from trtcmp._runtime.tensorrt_engine import TensorRTEngine
from trtcmp._util.console import say
from trtcmp._util.errors import InputError, StageError

# Timesteps run from 0 to 1 in some exports, and from 0 to 1,000 in others.
_TIMESTEP_SCALES = {1000: "*1000", 0.001: "/1000"}


def import_file(
    file: ForeignFile,
    call: Signature,
    info: ComponentInfo,
    golden_file: Path,
    stem: str,
    key: str,
    folder: Path,
) -> Component:
    """Write the graph or the plan in `folder`, and describe it. `stem` is its place, VARIANT/COMPONENT."""
    calls, foreign = read_golden_calls(golden_file, info), file.matched(call)
    _refuse_inexact(file, foreign, calls)
    write = _write_plan if file.plan else _write_graph
    component = write(file, foreign, info, stem, key, folder)
    with _running(file, component, folder) as run:
        errors = [relative_l2(run(golden.inputs), golden.outputs) for golden in calls]
        is_settled = file.is_stored or max(errors) <= TOLERANCES[component.dtype]
        better = None if is_settled else _better_timestep(file, foreign, calls, errors, run)
    if better:
        say(f"{file.label} fits far better with --io {'='.join(better)}, so that is used")
        return import_file(file.with_io(*better), call, info, golden_file, stem, key, folder)
    if wrong := [error for error in errors if not error <= QUANTIZED_TOLERANCE]:
        pairs = ", ".join(
            f"{binding.theirs}={binding.ours}" for binding in (*foreign.inputs, *foreign.outputs)
        )
        raise InputError(
            f"{file.label} differs from PyTorch by {max(wrong):.3g} (relative L2) on a stored call, and over "
            f"{QUANTIZED_TOLERANCE} means a wrong match. Check that it was made from these weights, with the "
            f"same LoRAs. Its tensors were matched as {pairs}, which --io can change."
        )
    return component.with_(
        checks={"relative_l2": {str(c.index): e for c, e in zip(calls, errors, strict=True)}}
    )


def _refuse_inexact(file: ForeignFile, foreign: Foreign, calls: Sequence[GoldenCall]) -> None:
    """Refuse a conversion of an input that would change the values of a stored call."""
    for binding in foreign.inputs:
        for tensor in (golden.inputs[binding.ours] for golden in calls):
            if binding.rows == "first" and not (tensor == tensor[0]).all():
                raise InputError(f"{file.label} takes one {binding.theirs}, but the pipeline passes several.")
            is_rounded = "float" not in binding.dtype and binding.scale == 1
            if is_rounded and not torch.equal(
                tensor.to(getattr(torch, binding.dtype)).to(tensor.dtype), tensor
            ):
                raise InputError(
                    f"{file.label} takes {binding.theirs} as {binding.dtype}, which cannot hold the "
                    f"pipeline's {binding.ours}. Export it with a float there, or choose a --scheduler with "
                    "whole timesteps."
                )


def _write_graph(
    file: ForeignFile, foreign: Foreign, info: ComponentInfo, stem: str, key: str, folder: Path
) -> Component:
    if file.is_stored:  # it has been wrapped already, and only its shapes may be new
        declare_signature((model := load_graph(file.path)).graph, foreign.typed_call)
    else:
        refuse_mixed_types(model := standardized(read_onnx(file.path), file.path), file.path)
        wrap(model, foreign)
    traced_share = tag_modules(model.graph, info.layers)
    quantized = quantized_layers(model)
    component = Component(
        onnx=f"{stem}.onnx",
        data=f"{stem}.onnx.data",
        key=key,
        dtype=main_dtype(model),
        precision=narrowest(quantized.values()),
        signature=foreign.typed_call,
        quantized=quantized,
        foreign=foreign.with_(traced_share=traced_share),
    )
    save_graph(model, folder / Path(component.onnx).name)
    return component


def _write_plan(
    file: ForeignFile, foreign: Foreign, info: ComponentInfo, stem: str, key: str, folder: Path
) -> Component:
    assert file.plan is not None
    plan = file.plan.with_(path=f"{stem}.plan", key=key)
    shutil.copyfile(file.path, folder / Path(plan.path).name)
    return Component(
        onnx=f"{stem}.onnx",
        data=f"{stem}.onnx.data",
        plan=plan.path,
        plans=(plan,),
        key=key,
        dtype=next((binding.dtype for binding in foreign.outputs if binding.dtype in NAMES), "float32"),
        signature=plan_signature(foreign),
        foreign=foreign,
    )


@contextmanager
def _running(file: ForeignFile, component: Component, folder: Path) -> Iterator[Callable[[Tensors], Tensors]]:
    """Yield a function that answers the pipeline's call with the files in `folder`."""
    assert component.foreign is not None

    def run(inputs: Tensors) -> Tensors:
        outputs = engine.run(inputs)
        for spec in component.call_signature.outputs:
            if (shape := tuple(outputs[spec.name].shape)) != spec.shape:
                raise InputError(
                    f"{file.label} returns {list(shape)}, where the pipeline has {list(spec.shape)}."
                )
        return outputs

    try:
        engine: Engine
        if plan := component.current_plan:
            theirs = TensorRTEngine(folder / Path(plan.path).name, plan, component.signature)
            engine = BoundEngine(theirs, component.foreign)
        else:
            engine = OnnxEngine(folder / Path(component.onnx).name, component.signature, optimize=False)
        with closing(engine):
            yield run
    except StageError as error:
        raise InputError(
            f"{file.label} cannot answer the pipeline's call. Its export may have frozen another size or "
            f"batch. {error}"
        ) from None


def _better_timestep(
    file: ForeignFile,
    foreign: Foreign,
    calls: Sequence[GoldenCall],
    errors: Sequence[float],
    run: Callable[[Tensors], Tensors],
) -> tuple[str, str] | None:
    """Return the --io pair with another scale of the timestep, if that at least halves the largest error."""
    binding = next((binding for binding in foreign.inputs if binding.ours == TIMESTEP), None)
    if binding is None or file.io.get(binding.theirs, TIMESTEP) != TIMESTEP:
        return None
    error, golden = max(zip(errors, calls, strict=True), key=lambda pair: pair[0])
    for scale, factor in _TIMESTEP_SCALES.items():
        scaled = golden.inputs | {TIMESTEP: golden.inputs[TIMESTEP] * scale}
        if relative_l2(run(scaled), golden.outputs) < min(error / 2, QUANTIZED_TOLERANCE):
            return binding.theirs, TIMESTEP + factor
    return None
