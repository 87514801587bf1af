"""Adding the "output" correction to a denoiser's graph: an offset for each timestep and output channel."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcmp._core.graph.editing import add_after, dtype_of, writer

_NAME = "trtcmp.offsets"


@dataclass(frozen=True)
class Offsets:
    """A table of offsets. It serves any timestep: linear between its rows, and constant beyond its ends."""

    timesteps: np.ndarray  # ascending
    table: np.ndarray  # [timesteps, channels]
    axis: int  # the output's channel axis
    ndim: int  # of the output

    @property
    def shape(self) -> list[int]:
        """The shape in which offsets broadcast against the output, with -1 for the batch."""
        return [-1, *(self.table.shape[1] if axis == self.axis else 1 for axis in range(1, self.ndim))]

    def at(self, timestep: float) -> np.ndarray:
        """Interpolate the offsets for one timestep, as the graph does."""
        row = [np.interp(timestep, self.timesteps, column) for column in self.table.T]
        return np.array(row, np.float32).reshape(self.shape)


def add_offsets(graph: ir.Graph, timestep: ir.Value, offsets: Offsets) -> None:
    """Add the offsets to the graph's only output.

    The interpolation is a sum of clipped ramps, one between each pair of rows: a few hundred operations.
    """
    (output,) = graph.outputs
    addition = add_after(output, "Add", _NAME, output).producer()
    assert addition is not None
    output.shape = None
    write = writer(addition, _NAME)

    # The first ramp starts so early that it is always complete, and so contributes the first row.
    starts = np.concatenate([[-2.0e4], offsets.timesteps[:-1]])
    widths = np.concatenate([[1.0], np.diff(offsets.timesteps)])
    rises = np.diff(offsets.table, axis=0, prepend=0)
    times = write("Reshape", timestep, [-1, 1, 1])  # [batch, ramps, channels]
    progress = write("Div", write("Sub", times, starts[None, :, None]), widths[None, :, None])
    ramps = write("Mul", write("Clip", progress, 0.0, 1.0), rises[None])
    offset = write("Reshape", write("ReduceSum", ramps, [1], keepdims=0), offsets.shape)
    addition.replace_input_with(1, write("Cast", offset, to=int(dtype_of(output))))
