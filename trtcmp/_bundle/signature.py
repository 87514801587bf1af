"""The tensors that a graph takes and returns, and how they stand in the pipeline's call."""

from collections.abc import Sequence
from math import prod
from typing import ClassVar, Literal, Self

from pydantic import JsonValue

from trtcmp._util.records import Record

RANK = "context_rank"  # the input that tells a split graph which share of the tokens to take


def noisy_input(names: Sequence[str]) -> str:
    """Pick the denoiser's input for the latents: the usual name in a UNet or transformer, or the first."""
    return next((name for name in ("sample", "hidden_states") if name in names), names[0])


class TensorSpec(Record):
    """One of a graph's inputs or outputs."""

    name: str
    dtype: str
    shape: tuple[int, ...]  # at the bundle's own sampling
    # Both None for a static tensor; otherwise the smallest and largest shape that is served.
    min_shape: tuple[int, ...] | None = None
    max_shape: tuple[int, ...] | None = None
    opt_shape: tuple[int, ...] | None = None  # the one that kernels are chosen for, if it is not `shape`

    @property
    def limits(self) -> list[tuple[int, int]]:
        """The least and the most size of each axis."""
        return list(zip(self.min_shape or self.shape, self.max_shape or self.shape, strict=True))

    @property
    def nbytes(self) -> int:
        import ml_dtypes  # noqa: F401  # which teaches NumPy BF16 and FP8
        import numpy as np

        return prod(self.shape) * np.dtype(self.dtype).itemsize


class WeightInput(TensorSpec):
    """Weights that a plan reads from a buffer. It holds the graph's weights until a LoRA changes them."""

    ENDING: ClassVar[str] = ".input"  # ends its name, so that a kernel listing tells it from an activation

    parts: dict[str, int]  # the graph's initializers that it stacks, and the rows of each
    layout: Literal["LINEAR", "HWC8", "HWC16"] = "LINEAR"  # TensorRT's format. The others are channels-last.
    transposed: bool = False  # a matrix whose `shape` has the rows last


class Signature(Record):
    """A graph's tensors, and where they stand in the call that the pipeline makes."""

    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    constants: dict[str, JsonValue]  # the arguments that are not tensors, which the graph has frozen
    scalars: tuple[str, ...] = ()  # the inputs that have no axis in that call, and one in the graph
    result: JsonValue  # how the outputs are nested in what the call returns
    weights: tuple[WeightInput, ...] = ()  # with --swap-lora

    @property
    def arguments(self) -> list[TensorSpec]:
        """The inputs that come from the pipeline's call."""
        return [spec for spec in self.inputs if spec.name != RANK]

    @property
    def swappable_bytes(self) -> int:
        """The size of the buffers for `weights`."""
        return sum(spec.nbytes for spec in self.weights)

    @property
    def input_bytes(self) -> int:
        return sum(spec.nbytes for spec in self.inputs)

    def tuned_for_one_branch(self, batch_size: int) -> Self:
        """Have kernels chosen for one guidance branch, which is what a rank runs with --cfg-parallel."""

        def tuned(spec: TensorSpec) -> TensorSpec:
            batched = spec.shape[0] in (2 * batch_size, 3 * batch_size)
            serves_one = spec.min_shape is not None and spec.min_shape[0] <= batch_size
            return spec.with_(opt_shape=(batch_size, *spec.shape[1:])) if batched and serves_one else spec

        return self.with_(inputs=tuple(map(tuned, self.inputs)))


class Port(Record):
    """An input or output as another tool's file declares it."""

    name: str
    dtype: str
    limits: tuple[tuple[int, int], ...] | None  # the least and most size of each axis; None for any rank
    first_axis: str | None = None  # the symbol of its first axis, which inputs share if it is their batch


class Binding(Record):
    """How a tensor of the pipeline's call becomes an input of another tool's file, or its output ours."""

    theirs: str
    ours: str
    dtype: str  # theirs
    # For each axis of the tensor that is made, the axis that it comes from. None adds an axis of size 1.
    axes: tuple[int | None, ...]
    # For one number for each sample, such as a timestep: whether they take only the first, or one for each
    # sample where the call has one for all.
    rows: Literal["same", "first", "repeated"] = "same"
    scale: float = 1.0  # theirs over ours


class Foreign(Record):
    """What is known of a graph or a plan that another tool built."""

    digest: str  # of its files and their --io, as they were given
    is_plan: bool  # if so, the bundle has no graph of it
    call: Signature  # the pipeline's, which it was matched with
    input_ports: tuple[Port, ...]
    output_ports: tuple[Port, ...]
    inputs: tuple[Binding, ...]
    outputs: tuple[Binding, ...]
    traced_share: float = 0  # of the model's multiply-adds, whose nodes could be traced to their modules

    @property
    def typed_call(self) -> Signature:
        """The pipeline's call with their types, to which an engine rounds each tensor."""

        def typed(specs: Sequence[TensorSpec], bindings: Sequence[Binding]) -> tuple[TensorSpec, ...]:
            dtypes = {
                binding.ours: binding.dtype if binding.scale == 1 else "float32" for binding in bindings
            }
            return tuple(spec.with_(dtype=dtypes.get(spec.name, spec.dtype)) for spec in specs)

        call = self.call
        return call.with_(inputs=typed(call.inputs, self.inputs), outputs=typed(call.outputs, self.outputs))
