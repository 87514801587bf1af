"""Answering a pipeline's calls of its components with engines."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import torch

from trtcmp._bundle.signature import Signature, TensorSpec, noisy_input
from trtcmp._core.pipelines.calls import Call, first_difference, join_result
from trtcmp._core.pipelines.components import PipelineComponent, all_intercepted
from trtcmp._core.pipelines.protocol import Pipeline, parameters
from trtcmp._runtime.engine import Engines, Tensors, unserved
from trtcmp._runtime.steps import EngineCall, Proceed, run_on_engine
from trtcmp._util.errors import InputError

_GUIDANCE = "Turning guidance on or off, with a --guidance-scale either side of 1, changes the batch."
_REBUILD = "Build a bundle with the same options, or leave them as they were built."
_LORA_SCALE = "Set a LoRA's strength with set_adapters, or with --lora FILE:SCALE."
# How the names of the inputs begin whose second axis counts the prompt's tokens.
_TEXT_INPUTS = ("encoder_hidden_states", "encoder_attention_mask", "input_ids", "attention_mask")


def dtype_of(pipeline: Pipeline, component: str) -> torch.dtype:
    """Return the dtype in which the pipeline expects that component's outputs."""
    return getattr(pipeline, PipelineComponent(component).attribute).dtype


def patch_forward(
    pipeline: Pipeline, engines: Engines, proceed: Proceed = run_on_engine
) -> AbstractContextManager[None]:
    """Within the block, check each call of a component that has an engine, and hand it to `proceed`."""

    def answer(component: str, call: Call, original: Callable[[], object]) -> object:
        engine = engines[component]
        _check_call(pipeline, component, call, engine.signature)
        outputs = proceed(
            EngineCall(component, engine, call.tensors, dtype_of(pipeline, component), engine.run, call)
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


def _check_call(pipeline: Pipeline, component: str, call: Call, signature: Signature) -> None:
    """Refuse a call whose tensors, shapes or constants are not those that the engine was built for."""
    specs = signature.arguments
    names = {spec.name for spec in specs}
    if mismatched := sorted(names ^ call.tensors.keys()):
        verb = "needs" if mismatched[0] in names else "does not take"
        raise InputError(f"The {component} engine {verb} {mismatched[0]}. {_REBUILD}")
    for spec in specs:
        if unserved(spec, shape := tuple(call.tensors[spec.name].shape)):
            raise _shape_refusal(pipeline, component, spec, shape, specs)
        tensor = call.tensors[spec.name]
        if spec.dtype.startswith("int") and tensor.is_floating_point() and tensor.frac().any():
            raise InputError(
                f"The {component} engine takes {spec.name} as a whole number, and this call's is not one. "
                "Use the scheduler and the number of steps that it was built with.",
                option="num_inference_steps",
            )
    constants = call.frozen()
    if name := first_difference(constants, signature.constants):
        built, actual = signature.constants.get(name), constants.get(name)
        remedy = _LORA_SCALE if name.endswith("attention_kwargs") and "scale" in str(actual) else _REBUILD
        raise InputError(
            f"The {component} engine has {name} fixed at {built}, not {actual}. {remedy}",
            option=name if name in parameters(pipeline) else None,
        )


def _shape_refusal(
    pipeline: Pipeline, component: str, spec: TensorSpec, shape: tuple[int, ...], specs: Sequence[TensorSpec]
) -> InputError:
    """Word the refusal of a shape by its cause, which the input and the axis that is out of range tell."""
    shapes = f"The {component} engine takes {spec.name} as {unserved(spec, shape)}, not {shape}."
    least, most = spec.min_shape or spec.shape, spec.max_shape or spec.shape
    axes = [axis for axis, size in enumerate(shape[: len(least)]) if not least[axis] <= size <= most[axis]]
    if len(shape) != len(least):
        return InputError(f"{shapes} {_REBUILD}")
    if axes == [0] and spec.shape[0] in (2 * shape[0], shape[0] / 2):
        return InputError(
            f"{shapes} {_GUIDANCE} {_REBUILD}",
            option="guidance_scale",
            reason="The engines were built for guidance on the other side of 1.",
        )
    if axes == [1] and spec.name.startswith(_TEXT_INPUTS):
        limit = str(most[1]) if least[1] == most[1] else f"{least[1]} to {most[1]}"
        reason = f"The prompt comes to {shape[1]} tokens, but the {component} engine takes {limit}."
        remedy = f"Pass a prompt as text, or embeddings of {limit} tokens."
        if "max_sequence_length" in parameters(pipeline):
            remedy += " For another length, build with --pipeline-arg max_sequence_length=N."
        return InputError(f"{reason} {remedy}", option="prompt", reason=reason)
    # A UNet's latents have their channels on axis 1, where a transformer's packed ones have their tokens.
    is_size = 0 not in axes and axes != [1 if len(shape) > 3 else 2]
    if is_size and spec.name == noisy_input([other.name for other in specs]) and spec.dtype[:3] != "int":
        reason = "The engines were not built for an output of this size."
        return InputError(
            f"{reason} {shapes} Use the size that they were built for, or build with --height-range, "
            "--width-range or --frames-range.",
            option="num_frames" if len(shape) == 5 and axes == [2] else "height",
            reason=reason,
        )
    return InputError(f"{shapes} {_REBUILD}")
