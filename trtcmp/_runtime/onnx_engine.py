"""A bundle's graph on a CPU, through ONNX Runtime."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxruntime import OrtValue

from trtcmp._bundle.signature import Signature
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.session import Exchange, SplitSession, open_session
from trtcmp._core.graph.weight_inputs import lift
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.engine_weights import by_initializer
from trtcmp._util.errors import InputError, StageError


class OnnxEngine:
    """An `Engine` that rounds its inputs and outputs to the graph's dtypes, and computes in FP32 between."""

    device = torch.device("cpu")
    memory_bytes: int | None = None
    streamed_bytes = 0
    uncapturable: str | None = None

    def __init__(
        self, path: Path, signature: Signature, exchange: Exchange | None = None, *, optimize: bool = True
    ) -> None:
        """Open the graph. A split one needs `exchange`, to run its collectives.

        Without `optimize` it opens sooner and takes less memory, but runs more slowly.
        """
        self._path, self.signature = path, signature
        lift(model := load_graph(path), signature.weights)
        with torch.inference_mode(False):  # or their writes would not be counted, which other ranks rely on
            buffers = {s.name: torch.zeros(s.shape, dtype=_buffer_dtype(s.dtype)) for s in signature.weights}
        self.weights: Tensors = by_initializer(signature.weights, buffers)
        self._fed = {name: _ort_view(buffer) for name, buffer in buffers.items()}
        try:
            make_session = partial(SplitSession, exchange=exchange) if exchange else open_session
            self._session: Any = make_session(model, path.parent, optimize=optimize)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"ONNX Runtime cannot open {path}: {error}") from None

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        feeds: dict[str, object] = dict(self._fed)
        for spec in self.signature.inputs:
            tensor = inputs[spec.name].to("cpu", getattr(torch, spec.dtype))
            feeds[spec.name] = (tensor.float() if tensor.is_floating_point() else tensor).contiguous().numpy()
        specs = self.signature.outputs
        try:
            arrays = self._session.run([spec.name for spec in specs], feeds)
        except Exception as error:
            raise StageError(f"ONNX Runtime failed on {self._path}: {error}") from None
        return {
            s.name: torch.from_numpy(array).to(getattr(torch, s.dtype))
            for s, array in zip(specs, arrays, strict=True)
        }

    enqueue = run

    def close(self) -> None:
        self._session, self._fed, self.weights = None, {}, {}


def _buffer_dtype(name: str) -> torch.dtype:
    """Widen 16-bit weights to FP32, in which the session computes. 8-bit ones stay as they are."""
    dtype = getattr(torch, name)
    return dtype if dtype.itemsize == 1 else torch.float32


def _ort_view(buffer: torch.Tensor) -> OrtValue:
    """Wrap a buffer without copying it. 8-bit ones pass as bytes, as NumPy has no FP8 that ORT takes."""
    raw = buffer.view(torch.uint8) if buffer.itemsize == 1 else buffer
    return OrtValue.ortvalue_from_numpy_with_onnx_type(raw.numpy(), int(from_torch_dtype(buffer.dtype)))
