"""The weights of an engine built with --swap-lora: its buffers, and the values that its graph stores."""

import weakref
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.tensor_adapters import to_torch_dtype

from trtcmp._bundle.bundle import Bundle
from trtcmp._bundle.manifest import Component
from trtcmp._bundle.signature import WeightInput
from trtcmp._core.graph.files import load_graph, stored_bytes


class StoredWeights(Mapping[str, torch.Tensor]):
    """A graph's initializers. Each is read from the disk when it is asked for."""

    def __init__(self, onnx: Path) -> None:
        values = load_graph(onnx).graph.initializers.items()
        self._tensors = {name: tensor for name, value in values if (tensor := value.const_value) is not None}
        # Held open, so that a build which replaces the file changes nothing under a running server.
        self._data = onnx.with_name(f"{onnx.name}.data").open("rb")
        weakref.finalize(self, self._data.close)

    def __getitem__(self, name: str) -> torch.Tensor:
        if isinstance(tensor := self._tensors[name], ir.ExternalTensor):
            self._data.seek(tensor.offset or 0)
            content = np.fromfile(self._data, np.uint8, tensor.nbytes)
        else:
            content = stored_bytes(tensor).copy()
        return torch.from_numpy(content).view(self.dtype(name)).view(tensor.shape.numpy())

    def dtype(self, name: str) -> torch.dtype:
        return to_torch_dtype(self._tensors[name].dtype)

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def stored_weights(bundle: Bundle, component: Component) -> StoredWeights:
    """Open the weights of a component's graph, after checking both of its files against the manifest."""
    bundle.file(component.data)
    return StoredWeights(bundle.file(component.onnx))


def by_initializer(
    specs: Iterable[WeightInput], buffers: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Return views of the buffers, each in the shape of the initializer that it stands for."""
    views: dict[str, torch.Tensor] = {}
    for spec in specs:
        stacked = buffers[spec.name].T if spec.transposed else buffers[spec.name]
        views.update(zip(spec.parts, stacked.split(list(spec.parts.values())), strict=True))
    return views
