"""Adding an offset by timestep and channel to a denoiser's output, inside its graph."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from trtcmp._core.graph.editing import add_after, dtype_of, writer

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
    result = add_after(output, "Add", NAME, output).producer()
    assert result is not None
    output.shape = None
    write = writer(result, NAME)

    # The first ramp starts so early that it is always complete, and brings in the first row.
    starts = np.concatenate([[-2.0e4], offsets.timesteps[:-1]])
    widths = np.concatenate([[1.0], np.diff(offsets.timesteps)])
    rises = np.diff(offsets.table, axis=0, prepend=0)
    times = write("Reshape", timestep, [-1, 1, 1])  # batch, ramp, channel
    along = write("Div", write("Sub", times, starts[None, :, None]), widths[None, :, None])
    ramps = write("Mul", write("Clip", along, 0.0, 1.0), rises[None])
    shaped = write("Reshape", write("ReduceSum", ramps, [1], keepdims=0), offsets.shape)
    result.replace_input_with(1, write("Cast", shaped, to=int(dtype_of(output))))
