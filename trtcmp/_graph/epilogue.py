"""Adding an offset by timestep and channel to a denoiser's output, inside its graph."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from trtcmp._graph.editing import add_after, add_before, add_constant

NAME = "trtcmp.offsets"


@dataclass(frozen=True)
class Offsets:
    """Straight lines join the rows, so any schedule is served. Beyond the ends they stay level."""

    timesteps: np.ndarray  # ascending
    table: np.ndarray  # a row of channels for each timestep
    axis: int  # of the output's channels
    rank: int  # of the output

    @property
    def shape(self) -> list[int]:
        """What broadcasts against the output; -1 is the batch."""
        return [-1, *(self.table.shape[1] if axis == self.axis else 1 for axis in range(1, self.rank))]

    def at(self, timestep: float) -> np.ndarray:
        row = [np.interp(timestep, self.timesteps, column) for column in self.table.T]
        return np.array(row, np.float32).reshape(self.shape)


def add_offsets(graph: ir.Graph, timestep: ir.Value, offsets: Offsets) -> None:
    """The offset is a sum of ramps, one between each pair of rows: a few hundred operations in all."""
    (output,) = graph.outputs
    dtype = output.dtype
    assert dtype is not None
    result = add_after(output, "Add", NAME, output).producer()
    assert result is not None
    output.shape = None

    def step(op: str, *inputs: ir.Value, **attributes: Any) -> ir.Value:
        return add_before(result, op, f"{NAME}/{op}_{len(graph)}", *inputs, **attributes)

    def constant(name: str, values: Any, dtype: Any = np.float32) -> ir.Value:
        return add_constant(graph, f"{NAME}.{name}", np.array(values, dtype))

    # The first ramp starts so early that it is always complete, and brings in the first row.
    starts = np.concatenate([[-2.0e4], offsets.timesteps[:-1]])
    widths = np.concatenate([[1.0], np.diff(offsets.timesteps)])
    rises = np.diff(offsets.table, axis=0, prepend=0)
    times = step("Reshape", timestep, constant("column", [-1, 1, 1], np.int64))  # batch, ramp, channel
    along = step(
        "Div",
        step("Sub", times, constant("starts", starts[None, :, None])),
        constant("widths", widths[None, :, None]),
    )
    ramps = step(
        "Mul", step("Clip", along, constant("zero", 0), constant("one", 1)), constant("rises", rises[None])
    )
    summed = step("ReduceSum", ramps, constant("axes", [1], np.int64), keepdims=0)
    shaped = step("Reshape", summed, constant("shape", offsets.shape, np.int64))
    result.replace_input_with(1, step("Cast", shaped, to=int(dtype)))
