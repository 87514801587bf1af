"""A bundle's graph on a CPU, through ONNX Runtime."""

from functools import partial
from pathlib import Path
from typing import Any

import torch
from onnx_ir.tensor_adapters import from_torch_dtype
from onnxruntime import OrtValue

from trtcmp._bundle.manifest import Signature
from trtcmp._core.graph.files import load_graph
from trtcmp._core.graph.session import Exchange, SplitSession, open_session
from trtcmp._core.graph.weight_inputs import lift
from trtcmp._runtime.engine import Tensors
from trtcmp._runtime.engine_weights import by_initializer
from trtcmp._util.errors import InputError, StageError


class OnnxEngine:
    """Inputs and outputs are rounded to the graph's own types. In between it computes in FP32."""

    device = torch.device("cpu")
    memory_bytes: int | None = None
    streamed_bytes = 0
    uncapturable: str | None = None

    def __init__(self, path: Path, signature: Signature, exchange: Exchange | None = None) -> None:
        """`exchange` does the collectives of a split graph."""
        self._path, self.signature = path, signature
        lift(model := load_graph(path), signature.weights)
        with torch.inference_mode(False):  # whose tensors do not count their writes
            buffers = {s.name: torch.zeros(s.shape, dtype=_held_as(s.dtype)) for s in signature.weights}
        self.weights: Tensors = by_initializer(signature.weights, buffers)
        self._fed = {name: _shared(buffer) for name, buffer in buffers.items()}
        try:
            opened = partial(SplitSession, exchange=exchange) if exchange else open_session
            self._session: Any = opened(model, path.parent, optimize=True)
        except Exception as error:  # ONNX Runtime's errors share no base class
            raise InputError(f"ONNX Runtime cannot open {path}: {error}") from None

    def run(self, inputs: Tensors) -> dict[str, torch.Tensor]:
        feeds: dict[str, Any] = dict(self._fed)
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


def _held_as(name: str) -> torch.dtype:
    dtype = getattr(torch, name)
    return dtype if dtype.itemsize == 1 else torch.float32


def _shared(buffer: torch.Tensor) -> OrtValue:
    """Over the same memory. NumPy has no FP8 that ONNX Runtime takes."""
    raw = buffer.view(torch.uint8) if buffer.itemsize == 1 else buffer
    return OrtValue.ortvalue_from_numpy_with_onnx_type(raw.numpy(), int(from_torch_dtype(buffer.dtype)))
