"""Reading a plan that another tool compiled. Only TensorRT can, on a GPU that the plan runs on."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from trtcmp._bundle.manifest import Plan
from trtcmp._bundle.signature import Binding, Foreign, Port, Signature, TensorSpec, noisy_input
from trtcmp._core.compiler.compatibility import COMPILER_NAMES, TRUST_PLANS
from trtcmp._core.compiler.targets import Toolchain
from trtcmp._runtime.tensorrt_plan import LoadedPlan
from trtcmp._util.errors import InputError, StageError


def read_plan(path: Path, toolchain: Toolchain) -> tuple[Plan, tuple[Port, ...], tuple[Port, ...]]:
    """Return a plan's record, inputs and outputs. It counts as made for this GPU and this release alone."""
    plan, loaded = _load(path, Plan(path=path.name, key="", **dict(toolchain)))
    engine, modes = loaded.engine, loaded.trt.TensorIOMode

    def port(name: str) -> Port:
        shape = tuple(engine.get_tensor_shape(name))
        limits = [(size, size) if size >= 0 else (1, sys.maxsize) for size in shape]
        if -1 in shape and engine.get_tensor_mode(name) == modes.INPUT:
            least, _, most = engine.get_tensor_profile_shape(name, 0)
            limits = list(zip(least, most, strict=True))
        return Port(name=name, dtype=loaded.dtype_of(name), limits=tuple(limits))

    names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
    inputs, outputs = (
        tuple(port(name) for name in names if engine.get_tensor_mode(name) == mode)
        for mode in (modes.INPUT, modes.OUTPUT)
    )
    return plan.with_(weight_streaming=bool(engine.streamable_weights_size)), inputs, outputs


def _load(path: Path, plan: Plan) -> tuple[Plan, LoadedPlan]:
    """Load a plan. One that holds host code loads only if the user trusts plans, and is recorded as such."""
    is_trusted = os.environ.get(TRUST_PLANS) == "1"
    for has_host_code in (False, True) if is_trusted else (False,):
        attempt = plan.with_(version_compatible=has_host_code, hardware_compatible=None, oldest_gpu=None)
        try:
            # Read in pieces, as a plan that streams its weights must be. Any other may be.
            return attempt, LoadedPlan(path, attempt.with_(weight_streaming=True), None)
        except StageError as error:
            cause = str(error)
    trust = "" if is_trusted else f" If it is version-compatible and you trust it, set {TRUST_PLANS}=1."
    raise InputError(
        f"{cause} A plan loads only with the release that compiled it, on that kind of GPU, and this is "
        f"{COMPILER_NAMES[plan.compiler]} {plan.compiler_version} on {plan.card or plan.target}. Check "
        f"--compiler, or give its graph as --onnx.{trust}"
    )


def plan_signature(foreign: Foreign) -> Signature:
    """Return the plan's own tensors, at the shapes that the pipeline's call gives them."""
    call = foreign.call
    ours = {spec.name: spec for spec in call.inputs}
    latents, results = ours[noisy_input(list(ours))], {spec.name: spec for spec in call.outputs}

    def input_spec(binding: Binding) -> TensorSpec:
        def converted(field: str) -> tuple[int, ...]:
            source = latents if binding.rows == "repeated" else ours[binding.ours]
            shape = (1,) if binding.rows == "first" else getattr(source, field) or source.shape
            return tuple(1 if axis is None else shape[axis] for axis in binding.axes)

        spec = TensorSpec(name=binding.theirs, dtype=binding.dtype, shape=converted("shape"))
        least, most = converted("min_shape"), converted("max_shape")
        return spec if least == most else spec.with_(min_shape=least, max_shape=most)

    def output_spec(port: Port, bindings: Sequence[Binding]) -> TensorSpec:
        shape = [least for least, _ in port.limits or ()]  # the plan gives the real one when it runs
        for binding in (binding for binding in bindings if binding.theirs == port.name):
            for size, axis in zip(results[binding.ours].shape, binding.axes, strict=True):
                if axis is not None and axis < len(shape):
                    shape[axis] = size
        return TensorSpec(name=port.name, dtype=port.dtype, shape=tuple(shape))

    outputs = tuple(output_spec(port, foreign.outputs) for port in foreign.output_ports)
    return Signature(
        inputs=tuple(map(input_spec, foreign.inputs)), outputs=outputs, constants={}, result=None
    )
