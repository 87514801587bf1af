"""Answering a pipeline's calls of its components with engines."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from trtcmp._bundle.manifest import Signature, TensorSpec
from trtcmp._core.pipelines.calls import Call, first_difference, join_result, noisy_input
from trtcmp._core.pipelines.components import PipelineComponent, all_intercepted
from trtcmp._core.pipelines.protocol import Pipeline
from trtcmp._runtime.engine import Engines, Tensors, unserved
from trtcmp._runtime.steps import EngineCall, Proceed, run_on_engine
from trtcmp._util.errors import InputError

_GUIDANCE = " Turning guidance on or off, with a --guidance-scale either side of 1, changes the batch."
_REBUILD = "Build a bundle with the same options, or leave them as they were built."


def dtype_of(pipeline: Pipeline, component: str) -> torch.dtype:
    """Return the dtype in which the pipeline expects that component's outputs."""
    return getattr(pipeline, PipelineComponent(component).attribute).dtype


def patch_forward(
    pipeline: Pipeline, engines: Engines, proceed: Proceed = run_on_engine
) -> AbstractContextManager[None]:
    """Within the block, check each call of a component that has an engine, and hand it to `proceed`."""

    def answer(component: str, call: Call, original: Callable[[], object]) -> object:
        engine = engines[component]
        _check_call(component, call, engine.signature)
        outputs = proceed(
            EngineCall(component, engine, call.tensors, dtype_of(pipeline, component), engine.run)
        )
        return join_result(outputs, engine.signature.result)

    return all_intercepted(pipeline, engines, answer)


def prediction_shape(signature: Signature, output: TensorSpec, inputs: Tensors) -> list[int]:
    """Work out the shape of a denoiser's output for these inputs, without running it.

    An axis that is as long as the latents' at the built size is taken to follow the latents at every size.
    """
    noisy = noisy_input([spec.name for spec in signature.inputs])
    built_shape = next(spec.shape for spec in signature.inputs if spec.name == noisy)
    axes = zip(output.shape, built_shape, inputs[noisy].shape, strict=False)
    return [actual if size == built else size for size, built, actual in axes]


def _check_call(component: str, call: Call, signature: Signature) -> None:
    """Refuse a call whose tensors, shapes or constants are not those that the engine was built for."""
    specs = signature.arguments
    names = {spec.name for spec in specs}
    if mismatched := sorted(names ^ call.tensors.keys()):
        verb = "needs" if mismatched[0] in names else "does not take"
        raise InputError(f"The {component} engine {verb} {mismatched[0]}. {_REBUILD}")
    for spec in specs:
        shape = tuple(call.tensors[spec.name].shape)
        if served := unserved(spec, shape):
            by_guidance = shape[1:] == spec.shape[1:] and spec.shape[0] in (2 * shape[0], shape[0] / 2)
            raise InputError(
                f"The {component} engine takes {spec.name} as {served}, not {shape}."
                f"{_GUIDANCE if by_guidance else ''} {_REBUILD}"
            )
    constants = call.frozen()
    if name := first_difference(constants, signature.constants):
        raise InputError(
            f"The {component} engine has {name} fixed at {signature.constants.get(name)}, "
            f"not {constants.get(name)}. {_REBUILD}"
        )
